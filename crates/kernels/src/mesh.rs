//! The distance between two skinned meshes: its arguments, and its portable implementation.
//!
//! The sample is the last axis of every tensor. The blend shapes are then the left operand of their
//! GEMM, which is not packed, and a CPU skins one vertex of many samples with each instruction.

use burn::tensor::Tensor;

/// The values in a joint's transform: the images of the x, y and z axes, then the translation.
pub(crate) const TRANSFORM_LEN: usize = 12;

/// A batch of meshes before linear blend skinning.
#[derive(Debug, Clone)]
pub struct UnskinnedMeshes {
    /// `[vertices * 3, samples]`: the vertices at rest, with their blend shapes added.
    pub rest_vertices: Tensor<2>,
    /// `[joints * 4 * 3, samples]`: the four columns of each joint's transform.
    pub transforms: Tensor<2>,
}

/// The inputs of [`Ops::compute_vertex_errors`](crate::Ops::compute_vertex_errors) that get no
/// gradient.
#[derive(Debug, Clone)]
pub struct VertexErrorInputs {
    /// The labeled meshes.
    pub targets: UnskinnedMeshes,
    /// `[vertices, joints]`
    pub skinning_weights: Tensor<2>,
}

impl UnskinnedMeshes {
    /// The posed vertices, `[vertices * 3, samples]`, for `skinning_weights` of `[vertices, joints]`.
    pub fn skin_vertices(self, skinning_weights: Tensor<2>) -> Tensor<2> {
        let [vertex_count, joint_count] = skinning_weights.dims();
        let sample_count = self.transforms.dims()[1];
        let transforms = self
            .transforms
            .reshape([joint_count, TRANSFORM_LEN * sample_count]);
        let blended =
            (skinning_weights.matmul(transforms)).reshape([vertex_count, 4, 3, sample_count]);
        let rest_vertices = self
            .rest_vertices
            .reshape([vertex_count, 3, 1, sample_count]);
        let rotated = (blended.clone().narrow(1, 0, 3) * rest_vertices).sum_dim(1);
        (rotated + blended.narrow(1, 3, 1)).flatten(0, 2)
    }
}

pub(crate) fn compute_vertex_errors(
    [rest_vertices, transforms]: [Tensor<2>; 2],
    inputs: &VertexErrorInputs,
) -> Tensor<2> {
    let predictions = UnskinnedMeshes {
        rest_vertices,
        transforms,
    };
    let [predicted, expected] = [predictions, inputs.targets.clone()]
        .map(|meshes| meshes.skin_vertices(inputs.skinning_weights.clone()));
    (predicted - expected).abs().sum_dim(0)
}
