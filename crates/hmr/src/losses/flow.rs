//! ProHMR's terms: the errors of the mode, the mean errors of the random hypotheses, the
//! orthonormality of the raw rotations, and the negative log-likelihood.

use baton_config::{Config, HeadKind};
use baton_people::LabelLayout;
use baton_trainer::Term;
use burn::tensor::Tensor;

use super::inputs::ERROR_COUNT;
use super::regression::list_error_terms;
use super::{Loss, LossInputs};
use crate::geometry::rotations_to_6d;
use crate::heads::HeadOutput;

struct FlowLoss {
    config: Config,
    has_pose_column: usize,
}

pub fn create_loss(config: &Config, layout: &LabelLayout) -> Option<Box<dyn Loss>> {
    let is_flow = matches!(config.model.head_kind(), HeadKind::Flow(_));
    is_flow.then(|| {
        Box::new(FlowLoss {
            config: config.clone(),
            has_pose_column: layout.has_pose.start,
        }) as _
    })
}

impl Loss for FlowLoss {
    fn list_terms(&self) -> Vec<Term> {
        let weights = &self.config.loss_weights;
        let mut terms = list_error_terms(&self.config);
        terms.extend([
            Term::new("keypoints_2d_exp", weights.keypoints_2d_exp),
            Term::new("keypoints_3d_exp", weights.keypoints_3d_exp),
            Term::new("global_orient_exp", weights.global_orient_exp),
            Term::new("body_pose_exp", weights.body_pose_exp),
            Term::new("betas_exp", weights.betas_exp),
            Term::new("orthogonal", weights.orthogonal),
            Term {
                per_label: Some(self.has_pose_column),
                ..Term::new("nll", weights.nll)
            },
        ]);
        terms
    }

    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>> {
        let HeadOutput::Distribution(flow) = inputs.head_output else {
            unreachable!("only a model with the flow head has this loss");
        };
        let orthonormality_errors = compute_orthonormality_errors(inputs.poses_6d.clone());
        let errors = Tensor::cat(vec![inputs.errors.clone(), orthonormality_errors], 2);
        let mode_errors = errors.clone().narrow(1, 0, 1).flatten::<2>(1, 2);
        let sample_errors = match errors.dims()[1] {
            1 => mode_errors.clone() * 0.0,
            _ => errors.slice_dim(1, 1..).mean_dim(1).flatten(1, 2),
        };
        let targets = inputs.targets;
        let target_poses = rotations_to_6d(targets.get_columns(&targets.layout.rotations));
        vec![
            mode_errors.clone().narrow(1, 0, ERROR_COUNT),
            sample_errors.clone().narrow(1, 0, ERROR_COUNT),
            (mode_errors + sample_errors).narrow(1, ERROR_COUNT, 1),
            flow.compute_negative_log_likelihood(target_poses, inputs.has_pose()),
        ]
    }
}

/// `[batch, hypotheses, 1]`: the mean squared entry of AᵀA - I, where A is a joint's two raw columns.
fn compute_orthonormality_errors(poses: Tensor<3>) -> Tensor<3> {
    let [batch, hypothesis_count, len] = poses.dims();
    let columns = poses.reshape([batch * hypothesis_count * len / 6, 2, 3]);
    let length_errors = (columns.clone().square().sum_dim(2) - 1.0)
        .square()
        .sum_dim(1);
    let dot_products = (columns.clone().narrow(1, 0, 1) * columns.narrow(1, 1, 1)).sum_dim(2);
    let squares = length_errors + dot_products.square() * 2.0;
    squares
        .reshape([batch, hypothesis_count, len / 6])
        .mean_dim(2)
        / 4.0
}
