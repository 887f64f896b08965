//! The mean parameters that every head starts from.

use std::path::Path;

use anyhow::{Context, Result};
use baton_config::Config;
use baton_data::npz::Npz;
use baton_people::{BODY, Skeleton};
use glam::Vec3;

use crate::conventions::Conventions;

/// The 6D pose, the betas and the camera's (scale, x, y).
pub type MeanParams = [Vec<f32>; 3];

const IDENTITY_6D: [f32; 6] = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0];

/// Reads `MEAN_PARAMS`, or returns the rest pose if it is unset.
pub fn load_mean_params(config: &Config, skeleton: &Skeleton) -> Result<MeanParams> {
    let conventions = Conventions::from_config(config);
    if let Some(path) = (conventions.get_mean_params_path)(config) {
        return read_mean_params(path, skeleton, conventions.has_mixed_6d_layout)
            .context(conventions.mean_params_key);
    }
    // An upright body is rotated by 180 degrees about x, since the camera's y points down.
    let mut pose = IDENTITY_6D.repeat(skeleton.joint_count());
    pose[4] = -1.0;
    let camera = vec![conventions.default_camera_scale, 0.0, 0.0];
    Ok([pose, vec![0.0; skeleton.beta_count], camera])
}

/// The deviation of a joint's six values from two orthonormal columns.
fn compute_orthonormality_error(joint: &[f32; 6]) -> f32 {
    let [first, second] = [0, 3].map(|start| Vec3::from_slice(&joint[start..]));
    (first.length() - 1.0).abs() + (second.length() - 1.0).abs() + first.dot(second).abs()
}

/// SPIN's `smpl_mean_params.npz` interleaves each joint's two columns. In HaMeR's file only the root is
/// interleaved, so with `has_mixed_layout` each joint takes the layout that is closer to a rotation.
///
/// SMPL's file also serves SMPL-X and other beta counts: the joints that it lacks are at rest.
fn read_mean_params(
    path: &Path,
    skeleton: &Skeleton,
    has_mixed_layout: bool,
) -> Result<MeanParams> {
    let file = Npz::open(path)?;
    let (pose_len, smpl_pose_len) = (6 * skeleton.joint_count(), 6 * BODY.joint_count());
    let extends_smpl = skeleton.pose_parts.len() > 1;
    let [pose, shape, camera] = [
        (
            "pose",
            [
                pose_len,
                if extends_smpl {
                    smpl_pose_len
                } else {
                    pose_len
                },
            ],
        ),
        ("shape", [skeleton.beta_count, BODY.beta_count]),
        ("cam", [3; 2]),
    ]
    .map(|(name, allowed_lengths)| read_flattened(&file, name, allowed_lengths));
    let deinterleave_rotation = |joint: &[f32; 6]| {
        let converted = [0, 2, 4, 1, 3, 5].map(|index| joint[index]);
        match has_mixed_layout
            && compute_orthonormality_error(joint) <= compute_orthonormality_error(&converted)
        {
            true => *joint,
            false => converted,
        }
    };
    let mut pose: Vec<_> = pose?
        .as_chunks()
        .0
        .iter()
        .map(deinterleave_rotation)
        .collect();
    if pose.len() != skeleton.joint_count() {
        pose.truncate(1 + skeleton.pose_parts[0].1);
        pose.resize(skeleton.joint_count(), IDENTITY_6D);
    }
    let mut shape = shape?;
    shape.resize(skeleton.beta_count, 0.0);
    Ok([pose.into_flattened(), shape, camera?])
}

/// An array of any shape whose length is in `allowed_lengths`: SPIN's own file is flat, and one saved
/// from its model's buffers has a batch axis.
fn read_flattened(file: &Npz, name: &str, allowed_lengths: [usize; 2]) -> Result<Vec<f32>> {
    let mut shape = file.read_shape(name)?;
    if !allowed_lengths.contains(&shape.iter().copied().fold(1, usize::saturating_mul)) {
        shape = vec![allowed_lengths[0]];
    }
    let expected_shape: Vec<_> = shape.into_iter().map(Some).collect();
    Ok(file.read_floats(name, &expected_shape)?.values)
}
