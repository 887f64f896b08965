//! The keypoint and parameter errors of a head with one hypothesis.

use baton_config::{Config, HeadKind};
use baton_trainer::Term;
use burn::tensor::Tensor;

use super::{Loss, LossInputs};
use crate::conventions::Conventions;

struct RegressionLoss {
    config: Config,
}

pub fn create_loss(config: &Config) -> Option<Box<dyn Loss>> {
    let is_flow = matches!(config.model.head_kind(), HeadKind::Flow(_));
    (!is_flow).then(|| {
        Box::new(RegressionLoss {
            config: config.clone(),
        }) as _
    })
}

/// The terms of the columns of [`Targets::compute_errors`](super::Targets::compute_errors).
pub fn list_error_terms(config: &Config) -> Vec<Term> {
    let weights = &config.loss_weights;
    vec![
        Term::new("keypoints_2d", weights.keypoints_2d),
        Term::new("keypoints_3d", weights.keypoints_3d),
        Term::new("global_orient", weights.global_orient),
        Term::new(
            Conventions::from_config(config).pose_name,
            weights.body_pose,
        ),
        Term::new("betas", weights.betas),
    ]
}

impl Loss for RegressionLoss {
    fn list_terms(&self) -> Vec<Term> {
        list_error_terms(&self.config)
    }

    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>> {
        vec![inputs.errors.clone().flatten(1, 2)]
    }
}
