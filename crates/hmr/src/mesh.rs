//! The differentiable body model's entire mesh, for the vertex loss and for an export.

use baton_body::Body;
use baton_kernels::{Affine, LinearPrecision, Ops, UnskinnedMeshes, create_tensor};
use baton_trainer::Named;
use burn::tensor::{Device, Tensor};

use crate::Hmr;
use crate::skinning::Skinning;

/// The per-vertex arrays of a body model, on the device.
pub struct MeshBasis {
    /// `[vertices * 3, features + 1]`: each coordinate's blend shapes, then its value in the template.
    basis: Tensor<2>,
    /// `[vertices, joints]`
    pub skinning_weights: Tensor<2>,
    /// `[1, (4 * joints)²]`: each joint's four homogeneous unit vectors, which skinning maps to the
    /// columns of its transform.
    unit_points: Tensor<2>,
}

impl MeshBasis {
    pub fn new(body: &Body, device: &Device) -> Self {
        let (template, joint_count) = (body.template.as_flattened(), body.parents.len());
        let blend_shapes = [Some(&body.shape_dirs), body.pose_dirs.as_ref()];
        let mut basis = Vec::new();
        for (coordinate, &value) in template.iter().enumerate() {
            for directions in blend_shapes.into_iter().flatten() {
                let len = directions.len() / template.len();
                basis.extend_from_slice(&directions[coordinate * len..][..len]);
            }
            basis.push(value);
        }
        let (basis_dims, point_count) = (
            [template.len(), basis.len() / template.len()],
            4 * joint_count,
        );
        let identity =
            (0..point_count.pow(2)).map(|index| f32::from(index % (point_count + 1) == 0));
        Self {
            basis: create_tensor(basis, basis_dims, device),
            skinning_weights: create_tensor(
                body.weights.concat(),
                [body.template.len(), joint_count],
                device,
            ),
            unit_points: create_tensor(identity.collect(), [1, point_count.pow(2)], device),
        }
    }

    /// From `[batch, 9 * joints]` and `[batch, betas]`.
    pub fn compute_meshes(
        &self,
        ops: &Ops,
        skinning: &Skinning,
        rotations: Tensor<2>,
        betas: Tensor<2>,
    ) -> UnskinnedMeshes {
        let features = skinning.compute_features(rotations.clone(), betas.clone());
        let batch = features.dims()[0];
        let ones = betas.clone().detach().narrow(1, 0, 1).ones_like();
        let layer = Affine {
            weight: Tensor::cat(vec![features, ones], 1),
            bias: None,
        };
        let points = self
            .unit_points
            .clone()
            .expand([batch, self.unit_points.dims()[1]]);
        UnskinnedMeshes {
            rest_vertices: ops.linear(self.basis.clone(), layer, LinearPrecision::Fp32),
            transforms: skinning
                .skin_points(ops, rotations, betas, points)
                .transpose(),
        }
    }
}

/// The `vertices` and `keypoints_3d` of the network's `outputs`, without the translation.
pub fn infer_mesh(task: &Hmr, ops: &Ops, outputs: &[Named]) -> Vec<Named> {
    let [rotations, betas] = [0, 1].map(|index| outputs[index].values.clone());
    let batch = betas.dims()[0];
    // Only an export runs this, so the other commands do not hold these arrays.
    let basis = MeshBasis::new(&task.body, &betas.device());
    let vertices = basis
        .compute_meshes(ops, &task.skinning, rotations.clone(), betas.clone())
        .skin_vertices(basis.skinning_weights)
        .transpose();
    let keypoints = task.skinning.compute_keypoints(ops, rotations, betas);
    [("vertices", vertices), ("keypoints_3d", keypoints)]
        .map(|(name, points)| {
            let point_count = points.dims()[1] / 3;
            Named::new(name, points.reshape([batch, point_count, 3]))
        })
        .into()
}
