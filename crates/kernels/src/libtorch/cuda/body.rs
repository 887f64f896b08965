//! The calls of the body model's kernels.

use std::sync::Arc;

use baton_fused::Launcher;
use baton_fused::kernels::{keypoint_errors, rotation, skinning};
use burn::tensor::Tensor;

use super::matrix::{read_matrix, reshape_to_tensor, to_tensor};
use crate::errors::unwrap_or_unwind;
use crate::{FusedOutput, LabelColumns, PoseErrorInputs};

pub fn convert_6d_rotations(launcher: Arc<Launcher>, poses: &Tensor<2>) -> FusedOutput<1> {
    let ([pose_count, len], poses) = (poses.dims(), read_matrix(poses.clone()));
    let rotations = unwrap_or_unwind(rotation::forward(&launcher, &poses));
    FusedOutput {
        output: reshape_to_tensor(&rotations, [pose_count, len / 6 * 9]),
        backward: Box::new(move |dy| {
            let gradient = rotation::backward(&launcher, &poses, &read_matrix(dy));
            [to_tensor(&unwrap_or_unwind(gradient))]
        }),
    }
}

pub fn skin_keypoints(
    launcher: Arc<Launcher>,
    inputs: &[Tensor<2>; 3],
    parents: &Tensor<1>,
) -> FusedOutput<3> {
    let [rotations, rest_joints, points] = inputs.clone().map(read_matrix);
    let inputs = skinning::SkinningInputs {
        rotations,
        rest_joints,
        points,
        parents: read_matrix(parents.clone()),
    };
    FusedOutput {
        output: to_tensor(&unwrap_or_unwind(skinning::forward(&launcher, &inputs))),
        backward: Box::new(move |dy| {
            let gradients = skinning::backward(&launcher, &inputs, &read_matrix(dy));
            unwrap_or_unwind(gradients).each_ref().map(to_tensor)
        }),
    }
}

pub fn compute_pose_errors(
    launcher: Arc<Launcher>,
    predictions: &[Tensor<2>; 4],
    inputs: &PoseErrorInputs,
) -> FusedOutput<4> {
    let [keypoints, rotations, betas, translation] = predictions.clone().map(read_matrix);
    let (sample_count, pose_count) = (translation.dims()[0], keypoints.dims()[0]);
    let columns: LabelColumns = inputs.columns;
    let inputs = keypoint_errors::KeypointErrorInputs {
        keypoints,
        rotations,
        betas,
        translation,
        labels: read_matrix(inputs.labels.clone()),
        columns: keypoint_errors::LabelColumns {
            keypoints_2d: columns.keypoints_2d,
            keypoints_3d: columns.keypoints_3d,
            rotations: columns.rotations,
            has_pose: columns.has_pose,
            betas: columns.betas,
            has_betas: columns.has_betas,
        },
        pelvis_index: inputs.pelvis_index,
        focal_ratio: inputs.focal_ratio,
    };
    FusedOutput {
        output: to_tensor(&unwrap_or_unwind(keypoint_errors::forward(
            &launcher, &inputs,
        ))),
        backward: Box::new(move |dy| {
            let gradients = keypoint_errors::backward(&launcher, &inputs, &read_matrix(dy));
            let [keypoints, rotations, betas, mut translation] =
                unwrap_or_unwind(gradients).each_ref().map(to_tensor);
            if pose_count > sample_count {
                let by_sample = translation.reshape([sample_count, pose_count / sample_count, 3]);
                translation = by_sample.sum_dim(1).squeeze_dim(1);
            }
            [keypoints, rotations, betas, translation]
        }),
    }
}
