//! The projection of keypoints and the five supervised errors of a pose. One warp takes one pose.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::WARP_SIZE;
use super::reduction::sum_warp;
use super::vec3::Vec3;
use crate::launcher::{Grid, launch};
use crate::matrix::Argument;
use crate::{Element, Launcher, Matrix};

/// The errors of a pose: 2D keypoints, 3D keypoints, root rotation, other rotations, betas.
const ERROR_COUNT: usize = 5;

/// The first column of each field in a row of labels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct LabelColumns {
    /// x, y and a confidence for each keypoint.
    pub keypoints_2d: usize,
    /// x, y, z and a confidence for each keypoint.
    pub keypoints_3d: usize,
    /// Row-major matrices, the root's first.
    pub rotations: usize,
    /// The loss weight of the rotations.
    pub has_pose: usize,
    /// The shape coefficients.
    pub betas: usize,
    /// The loss weight of the shape coefficients.
    pub has_betas: usize,
}

/// The inputs of both passes, all fp32. Each sample has the same number of consecutive poses.
pub struct KeypointErrorInputs {
    /// `[poses, keypoints * 3]`, without the translation.
    pub keypoints: Matrix,
    /// `[poses, joints * 9]`
    pub rotations: Matrix,
    /// `[poses, betas]`
    pub betas: Matrix,
    /// `[samples, 3]`
    pub translation: Matrix,
    /// `[samples, any]`
    pub labels: Matrix,
    /// The layout of `labels`.
    pub columns: LabelColumns,
    /// The keypoint that 3D errors are relative to.
    pub pelvis_index: usize,
    /// The focal length, in units of the crop size.
    pub focal_ratio: f32,
}

/// The compile-time sizes of both kernels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Sizes {
    keypoint_count: usize,
    rotation_len: usize,
    beta_count: usize,
    label_len: usize,
    pelvis_index: usize,
}

impl KeypointErrorInputs {
    /// Returns the five buffers, their sizes, and the number of poses per sample.
    fn bind(&self) -> ([Argument; 5], Sizes, usize) {
        let ([pose_count, width], [sample_count, label_len]) =
            (self.keypoints.dims(), self.labels.dims());
        let sizes = Sizes {
            keypoint_count: width / 3,
            rotation_len: self.rotations.dims()[1],
            beta_count: self.betas.dims()[1],
            label_len,
            pelvis_index: self.pelvis_index,
        };
        let field_ends = [
            self.columns.keypoints_2d + 3 * sizes.keypoint_count,
            self.columns.keypoints_3d + 4 * sizes.keypoint_count,
            self.columns.rotations + sizes.rotation_len,
            self.columns.has_pose + 1,
            self.columns.betas + sizes.beta_count,
            self.columns.has_betas + 1,
        ];
        assert!(field_ends.iter().all(|&end| end <= label_len));
        assert!(
            self.pelvis_index < sizes.keypoint_count && pose_count.is_multiple_of(sample_count)
        );
        let arguments = [
            (&self.keypoints, pose_count * 3 * sizes.keypoint_count),
            (&self.rotations, pose_count * sizes.rotation_len),
            (&self.betas, pose_count * sizes.beta_count),
            (&self.translation, sample_count * 3),
            (&self.labels, sample_count * label_len),
        ];
        let arguments = arguments.map(|(matrix, count)| matrix.bind(count, Element::F32));
        (arguments, sizes, pose_count / sample_count)
    }
}

/// One keypoint against its labels.
#[derive(CubeType)]
struct Residuals {
    /// The translated keypoint.
    position: Vec3,
    /// Its `z` is 0.
    error_2d: Vec3,
    confidence_2d: f32,
    /// Relative to the pelvis.
    error_3d: Vec3,
    confidence_3d: f32,
}

#[cube]
fn compute_residuals(
    keypoints: &[f32],
    translation: &[f32],
    labels: &[f32],
    sample: usize,
    keypoint: usize,
    focal_ratio: f32,
    #[comptime] sizes: Sizes,
    #[comptime] columns: LabelColumns,
) -> Residuals {
    let first_keypoint = CUBE_POS_X as usize * sizes.keypoint_count;
    let start_2d = sample * sizes.label_len + columns.keypoints_2d + 3 * keypoint;
    let first_3d = sample * sizes.label_len + columns.keypoints_3d;
    let point = Vec3::load(keypoints, 3 * (first_keypoint + keypoint), 1usize);
    let position = point.add_scaled(Vec3::load(translation, 3 * sample, 1usize), 1.0f32);
    let pelvis_error = Vec3::load(keypoints, 3 * (first_keypoint + sizes.pelvis_index), 1usize)
        .add_scaled(
            Vec3::load(labels, first_3d + 4 * sizes.pelvis_index, 1usize),
            -1.0f32,
        );
    Residuals {
        position,
        error_2d: Vec3 {
            x: position.x / position.z * focal_ratio - labels[start_2d],
            y: position.y / position.z * focal_ratio - labels[start_2d + 1],
            z: 0.0f32,
        },
        confidence_2d: labels[start_2d + 2],
        error_3d: point
            .add_scaled(Vec3::load(labels, first_3d + 4 * keypoint, 1usize), -1.0f32)
            .add_scaled(pelvis_error, -1.0f32),
        confidence_3d: labels[first_3d + 4 * keypoint + 3],
    }
}

#[cube]
fn compute_l1_norm(vector: Vec3) -> f32 {
    vector.x.abs() + vector.y.abs() + vector.z.abs()
}

#[cube]
fn compute_sign(value: f32) -> f32 {
    select(
        value > 0.0f32,
        1.0f32,
        select(value < 0.0f32, -1.0f32, 0.0f32),
    )
}

#[cube]
fn compute_signs(vector: Vec3) -> Vec3 {
    Vec3 {
        x: compute_sign(vector.x),
        y: compute_sign(vector.y),
        z: compute_sign(vector.z),
    }
}

#[cube(launch_unchecked)]
fn compute_pose_errors(
    keypoints: &[f32],
    rotations: &[f32],
    betas: &[f32],
    translation: &[f32],
    labels: &[f32],
    errors: &mut [f32],
    poses_per_sample: u32,
    focal_ratio: f32,
    #[comptime] sizes: Sizes,
    #[comptime] columns: LabelColumns,
) {
    let pose = CUBE_POS_X as usize;
    let lane = UNIT_POS_X as usize;
    let sample = pose / poses_per_sample as usize;
    let row = sample * sizes.label_len;
    let mut sums = Array::<f32>::new(ERROR_COUNT);
    #[unroll]
    for term in 0..ERROR_COUNT {
        sums[term] = 0.0f32;
    }
    for keypoint in range_stepped(lane, sizes.keypoint_count, WARP_SIZE) {
        let residuals = compute_residuals(
            keypoints,
            translation,
            labels,
            sample,
            keypoint,
            focal_ratio,
            sizes,
            columns,
        );
        sums[0] += compute_l1_norm(residuals.error_2d) * residuals.confidence_2d;
        sums[1] += compute_l1_norm(residuals.error_3d) * residuals.confidence_3d;
    }
    for index in range_stepped(lane, sizes.rotation_len, WARP_SIZE) {
        let error =
            rotations[pose * sizes.rotation_len + index] - labels[row + columns.rotations + index];
        let square = error * error * labels[row + columns.has_pose];
        sums[2] += select(index < 9, square, 0.0f32);
        sums[3] += select(index < 9, 0.0f32, square);
    }
    for index in range_stepped(lane, sizes.beta_count, WARP_SIZE) {
        let error = betas[pose * sizes.beta_count + index] - labels[row + columns.betas + index];
        sums[4] += error * error * labels[row + columns.has_betas];
    }
    #[unroll]
    for term in 0..ERROR_COUNT {
        let total = sum_warp(sums[term]);
        if lane == 0 {
            errors[pose * ERROR_COUNT + term] = total;
        }
    }
}

/// `[poses, 5]`: the weighted L1 errors of the 2D and the 3D keypoints, then the squared errors of
/// the root's rotation, the other rotations and the betas.
pub fn forward(launcher: &Launcher, inputs: &KeypointErrorInputs) -> Result<Matrix> {
    let ([keypoints, rotations, betas, translation, labels], sizes, poses_per_sample) =
        inputs.bind();
    let pose_count = inputs.keypoints.dims()[0];
    let errors = launcher.allocate([pose_count, ERROR_COUNT], Element::F32);
    launch!(
        launcher, compute_pose_errors::ComputePoseErrors, Grid::new([pose_count, 1], WARP_SIZE),
        buffers: [keypoints, rotations, betas, translation, labels, errors.bind_all()],
        scalars: [poses_per_sample, inputs.focal_ratio],
        constants: [sizes, inputs.columns],
    )?;
    Ok(errors)
}

#[cube(launch_unchecked)]
fn backpropagate_pose_errors(
    error_gradient: &[f32],
    keypoints: &[f32],
    rotations: &[f32],
    betas: &[f32],
    translation: &[f32],
    labels: &[f32],
    keypoint_gradient: &mut [f32],
    rotation_gradient: &mut [f32],
    beta_gradient: &mut [f32],
    translation_gradient: &mut [f32],
    poses_per_sample: u32,
    focal_ratio: f32,
    #[comptime] sizes: Sizes,
    #[comptime] columns: LabelColumns,
) {
    let pose = CUBE_POS_X as usize;
    let lane = UNIT_POS_X as usize;
    let sample = pose / poses_per_sample as usize;
    let row = sample * sizes.label_len;
    let first_term = pose * ERROR_COUNT;
    // The gradient of the translation, then the negative of the pelvis's gradient.
    let mut sums = Array::<f32>::new(6usize);
    #[unroll]
    for index in 0..6usize {
        sums[index] = 0.0f32;
    }
    for keypoint in range_stepped(lane, sizes.keypoint_count, WARP_SIZE) {
        let residuals = compute_residuals(
            keypoints,
            translation,
            labels,
            sample,
            keypoint,
            focal_ratio,
            sizes,
            columns,
        );
        let position = residuals.position;
        let weight_2d = error_gradient[first_term] * residuals.confidence_2d;
        let planar = compute_signs(residuals.error_2d).scale(weight_2d * focal_ratio / position.z);
        let from_2d = Vec3 {
            x: planar.x,
            y: planar.y,
            z: -(planar.x * position.x + planar.y * position.y) / position.z,
        };
        let from_3d = compute_signs(residuals.error_3d)
            .scale(error_gradient[first_term + 1] * residuals.confidence_3d);
        let start = 3 * (pose * sizes.keypoint_count + keypoint);
        from_2d
            .add_scaled(from_3d, 1.0f32)
            .store(keypoint_gradient, start, 1usize);
        sums[0] += from_2d.x;
        sums[1] += from_2d.y;
        sums[2] += from_2d.z;
        sums[3] += from_3d.x;
        sums[4] += from_3d.y;
        sums[5] += from_3d.z;
    }
    #[unroll]
    for axis in 0..3usize {
        let translation_sum = sum_warp(sums[axis]);
        let pelvis_sum = sum_warp(sums[3 + axis]);
        // This is the lane that stored the pelvis's gradient.
        if lane == comptime![sizes.pelvis_index % WARP_SIZE] {
            translation_gradient[3 * pose + axis] = translation_sum;
            keypoint_gradient[3 * (pose * sizes.keypoint_count + sizes.pelvis_index) + axis] -=
                pelvis_sum;
        }
    }

    for index in range_stepped(lane, sizes.rotation_len, WARP_SIZE) {
        let offset = pose * sizes.rotation_len + index;
        let error = rotations[offset] - labels[row + columns.rotations + index];
        let weight = error_gradient[first_term + select(index < 9, 2usize, 3usize)];
        rotation_gradient[offset] = 2.0f32 * error * weight * labels[row + columns.has_pose];
    }
    for index in range_stepped(lane, sizes.beta_count, WARP_SIZE) {
        let offset = pose * sizes.beta_count + index;
        let error = betas[offset] - labels[row + columns.betas + index];
        let weight = error_gradient[first_term + 4];
        beta_gradient[offset] = 2.0f32 * error * weight * labels[row + columns.has_betas];
    }
}

/// The gradients of the keypoints, the rotations, the betas and the translation, each with one row
/// per pose.
pub fn backward(
    launcher: &Launcher,
    inputs: &KeypointErrorInputs,
    error_gradient: &Matrix,
) -> Result<[Matrix; 4]> {
    let ([keypoints, rotations, betas, translation, labels], sizes, poses_per_sample) =
        inputs.bind();
    let pose_count = inputs.keypoints.dims()[0];
    let gradients = [
        3 * sizes.keypoint_count,
        sizes.rotation_len,
        sizes.beta_count,
        3,
    ]
    .map(|width| launcher.allocate([pose_count, width], Element::F32));
    launch!(
        launcher, backpropagate_pose_errors::BackpropagatePoseErrors,
        Grid::new([pose_count, 1], WARP_SIZE),
        buffers: [
            error_gradient.bind(pose_count * ERROR_COUNT, Element::F32),
            keypoints,
            rotations,
            betas,
            translation,
            labels,
            gradients[0].bind_all(),
            gradients[1].bind_all(),
            gradients[2].bind_all(),
            gradients[3].bind_all(),
        ],
        scalars: [poses_per_sample, inputs.focal_ratio],
        constants: [sizes, inputs.columns],
    )?;
    Ok(gradients)
}
