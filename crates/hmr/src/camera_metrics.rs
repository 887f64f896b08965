//! The errors of the root's position and orientation in the camera's frame.

use baton_body::Body;
use baton_config::Config;
use baton_people::Labels;
use glam::{Quat, Vec3};

use crate::camera::convert_to_image_camera;
use crate::outputs::{BodyParameters, Prediction};

/// In degrees, millimeters and millimeters. The translation of a model with the crop's camera is converted
/// with the labeled intrinsics. For the last metric it keeps the depth that `EXTRA.FOCAL_LENGTH` gives.
pub const NAMES: [&str; 3] = [
    "orientation_error",
    "translation_error",
    "fixed_focal_translation_error",
];

/// One sample's value of each of [`NAMES`], or `None` without its labels.
pub fn compute_errors(
    config: &Config,
    body: &Body,
    prediction: &Prediction,
    labels: &Labels,
) -> [Option<f32>; 3] {
    let expected = BodyParameters {
        rotations: labels.rotations,
        betas: labels.betas,
    };
    let [rotation, expected_rotation] = [prediction.parameters, expected].map(|parameters| {
        parameters
            .iter_rotations()
            .next()
            .expect("a body has a root")
    });
    let difference = Quat::from_mat3(&(expected_rotation.transpose() * rotation));
    let angle = 2.0 * difference.xyz().length().atan2(difference.w.abs());

    let get_root = |betas| body.compute_rest_joints(betas)[0];
    let compute_distance_mm = |translation: Vec3| {
        let expected_root = labels.translation? + get_root(labels.betas);
        Some(1000.0 * expected_root.distance(get_root(prediction.parameters.betas) + translation))
    };
    let translation =
        convert_to_image_camera(config, prediction.translation, labels.box_conditioning);
    [
        (labels.has_pose > 0.0).then_some(angle.to_degrees()),
        compute_distance_mm(translation),
        compute_distance_mm(translation.with_z(prediction.translation.z))
            .filter(|_| !config.has_full_image_camera()),
    ]
}
