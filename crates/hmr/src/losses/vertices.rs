//! CameraHMR's L1 distance between the predicted mesh and that of the labeled pose and shape.

use baton_body::Body;
use baton_config::Config;
use baton_kernels::VertexErrorInputs;
use baton_trainer::Term;
use burn::tensor::{Device, Tensor};

use super::{Loss, LossInputs};
use crate::mesh::MeshBasis;

struct VertexLoss {
    weight: f64,
    basis: MeshBasis,
}

pub fn create_loss(config: &Config, body: &Body, device: &Device) -> Option<Box<dyn Loss>> {
    let weight = config.loss_weights.vertices;
    (weight > 0.0).then(|| {
        let basis = MeshBasis::new(body, device);
        Box::new(VertexLoss { weight, basis }) as _
    })
}

impl Loss for VertexLoss {
    fn list_terms(&self) -> Vec<Term> {
        vec![Term::new("vertices", self.weight)]
    }

    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>> {
        let [predictions, targets] = [
            (inputs.rotations(), inputs.betas()),
            (inputs.target_rotations(), inputs.target_betas()),
        ]
        .map(|(rotations, betas)| {
            self.basis.compute_meshes(
                &inputs.pass.ops,
                inputs.skinning,
                rotations.flatten(1, 3),
                betas,
            )
        });
        let constants = VertexErrorInputs {
            targets,
            skinning_weights: self.basis.skinning_weights.clone(),
        };
        let errors = inputs
            .pass
            .ops
            .compute_vertex_errors(predictions, &constants);
        vec![errors.reshape([inputs.batch_size(), 1]) * inputs.has_pose() * inputs.has_betas()]
    }
}
