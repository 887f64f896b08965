//! The augmentation of a person's crop that changes no label: occluders, CameraHMR's photometric
//! operations and random erasing, in that order.

use anyhow::{Context, Result};
use baton_config::Augmentation;

use super::canvas::fill_noise;
use super::crops::sample_resized_crop;
use super::{Canvas, Occluders, PhotometricOperation};
use crate::random::Rng;

/// The defaults of torchvision's `RandomErasing`.
const ERASED_AREA_RANGE: [f64; 2] = [0.02, 0.33];
const ERASED_ASPECT_RANGE: [f64; 2] = [0.3, 3.3];

/// The default changes nothing.
#[derive(Default)]
pub struct AppearanceAugmentation {
    occluders: Option<Occluders>,
    occlusion_rate: f32,
    photometric_rate: f32,
    erase_rate: f32,
}

impl AppearanceAugmentation {
    /// Reads the objects of `OCCLUDERS`, if it is set.
    pub fn new(config: &Augmentation) -> Result<Self> {
        let occluders = config.occluders.as_deref().map(Occluders::open).transpose();
        Ok(Self {
            occluders: occluders.context("DATASETS.CONFIG.OCCLUDERS")?,
            occlusion_rate: config.occlusion_aug_rate as f32,
            photometric_rate: if config.use_alb {
                config.alb_prob as f32
            } else {
                0.0
            },
            erase_rate: config.erase_aug_rate as f32,
        })
    }

    /// The result depends only on `canvas` and the state of `rng`.
    pub fn apply(&self, canvas: &mut Canvas, rng: &Rng) -> Result<()> {
        // Each stage has a separate stream, so that one setting never changes the values of another.
        let seed = rng.clone().next_u64();
        let start_stage = |purpose: &str, rate: f32| {
            let mut rng = Rng::new(seed, purpose, 0, 0);
            rng.random_bool(rate).then_some(rng)
        };
        if let Some(occluders) = &self.occluders
            && let Some(mut rng) = start_stage("occlusion", self.occlusion_rate)
        {
            for placement in occluders.sample_placements(canvas.size, &mut rng) {
                occluders.paste(canvas, placement)?;
            }
        }
        if let Some(mut rng) = start_stage("degradation", self.photometric_rate) {
            PhotometricOperation::sample_degradation(canvas.size, &mut rng).apply(canvas)?;
        }
        if let Some(mut rng) = start_stage("color change", self.photometric_rate) {
            PhotometricOperation::sample_color_change(&mut rng).apply(canvas)?;
        }
        if let Some(mut rng) = start_stage("erasing", self.erase_rate) {
            erase_rectangle(canvas, &mut rng);
        }
        Ok(())
    }
}

/// Fills a random rectangle with uniform noise (Zhong et al., 2020).
fn erase_rectangle(canvas: &mut Canvas, rng: &mut Rng) {
    let region = sample_resized_crop(canvas.size, ERASED_AREA_RANGE, ERASED_ASPECT_RANGE, rng);
    for y in region.top as usize..region.bottom as usize {
        let row = &mut canvas.pixels[y * canvas.size.width..];
        let pixels = &mut row[region.left as usize..region.right as usize];
        fill_noise(pixels.as_flattened_mut(), rng);
    }
}
