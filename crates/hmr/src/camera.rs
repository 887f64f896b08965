//! The two cameras of `MODEL.CAMERA`: from the head's weak-perspective output to a translation, and
//! from 3D points to the crop.

use baton_config::Config;
use baton_kernels::project_keypoints;
use burn::tensor::Tensor;
use glam::{Vec2, Vec3};

use crate::losses::Targets;

/// The number of values of [`Crop::compute_box_conditioning`](baton_people::Crop::compute_box_conditioning).
pub const BOX_CONDITIONING_LEN: usize = 3;
/// Keeps the depth finite at a scale of 0.
const SCALE_EPSILON: f64 = 1e-9;

/// The focal length of the crop's camera, divided by the crop's side.
pub fn compute_focal_ratio(config: &Config) -> f32 {
    (config.extra.focal_length / config.model.image_size as f64) as f32
}

/// Converts the model's `translation` to the frame of the full image's camera.
pub fn convert_to_image_camera(config: &Config, translation: Vec3, conditioning: [f32; 3]) -> Vec3 {
    if config.has_full_image_camera() {
        return translation;
    }
    let depth = translation.z / (compute_focal_ratio(config) * conditioning[2]);
    translation.with_z(0.0) + Vec2::from_slice(&conditioning).extend(1.0) * depth
}

/// The camera of each sample of a batch.
#[expect(
    clippy::large_enum_variant,
    reason = "one value lives for one forward pass"
)]
pub enum BatchCamera<'a> {
    /// One of `EXTRA.FOCAL_LENGTH` that points at the crop.
    Crop(&'a Config),
    /// The columns of these names in [`Labels`](baton_people::Labels).
    FullImage {
        box_conditioning: Tensor<2>,
        focal_matrix: Tensor<2>,
    },
}

impl<'a> BatchCamera<'a> {
    pub fn new(config: &'a Config, targets: &Targets) -> Self {
        match config.has_full_image_camera() {
            true => Self::FullImage {
                box_conditioning: targets.get_columns(&targets.layout.box_conditioning),
                focal_matrix: targets.get_columns(&targets.layout.focal_matrix),
            },
            false => Self::Crop(config),
        }
    }

    /// `[batch, 3]`: the network's second input.
    pub fn get_box_conditioning(&self) -> Option<Tensor<2>> {
        match self {
            Self::Crop(_) => None,
            Self::FullImage {
                box_conditioning, ..
            } => Some(box_conditioning.clone()),
        }
    }

    /// Converts the weak-perspective (scale, x, y) to a translation in meters, both `[batch, 3]`.
    pub fn compute_translation(&self, camera: Tensor<2>) -> Tensor<2> {
        let (scale, shift) = (camera.clone().narrow(1, 0, 1), camera.narrow(1, 1, 2));
        let columns = match self {
            Self::Crop(config) => {
                let scale_in_pixels = scale * config.model.image_size as f32 + SCALE_EPSILON;
                vec![
                    shift,
                    scale_in_pixels.recip() * (2.0 * config.extra.focal_length),
                ]
            }
            Self::FullImage {
                box_conditioning, ..
            } => {
                let side = box_conditioning.clone().narrow(1, 2, 1);
                let depth = (scale * side + SCALE_EPSILON).recip() * 2.0;
                let center_ray = box_conditioning.clone().narrow(1, 0, 2);
                vec![shift + center_ray * depth.clone(), depth]
            }
        };
        Tensor::cat(columns, 1)
    }

    /// From `[batch, keypoints, 3]` to `[batch, keypoints, 2]`, where the crop spans -0.5 to 0.5.
    pub fn project(&self, keypoints: Tensor<3>, translation: Tensor<2>) -> Tensor<3> {
        let batch = translation.dims()[0];
        let project_at_focal_ratio = |focal_ratio| -> Tensor<3> {
            project_keypoints(keypoints.unsqueeze_dim(1), translation, focal_ratio).flatten(0, 1)
        };
        match self {
            Self::Crop(config) => project_at_focal_ratio(compute_focal_ratio(config)),
            Self::FullImage {
                box_conditioning,
                focal_matrix,
            } => {
                let center_ray = box_conditioning.clone().narrow(1, 0, 2).unsqueeze_dim(1);
                (project_at_focal_ratio(1.0) - center_ray)
                    .matmul(focal_matrix.clone().reshape([batch, 2, 2]))
            }
        }
    }
}
