//! The geometry of a body model: its arguments, and its portable implementations, which Burn
//! differentiates.

use burn::tensor::{Device, Int, Tensor, TensorData};

use crate::create_flat_tensor;

/// The joints of a body model, with the constants that posing them needs.
pub struct KinematicTree {
    /// `[joints]`: each joint's parent, and 0 for the root.
    pub(crate) parents: Tensor<1>,
    /// Each joint's ancestor 1, 2, 4, ... levels up. Past the root is the identity, after the last
    /// joint.
    ancestors: Vec<Tensor<1, Int>>,
    /// `[1, 1, 4, 4]`
    identity: Tensor<4>,
}

impl KinematicTree {
    /// Joint 0 is the root, and every other joint's parent precedes it.
    pub fn new(parents: &[Option<usize>], device: &Device) -> Self {
        let joint_count = parents.len();
        assert!(
            (0..joint_count)
                .all(|joint| parents[joint].map_or(joint == 0, |parent| parent < joint))
        );
        let first_level = parents.iter().map(|parent| parent.unwrap_or(joint_count));
        let mut level: Vec<_> = first_level.chain([joint_count]).collect();
        let mut ancestors = Vec::new();
        while level.iter().any(|&joint| joint != joint_count) {
            let indices = level.iter().map(|&joint| joint as i64).collect();
            ancestors.push(Tensor::from_data(
                TensorData::new(indices, [joint_count + 1]),
                device,
            ));
            level = level.iter().map(|&joint| level[joint]).collect();
        }
        let parents = parents.iter().map(|parent| parent.unwrap_or(0) as f32);
        Self {
            parents: create_flat_tensor(parents.collect(), device),
            ancestors,
            identity: Tensor::<2>::eye(4, device).unsqueeze(),
        }
    }
}

/// The first column of each field in a row of labels.
#[derive(Debug, Clone, Copy)]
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

/// The inputs of [`Ops::compute_pose_errors`](crate::Ops::compute_pose_errors) that get no
/// gradient.
#[derive(Debug, Clone)]
pub struct PoseErrorInputs {
    /// `[samples, any]`
    pub labels: Tensor<2>,
    /// The layout of `labels`.
    pub columns: LabelColumns,
    /// The keypoint that 3D errors are relative to.
    pub pelvis_index: usize,
    /// The focal length, in units of the crop size.
    pub focal_ratio: f32,
}

/// Rows scaled to length 1. One shorter than 1e-12 is divided by that, as in PyTorch.
fn normalize_rows(vectors: Tensor<2>) -> Tensor<2> {
    vectors.clone() / vectors.square().sum_dim(1).clamp_min(1e-24).sqrt()
}

pub(crate) fn convert_6d_rotations(poses: Tensor<2>) -> Tensor<2> {
    let (pose_count, joint_count) = (poses.dims()[0], poses.dims()[1] / 6);
    let poses = poses.reshape([pose_count * joint_count, 6]);
    let (first, raw) = (
        normalize_rows(poses.clone().narrow(1, 0, 3)),
        poses.narrow(1, 3, 3),
    );
    let second = normalize_rows(raw.clone() - first.clone() * (first.clone() * raw).sum_dim(1));
    let third = first.clone().cross(second.clone(), 1);
    Tensor::stack::<3>(vec![first, second, third], 2).reshape([pose_count, 9 * joint_count])
}

pub(crate) fn skin_keypoints(
    [rotations, rest_joints, points]: [Tensor<2>; 3],
    tree: &KinematicTree,
) -> Tensor<2> {
    let ([pose_count, point_len], [joint_count]) = (points.dims(), tree.parents.dims());
    let slice_identity = |row, row_count, column_count| {
        let rows = tree.identity.clone().narrow(2, row, row_count);
        rows.narrow(3, 0, column_count)
    };
    // Each joint rotates about its rest position.
    let rotations = rotations.reshape([pose_count, joint_count, 3, 3]);
    let rest_joints = rest_joints.reshape([pose_count, joint_count, 1, 3]);
    let translations = ((rotations.clone() - slice_identity(0, 3, 3)) * rest_joints)
        .sum_dim(3)
        .neg();
    let upper_rows = Tensor::cat(vec![rotations, translations], 3);
    let last_row = slice_identity(3, 1, 4).expand([pose_count, joint_count, 1, 4]);
    let local = Tensor::cat(vec![upper_rows, last_row], 2);

    // Each round doubles the length of the chain that a transform covers.
    let past_root = tree.identity.clone().expand([pose_count, 1, 4, 4]);
    let mut chain = Tensor::cat(vec![local, past_root], 1);
    for ancestors in &tree.ancestors {
        chain = chain.clone().select(1, ancestors.clone()).matmul(chain);
    }
    let transforms = chain
        .narrow(1, 0, joint_count)
        .narrow(2, 0, 3)
        .swap_dims(2, 3);
    let transforms = transforms.reshape([pose_count, joint_count * 4, 3]);
    let points = points.reshape([pose_count, point_len / (joint_count * 4), joint_count * 4]);
    points.matmul(transforms).flatten(1, 2)
}

/// Projects `[samples, poses, keypoints, 3]` to the same with 2, in units of the crop size from the
/// crop's center. `translation` is `[samples, 3]`, and `focal_ratio` the focal length in units of
/// the crop size.
pub fn project_keypoints(
    keypoints: Tensor<4>,
    translation: Tensor<2>,
    focal_ratio: f32,
) -> Tensor<4> {
    let sample_count = keypoints.dims()[0];
    let positions = keypoints + translation.reshape([sample_count, 1, 1, 3]);
    positions.clone().narrow(3, 0, 2) / positions.narrow(3, 2, 1) * focal_ratio
}

pub(crate) fn compute_pose_errors(
    [keypoints, rotations, betas, translation]: [Tensor<2>; 4],
    inputs: &PoseErrorInputs,
) -> Tensor<2> {
    let PoseErrorInputs {
        labels, columns, ..
    } = inputs;
    let (sample_count, [pose_count, keypoint_len]) = (labels.dims()[0], keypoints.dims());
    let (poses_per_sample, keypoint_count) = (pose_count / sample_count, keypoint_len / 3);
    let read_field = |start, len| labels.clone().narrow(1, start, len).unsqueeze_dim::<3>(1);
    let subtract_field = |values: Tensor<2>, start| {
        let len = values.dims()[1];
        values.reshape([sample_count, poses_per_sample, len]) - read_field(start, len)
    };
    // The positions and the confidences.
    let read_keypoints = |start, axis_count: usize| {
        let field = read_field(start, keypoint_count * (axis_count + 1));
        let points = field.reshape([sample_count, 1, keypoint_count, axis_count + 1]);
        (
            points.clone().narrow(3, 0, axis_count),
            points.narrow(3, axis_count, 1),
        )
    };
    let sum_weighted_l1 = |error: Tensor<4>, confidence: Tensor<4>| {
        (error.abs() * confidence).flatten::<3>(2, 3).sum_dim(2)
    };

    let keypoints = keypoints.reshape([sample_count, poses_per_sample, keypoint_count, 3]);
    let (target_2d, confidence_2d) = read_keypoints(columns.keypoints_2d, 2);
    let (target_3d, confidence_3d) = read_keypoints(columns.keypoints_3d, 3);
    let error_2d =
        project_keypoints(keypoints.clone(), translation, inputs.focal_ratio) - target_2d;
    let error_3d = keypoints - target_3d;
    let error_3d = error_3d.clone() - error_3d.narrow(2, inputs.pelvis_index, 1);
    let rotations =
        subtract_field(rotations, columns.rotations).square() * read_field(columns.has_pose, 1);
    let betas = subtract_field(betas, columns.betas).square();
    let errors = vec![
        sum_weighted_l1(error_2d, confidence_2d),
        sum_weighted_l1(error_3d, confidence_3d),
        rotations.clone().narrow(2, 0, 9).sum_dim(2),
        rotations.slice_dim(2, 9..).sum_dim(2),
        betas.sum_dim(2) * read_field(columns.has_betas, 1),
    ];
    Tensor::cat(errors, 2).flatten(0, 1)
}
