//! The kinematic chain and the skinning of keypoints. One block takes one pose.
//!
//! A transform is a row-major 3x4 matrix. A joint's local transform rotates about its rest position,
//! and its global transform is its parent's times that. Row `r` of a global transform depends only on
//! row `r` of the parent's transform, so three threads walk the chain without waiting for each other.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::BLOCK_SIZE;
use crate::launcher::{Grid, launch};
use crate::matrix::Argument;
use crate::{Element, Launcher, Matrix};

/// The inputs of both passes. All are fp32, and all but `parents` have one row per pose.
pub struct SkinningInputs {
    /// `[poses, joints * 9]`: row-major matrices.
    pub rotations: Matrix,
    /// `[poses, joints * 3]`: the joints at rest.
    pub rest_joints: Matrix,
    /// `[poses, keypoints * joints * 4]`: the homogeneous point that each joint moves for each keypoint.
    pub points: Matrix,
    /// `[joints]`: each joint's parent, which precedes it. The root's entry is not read.
    pub parents: Matrix,
}

impl SkinningInputs {
    /// The numbers of poses, joints and keypoints.
    fn count_dims(&self) -> [usize; 3] {
        let (joint_count, [pose_count, width]) = (self.parents.element_count(), self.points.dims());
        [pose_count, joint_count, width / (4 * joint_count)]
    }

    fn bind(&self) -> [Argument; 4] {
        let [pose_count, joint_count, keypoint_count] = self.count_dims();
        let total = pose_count * joint_count;
        [
            self.rotations.bind(9 * total, Element::F32),
            self.rest_joints.bind(3 * total, Element::F32),
            self.points.bind(4 * total * keypoint_count, Element::F32),
            self.parents.bind(joint_count, Element::F32),
        ]
    }
}

/// The parent of `joint_index`, which is not the root. The clamp keeps a bad index inside shared memory.
#[cube]
fn load_parent(parents: &[f32], joint_index: usize) -> usize {
    min(usize::cast_from(parents[joint_index]), joint_index - 1)
}

/// Fills `local` and `global` with the block's transforms. All threads enter.
#[cube]
fn compute_transforms(
    rotations: &[f32],
    rest_joints: &[f32],
    parents: &[f32],
    local: &mut [f32],
    global: &mut [f32],
    #[comptime] joint_count: usize,
) {
    let thread = UNIT_POS_X as usize;
    let first_line = CUBE_POS_X as usize * joint_count * 3;
    for line in range_stepped(thread, joint_count * 3, BLOCK_SIZE) {
        let mut translation = 0.0f32;
        #[unroll]
        for column in 0..3usize {
            let value = rotations[3 * (first_line + line) + column];
            let identity = select(line % 3 == column, 1.0f32, 0.0f32);
            translation -= (value - identity) * rest_joints[first_line + line / 3 * 3 + column];
            local[4 * line + column] = value;
        }
        local[4 * line + 3] = translation;
    }
    sync_cube();
    if thread < 3 {
        #[unroll]
        for column in 0..4usize {
            global[4 * thread + column] = local[4 * thread + column];
        }
        for joint in 1..joint_count {
            let parent_line = 12 * load_parent(parents, joint) + 4 * thread;
            #[unroll]
            for column in 0..4usize {
                let mut sum = 0.0f32;
                if comptime![column == 3] {
                    sum = global[parent_line + 3];
                }
                #[unroll]
                for inner in 0..3usize {
                    sum += global[parent_line + inner] * local[12 * joint + 4 * inner + column];
                }
                global[12 * joint + 4 * thread + column] = sum;
            }
        }
    }
    sync_cube();
}

#[cube(launch_unchecked)]
fn skin_keypoints(
    rotations: &[f32],
    rest_joints: &[f32],
    points: &[f32],
    parents: &[f32],
    keypoints: &mut [f32],
    keypoint_count: u32,
    #[comptime] joint_count: usize,
) {
    let mut local = Shared::<[f32]>::new_slice(comptime![12 * joint_count]);
    let mut global = Shared::<[f32]>::new_slice(comptime![12 * joint_count]);
    compute_transforms(
        rotations,
        rest_joints,
        parents,
        &mut local,
        &mut global,
        joint_count,
    );
    let first_keypoint = (CUBE_POS_X * keypoint_count) as usize;
    for index in range_stepped(UNIT_POS_X as usize, 3 * keypoint_count as usize, BLOCK_SIZE) {
        let start = (first_keypoint + index / 3) * 4 * joint_count;
        let mut sum = 0.0f32;
        for joint in 0..joint_count {
            #[unroll]
            for column in 0..4usize {
                sum += global[12 * joint + 4 * (index % 3) + column]
                    * points[start + 4 * joint + column];
            }
        }
        keypoints[3 * first_keypoint + index] = sum;
    }
}

/// The keypoints, `[poses, keypoints * 3]`.
pub fn forward(launcher: &Launcher, inputs: &SkinningInputs) -> Result<Matrix> {
    let [pose_count, joint_count, keypoint_count] = inputs.count_dims();
    let keypoints = launcher.allocate([pose_count, 3 * keypoint_count], Element::F32);
    let [rotations, rest_joints, points, parents] = inputs.bind();
    launch!(
        launcher, skin_keypoints::SkinKeypoints, Grid::new([pose_count, 1], BLOCK_SIZE),
        buffers: [rotations, rest_joints, points, parents, keypoints.bind_all()],
        scalars: [keypoint_count],
        constants: [joint_count],
    )?;
    Ok(keypoints)
}

#[cube(launch_unchecked)]
fn backpropagate_skinning(
    keypoint_gradient: &[f32],
    rotations: &[f32],
    rest_joints: &[f32],
    points: &[f32],
    parents: &[f32],
    rotation_gradient: &mut [f32],
    rest_joint_gradient: &mut [f32],
    point_gradient: &mut [f32],
    keypoint_count: u32,
    #[comptime] joint_count: usize,
) {
    let transform_len = comptime![12 * joint_count];
    let mut local = Shared::<[f32]>::new_slice(transform_len);
    let mut global = Shared::<[f32]>::new_slice(transform_len);
    let mut global_gradient = Shared::<[f32]>::new_slice(transform_len);
    let mut local_gradient = Shared::<[f32]>::new_slice(transform_len);
    compute_transforms(
        rotations,
        rest_joints,
        parents,
        &mut local,
        &mut global,
        joint_count,
    );
    let thread = UNIT_POS_X as usize;
    let keypoint_count = keypoint_count as usize;
    let first_keypoint = CUBE_POS_X as usize * keypoint_count;
    let point_len = comptime![4 * joint_count];

    // From the keypoints to the points and to the global transforms.
    for index in range_stepped(thread, keypoint_count * point_len, BLOCK_SIZE) {
        let keypoint = first_keypoint + index / point_len;
        let start = index % point_len / 4 * 12 + index % 4;
        let mut sum = 0.0f32;
        #[unroll]
        for row in 0..3usize {
            sum += keypoint_gradient[3 * keypoint + row] * global[start + 4 * row];
        }
        point_gradient[first_keypoint * point_len + index] = sum;
    }
    for index in range_stepped(thread, transform_len, BLOCK_SIZE) {
        let mut sum = 0.0f32;
        for keypoint in first_keypoint..first_keypoint + keypoint_count {
            sum += keypoint_gradient[3 * keypoint + index % 12 / 4]
                * points[keypoint * point_len + index / 12 * 4 + index % 4];
        }
        global_gradient[index] = sum;
    }
    sync_cube();

    // From each joint's global transform to its parent's transform, leaves first.
    if thread < 3 {
        for step in 1..joint_count {
            let joint = joint_count - step;
            let line = 12 * joint + 4 * thread;
            let parent_line = 12 * load_parent(parents, joint) + 4 * thread;
            #[unroll]
            for inner in 0..3usize {
                let mut sum = 0.0f32;
                #[unroll]
                for column in 0..4usize {
                    sum += global_gradient[line + column] * local[12 * joint + 4 * inner + column];
                }
                global_gradient[parent_line + inner] += sum;
            }
            let translation_gradient = global_gradient[line + 3];
            global_gradient[parent_line + 3] += translation_gradient;
        }
    }
    sync_cube();

    // From the global transforms to the local ones.
    for index in range_stepped(thread, transform_len, BLOCK_SIZE) {
        let joint = index / 12;
        let mut sum = global_gradient[index];
        if joint > 0 {
            let parent_column = 12 * load_parent(parents, joint) + index % 12 / 4;
            sum = 0.0f32;
            #[unroll]
            for row in 0..3usize {
                sum += global[parent_column + 4 * row]
                    * global_gradient[12 * joint + 4 * row + index % 4];
            }
        }
        local_gradient[index] = sum;
    }
    sync_cube();

    // From the local transforms to the rotations and the rest positions.
    let first_line = CUBE_POS_X as usize * joint_count * 3;
    for line in range_stepped(thread, joint_count * 3, BLOCK_SIZE) {
        let joint_line = line / 3 * 3;
        let mut rest_gradient = local_gradient[4 * line + 3];
        #[unroll]
        for other in 0..3usize {
            rotation_gradient[3 * (first_line + line) + other] = local_gradient[4 * line + other]
                - local_gradient[4 * line + 3] * rest_joints[first_line + joint_line + other];
            let other_start = 4 * (joint_line + other);
            rest_gradient -= local[other_start + line % 3] * local_gradient[other_start + 3];
        }
        rest_joint_gradient[first_line + line] = rest_gradient;
    }
}

/// The gradients of the rotations, the rest joints and the points.
pub fn backward(
    launcher: &Launcher,
    inputs: &SkinningInputs,
    keypoint_gradient: &Matrix,
) -> Result<[Matrix; 3]> {
    let [pose_count, joint_count, keypoint_count] = inputs.count_dims();
    let gradients = [&inputs.rotations, &inputs.rest_joints, &inputs.points]
        .map(|input| launcher.allocate(input.dims(), Element::F32));
    let [rotations, rest_joints, points, parents] = inputs.bind();
    launch!(
        launcher, backpropagate_skinning::BackpropagateSkinning,
        Grid::new([pose_count, 1], BLOCK_SIZE),
        buffers: [
            keypoint_gradient.bind(3 * pose_count * keypoint_count, Element::F32),
            rotations,
            rest_joints,
            points,
            parents,
            gradients[0].bind_all(),
            gradients[1].bind_all(),
            gradients[2].bind_all(),
        ],
        scalars: [keypoint_count],
        constants: [joint_count],
    )?;
    Ok(gradients)
}
