//! Backgrounds and occluders that are cut from a dataset's photographs.

use anyhow::{Context, Result, ensure};
use baton_config::{Config, Size};
use baton_data::random::Rng;
use baton_data::warp::{Border, WarpOptions, warp};
use baton_data::{Image, Source};
use baton_people::Person;
use glam::{Affine2, Mat2, Vec2};
use image::RgbImage;

/// The range of a window's side, as a fraction of the photograph's shorter side.
const WINDOW_SIDE_RANGE: (f32, f32) = (0.3, 0.8);
/// Of this many random windows, the one farthest from the photograph's own person is used.
const WINDOW_CANDIDATE_COUNT: usize = 4;
/// The probability of a first occluder, and then of a second.
const OCCLUDER_PROBABILITY: f32 = 0.35;
const MAX_OCCLUDER_COUNT: usize = 2;
/// The range of an occluder's half axes, as a fraction of the image's side.
const OCCLUDER_RADIUS_RANGE: (f32, f32) = (0.04, 0.16);

/// A dataset, and the config that states how its images are decoded.
pub struct Backgrounds {
    pub source: Box<dyn Source<Person>>,
    pub config: Config,
}

pub struct Photograph<'a> {
    image: Image<'a>,
    description: String,
    person_center: Vec2,
}

impl<'a> Photograph<'a> {
    /// `size` is that of the network's input.
    pub fn sample(
        Backgrounds { source, config }: &'a Backgrounds,
        size: Size,
        rng: &mut Rng,
    ) -> Result<Self> {
        ensure!(source.len() > 0, "the dataset of BACKGROUNDS is empty");
        let index = rng.below(source.len());
        let description = format!("its background, {}", source.describe(index));
        let (image, person) = source
            .load(index, size)
            .with_context(|| description.clone())?;
        let image = image
            .apply_config(config)
            .with_context(|| description.clone())?;
        Ok(Self {
            image,
            description,
            person_center: person.center.into(),
        })
    }

    /// A random window, resized to `size`.
    pub fn crop_background(&self, size: Size, rng: &mut Rng) -> Result<RgbImage> {
        let extent = to_vector(self.image.size());
        let side = extent.min_element() * rng.range(WINDOW_SIDE_RANGE.0, WINDOW_SIDE_RANGE.1);
        let centers = (0..WINDOW_CANDIDATE_COUNT)
            .map(|_| 0.5 * side + (extent - side) * Vec2::new(rng.uniform(), rng.uniform()));
        let compute_distance = |center: &Vec2| center.distance(self.person_center);
        let center = (centers.max_by(|a, b| compute_distance(a).total_cmp(&compute_distance(b))))
            .unwrap_or_default();
        let flip_sign = if rng.random_bool(0.5) { -1.0 } else { 1.0 };
        let scale = Vec2::new(flip_sign, 1.0) * side / to_vector(size).max_element();
        let to_source = Affine2::from_scale_angle_translation(
            scale,
            0.0,
            center - 0.5 * scale * to_vector(size),
        );
        let options = WarpOptions {
            border: Border::Replicate,
            ..WarpOptions::default()
        };
        let mut window = RgbImage::new(size.width as u32, size.height as u32);
        warp(
            &self.image,
            to_source.as_daffine2(),
            options,
            size,
            &mut window,
        )
        .with_context(|| self.description.clone())?;
        Ok(window)
    }

    /// Covers some of the center of the square `image` with ellipses from other windows.
    pub fn paste_occluders(&self, image: &mut RgbImage, rng: &mut Rng) -> Result<()> {
        let side = image.width() as f32;
        for _ in 0..MAX_OCCLUDER_COUNT {
            if !rng.random_bool(OCCLUDER_PROBABILITY) {
                break;
            }
            let radii = Vec2::from(
                [(); 2]
                    .map(|()| side * rng.range(OCCLUDER_RADIUS_RANGE.0, OCCLUDER_RADIUS_RANGE.1)),
            );
            let to_unit_disk = Mat2::from_diagonal(radii.recip())
                * Mat2::from_angle(rng.range(0.0, std::f32::consts::PI));
            let patch_side = (2.0 * radii.max_element()).ceil();
            // The largest patch extends from 0.09 to 0.91 of the side.
            let corner =
                Vec2::from([(); 2].map(|()| side * rng.range(0.25, 0.75))) - 0.5 * patch_side;
            let (corner, patch) = (
                corner.as_uvec2(),
                self.crop_background(Size::square(patch_side as usize), rng)?,
            );
            for (x, y, &color) in patch.enumerate_pixels() {
                let offset = Vec2::new(x as f32, y as f32) + 0.5 - 0.5 * patch_side;
                if (to_unit_disk * offset).length_squared() <= 1.0
                    && let Some(pixel) = image.get_pixel_mut_checked(corner.x + x, corner.y + y)
                {
                    *pixel = color;
                }
            }
        }
        Ok(())
    }
}

fn to_vector(size: Size) -> Vec2 {
    Vec2::new(size.width as f32, size.height as f32)
}
