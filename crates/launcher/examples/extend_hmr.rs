//! Adds a dataset and a loss term to the built-in HMR task.
//!
//! `cargo run --example extend_hmr -- --config crates/launcher/examples/extend_hmr.yaml`

use baton::anyhow::{Context, Result};
use baton::burn::tensor::{Device, Tensor};
use baton::config::{Config, DatasetEntry, Size, Split};
use baton::data::{Image, Source, random::Rng};
use baton::hmr::{Extensions, LossInputs, Person, Skeleton};
use baton::image::{Rgb, RgbImage};

/// The indices of the nose, the right wrist and the left wrist in [`Skeleton::keypoint_names`].
const KEYPOINTS: [usize; 3] = [0, 31, 36];

/// Images with a red, a green and a blue marker on the `KEYPOINTS`.
struct Markers {
    skeleton: &'static Skeleton,
    split: Split,
    radius: f32,
}

fn open_markers(
    config: &Config,
    split: Split,
    entry: &DatasetEntry,
) -> Result<Box<dyn Source<Person>>> {
    let key = format!("DATASETS.{split}.{}.RADIUS", entry.name);
    Ok(Box::new(Markers {
        skeleton: Skeleton::from_config(config),
        split,
        radius: config.get(&key)?.context("set RADIUS, in pixels")?,
    }))
}

impl Source<Person> for Markers {
    fn len(&self) -> usize {
        256
    }

    fn load(&self, index: usize, _: Size) -> Result<(Image<'_>, Person)> {
        // A sample depends only on its index, so that a resume is exact. For a file, use `Image::open`.
        let mut rng = Rng::new(0, self.split.as_str(), index as u64, 0);
        let centers = [[48.0, 20.0], [24.0, 48.0], [72.0, 48.0]]
            .map(|center| center.map(|mean| mean + rng.range(-10.0, 10.0)));
        let image = RgbImage::from_fn(96, 96, |x, y| {
            let is_inside = |[u, v]: [f32; 2]| (x as f32 - u).hypot(y as f32 - v) < self.radius;
            Rgb(centers.map(|center| 255 * u8::from(is_inside(center))))
        });
        let mut person = Person::unlabeled(self.skeleton, [48.0; 2], [96.0; 2]);
        for (keypoint, [x, y]) in KEYPOINTS.into_iter().zip(centers) {
            person.keypoints_2d[keypoint] = [x, y, 1.0];
        }
        Ok((image.into(), person))
    }

    fn describe(&self, index: usize) -> String {
        format!("marker image {index} of {}", self.split)
    }
}

/// The squared distance of the joints' rotations from the rest pose, for samples without a pose label.
fn create_pose_prior(
    _: &Config,
    device: &Device,
) -> Result<impl Fn(&LossInputs) -> Tensor<2> + use<>> {
    // Constants are uploaded here, outside the step that a CUDA graph captures.
    let identity = Tensor::<2>::eye(3, device).reshape([1, 1, 3, 3]);
    Ok(move |inputs: &LossInputs| {
        let offsets = inputs.rotations().slice_dim(1, 1..) - identity.clone();
        offsets.square().flatten::<2>(1, 3).sum_dim(1) * (1.0 - inputs.has_pose())
    })
}

fn main() -> std::process::ExitCode {
    let extensions = Extensions::default()
        .with_dataset(open_markers)
        .with_loss_term("pose_prior", create_pose_prior);
    baton::hmr::main_with(extensions)
}
