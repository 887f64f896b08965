//! From 6D rotations to a pose's errors. All tensors are fp32, and all but meshes have one row per pose.

use burn::tensor::Tensor;

use super::Ops;
use crate::autodiff::detach_input;
use crate::{
    FusedOutput, KinematicTree, PoseErrorInputs, UnskinnedMeshes, VertexErrorInputs, body, mesh,
};

impl Ops {
    /// Runs the backend's kernel if it has one, and otherwise `portable` under Burn's autodiff.
    fn run_fused_or<const N: usize>(
        &self,
        tensors: [Tensor<2>; N],
        try_kernel: impl FnOnce(&[Tensor<2>; N]) -> Option<FusedOutput<N>>,
        portable: impl FnOnce([Tensor<2>; N]) -> Tensor<2>,
    ) -> Tensor<2> {
        match try_kernel(&tensors.clone().map(Tensor::without_autodiff)) {
            Some(fused) => self.record_fused(tensors.map(|tensor| detach_input(tensor).1), fused),
            None => portable(tensors),
        }
    }

    /// From `[poses, joints * 6]`, each joint's first and then second column, to row-major rotation
    /// matrices, `[poses, joints * 9]`.
    pub fn convert_6d_rotations(&self, poses: Tensor<2>) -> Tensor<2> {
        self.run_fused_or(
            [poses],
            |[poses]| self.backend.try_convert_6d_rotations(poses),
            |[poses]| body::convert_6d_rotations(poses),
        )
    }

    /// Poses `tree` and returns its keypoints, `[poses, keypoints * 3]`.
    ///
    /// `rotations` is `[poses, joints * 9]` and `rest_joints` is `[poses, joints * 3]`. `points` is
    /// `[poses, keypoints * joints * 4]`: a keypoint is the sum of one homogeneous point for each
    /// joint, moved by that joint's transform.
    pub fn skin_keypoints(
        &self,
        rotations: Tensor<2>,
        rest_joints: Tensor<2>,
        points: Tensor<2>,
        tree: &KinematicTree,
    ) -> Tensor<2> {
        self.run_fused_or(
            [rotations, rest_joints, points],
            |inputs| self.backend.try_skin_keypoints(inputs, &tree.parents),
            |inputs| body::skin_keypoints(inputs, tree),
        )
    }

    /// `[poses, 5]`: the weighted L1 errors of the projected and the 3D keypoints, then the squared
    /// errors of the root's rotation, the other rotations and the betas.
    ///
    /// `predictions` are the keypoints without the translation, the rotations, the betas, and the
    /// translation, which is `[samples, 3]`. Each sample has the same number of consecutive poses.
    pub fn compute_pose_errors(
        &self,
        predictions: [Tensor<2>; 4],
        inputs: &PoseErrorInputs,
    ) -> Tensor<2> {
        self.run_fused_or(
            predictions,
            |predictions| self.backend.try_compute_pose_errors(predictions, inputs),
            |predictions| body::compute_pose_errors(predictions, inputs),
        )
    }

    /// `[1, samples]`: skins `predictions` and the targets, and sums the absolute differences over
    /// vertices and axes.
    pub fn compute_vertex_errors(
        &self,
        predictions: UnskinnedMeshes,
        inputs: &VertexErrorInputs,
    ) -> Tensor<2> {
        self.run_fused_or(
            [predictions.rest_vertices, predictions.transforms],
            |predictions| self.backend.try_compute_vertex_errors(predictions, inputs),
            |predictions| mesh::compute_vertex_errors(predictions, inputs),
        )
    }
}
