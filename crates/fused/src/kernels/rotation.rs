//! Rotation matrices from their 6D form, by Gram-Schmidt. One thread takes one joint.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::WARP_SIZE;
use super::vec3::Vec3;
use crate::launcher::{Grid, launch};
use crate::{Element, Launcher, Matrix};

const BLOCK_SIZE: usize = 2 * WARP_SIZE;
/// The square of the minimum length that a vector is divided by, as in PyTorch's `normalize`.
const MIN_SQUARED_LENGTH: f32 = 1e-24;

#[cube]
fn compute_inverse_length(vector: Vec3) -> f32 {
    let square = vector.dot(vector);
    1.0f32 / select(square < MIN_SQUARED_LENGTH, MIN_SQUARED_LENGTH, square).sqrt()
}

#[cube]
fn normalize(vector: Vec3) -> Vec3 {
    vector.scale(compute_inverse_length(vector))
}

/// The gradient of `vector`, from that of `normalize(vector)`.
#[cube]
fn backpropagate_normalize(vector: Vec3, gradient: Vec3) -> Vec3 {
    let unit = normalize(vector);
    let is_clamped = vector.dot(vector) < MIN_SQUARED_LENGTH;
    let radial = select(is_clamped, 0.0f32, unit.dot(gradient));
    gradient
        .add_scaled(unit, -radial)
        .scale(compute_inverse_length(vector))
}

#[cube(launch_unchecked)]
fn convert_6d_rotations(poses: &[f32], rotations: &mut [f32], joint_count: u32) {
    let joint = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    if joint < joint_count as usize {
        let first = normalize(Vec3::load(poses, 6 * joint, 1usize));
        let raw_second = Vec3::load(poses, 6 * joint + 3, 1usize);
        let second = normalize(raw_second.add_scaled(first, -first.dot(raw_second)));
        first.store(rotations, 9 * joint, 3usize);
        second.store(rotations, 9 * joint + 1, 3usize);
        first.cross(second).store(rotations, 9 * joint + 2, 3usize);
    }
}

#[cube(launch_unchecked)]
fn backpropagate_6d_rotations(
    rotation_gradient: &[f32],
    poses: &[f32],
    pose_gradient: &mut [f32],
    joint_count: u32,
) {
    let joint = (CUBE_POS_X * CUBE_DIM_X + UNIT_POS_X) as usize;
    if joint < joint_count as usize {
        let raw_first = Vec3::load(poses, 6 * joint, 1usize);
        let raw_second = Vec3::load(poses, 6 * joint + 3, 1usize);
        let first = normalize(raw_first);
        let overlap = first.dot(raw_second);
        let rejection = raw_second.add_scaled(first, -overlap);

        let third_gradient = Vec3::load(rotation_gradient, 9 * joint + 2, 3usize);
        let second_gradient = Vec3::load(rotation_gradient, 9 * joint + 1, 3usize)
            .add_scaled(third_gradient.cross(first), 1.0f32);
        let rejection_gradient = backpropagate_normalize(rejection, second_gradient);
        let overlap_gradient = -rejection_gradient.dot(first);
        let first_gradient = Vec3::load(rotation_gradient, 9 * joint, 3usize)
            .add_scaled(normalize(rejection).cross(third_gradient), 1.0f32)
            .add_scaled(rejection_gradient, -overlap)
            .add_scaled(raw_second, overlap_gradient);
        backpropagate_normalize(raw_first, first_gradient).store(pose_gradient, 6 * joint, 1usize);
        rejection_gradient
            .add_scaled(first, overlap_gradient)
            .store(pose_gradient, 6 * joint + 3, 1usize);
    }
}

fn build_grid(joint_count: usize) -> Grid {
    Grid::new([joint_count.div_ceil(BLOCK_SIZE), 1], BLOCK_SIZE)
}

/// From fp32 `poses`, each joint's first and second column, to row-major matrices `[joints, 9]`.
pub fn forward(launcher: &Launcher, poses: &Matrix) -> Result<Matrix> {
    let joint_count = poses.element_count() / 6;
    let rotations = launcher.allocate([joint_count, 9], Element::F32);
    launch!(
        launcher, convert_6d_rotations::Convert6dRotations, build_grid(joint_count),
        buffers: [poses.bind(6 * joint_count, Element::F32), rotations.bind_all()],
        scalars: [joint_count],
        constants: [],
    )?;
    Ok(rotations)
}

/// The gradient of `poses`.
pub fn backward(launcher: &Launcher, poses: &Matrix, rotation_gradient: &Matrix) -> Result<Matrix> {
    let joint_count = poses.element_count() / 6;
    let pose_gradient = launcher.allocate(poses.dims(), Element::F32);
    launch!(
        launcher, backpropagate_6d_rotations::Backpropagate6dRotations, build_grid(joint_count),
        buffers: [
            rotation_gradient.bind(9 * joint_count, Element::F32),
            poses.bind(6 * joint_count, Element::F32),
            pose_gradient.bind_all(),
        ],
        scalars: [joint_count],
        constants: [],
    )?;
    Ok(pose_gradient)
}
