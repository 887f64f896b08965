//! Evaluates the flow on a batch: the mode, random hypotheses and the likelihood.

use std::f32::consts::TAU;

use baton_kernels::LinearPrecision;
use baton_models::Pass;
use burn::tensor::Tensor;
use burn::tensor::activation::relu;

use super::Flow;
use super::coupling::{self, CouplingMasks};
use super::linear_transforms::AffineTransforms;
use crate::heads::get_hypothesis_chunk_len;

/// The flow for one batch of images.
pub struct ConditionedFlow<'a> {
    flow: &'a Flow,
    pass: &'a Pass,
    transforms: AffineTransforms,
    couplings: Vec<coupling::ConditionedCoupling<'a>>,
    /// `[batch, hypotheses + 1, layers * dropout_len]`, in training.
    dropout: Option<Tensor<3>>,
    /// `[batch, betas]`, for all hypotheses.
    pub betas: Tensor<2>,
    /// `[batch, 3]`, for all hypotheses.
    pub camera: Tensor<2>,
}

impl Flow {
    /// `features` is `[batch, context]`.
    pub fn condition_on_features<'a>(
        &'a self,
        pass: &'a Pass,
        features: Tensor<2>,
    ) -> ConditionedFlow<'a> {
        let hidden = relu(self.readout[0].forward_fp32(pass, features.clone()));
        let offsets = self.readout[1].forward_fp32(pass, hidden);
        let [betas, camera] = self
            .means
            .map(|mean| pass.get_parameter(mean).flatten(0, 1));
        let row_len = self.couplings.len() * self.dropout_len;
        ConditionedFlow {
            flow: self,
            pass,
            transforms: self.linear_transforms.compute_affine_transforms(pass),
            couplings: (self.couplings.iter())
                .map(|coupling| coupling.condition_on_features(pass, features.clone()))
                .collect(),
            dropout: self.dropout.get_mask(pass).map(|dropout_mask| {
                let [batch, len] = dropout_mask.dims();
                dropout_mask.reshape([batch, len / row_len, row_len])
            }),
            betas: offsets.clone().narrow(1, 0, self.beta_count) + betas,
            camera: offsets.narrow(1, self.beta_count, 3) + camera,
        }
    }
}

/// Which rows of [`ConditionedFlow::dropout`] an evaluation of the flow uses.
#[derive(Clone, Copy)]
enum DropoutRows {
    Random,
    Mode,
    Likelihood,
}

impl ConditionedFlow<'_> {
    fn get_masks(
        &self,
        dropout_rows: DropoutRows,
        layer: usize,
        mask: Option<Tensor<2>>,
    ) -> CouplingMasks {
        let dropout = self.dropout.clone().map(|dropout_mask| {
            let (sample_count, len) = (dropout_mask.dims()[1] - 2, self.flow.dropout_len);
            let (start, count) = match dropout_rows {
                DropoutRows::Random => (0, sample_count),
                DropoutRows::Mode => (sample_count, 1),
                DropoutRows::Likelihood => (sample_count + 1, 1),
            };
            dropout_mask
                .narrow(1, start, count)
                .narrow(2, layer * len, len)
                .flatten(0, 1)
        });
        CouplingMasks { mask, dropout }
    }

    /// From latents to poses, both `[rows, values]` with each image's rows together.
    fn latents_to_poses(&self, latents: Tensor<2>, dropout_rows: DropoutRows) -> Tensor<2> {
        let layers = self
            .couplings
            .iter()
            .zip(&self.transforms.inverse)
            .enumerate();
        layers.rfold(latents, |x, (layer, (coupling, affine))| {
            let x = coupling.apply(
                self.pass,
                x,
                &self.get_masks(dropout_rows, layer, None),
                true,
            );
            self.pass
                .ops
                .linear(x, affine.clone(), LinearPrecision::Fp32)
        })
    }

    /// The most likely pose: `[batch, values]`.
    pub fn compute_mode(&self) -> Tensor<2> {
        let dims = [self.betas.dims()[0], self.flow.pose_len];
        let zeros = self.camera.clone().without_autodiff().narrow(1, 0, 1) * 0.0;
        self.latents_to_poses(zeros.expand(dims), DropoutRows::Mode)
    }

    /// The mode, and then the random hypotheses: `[batch, hypotheses, values]`.
    pub fn sample_hypotheses(&self) -> Tensor<3> {
        let (batch, pose_len) = (self.betas.dims()[0], self.flow.pose_len);
        let latents = match self.pass.is_training() {
            true => self
                .flow
                .latents
                .and_then(|noise| self.pass.get_normal_noise(noise))
                .map(|latents| {
                    let count = latents.dims()[1] / pose_len;
                    latents.reshape([batch, count, pose_len])
                }),
            false => self.flow.test_latents.clone(),
        };
        // Upstream's order, on which the running statistics depend.
        let chunks = latents
            .into_iter()
            .flat_map(|latents| latents.split(get_hypothesis_chunk_len(self.pass, batch), 1));
        let mut poses: Vec<_> = chunks
            .map(|latents| {
                let dims = [batch, latents.dims()[1], pose_len];
                self.latents_to_poses(latents.expand(dims).flatten(0, 1), DropoutRows::Random)
                    .reshape(dims)
            })
            .collect();
        poses.insert(0, self.compute_mode().unsqueeze_dim(1));
        Tensor::cat(poses, 1)
    }

    /// `[batch, 1]`: the negative log-likelihood of `poses`, `[batch, values]`, or 0 where `has_pose`,
    /// `[batch, 1]`, is 0.
    pub fn compute_negative_log_likelihood(
        &self,
        mut poses: Tensor<2>,
        has_pose: Tensor<2>,
    ) -> Tensor<2> {
        let (noise, noise_std) = self.flow.pose_noise;
        if let Some(noise) = self.pass.get_normal_noise(noise) {
            poses = poses + noise * noise_std;
        }
        let layers = self
            .couplings
            .iter()
            .zip(&self.transforms.forward)
            .enumerate();
        let latents = layers.fold(poses, |x, (layer, (coupling, affine))| {
            let x = self
                .pass
                .ops
                .linear(x, affine.clone(), LinearPrecision::Fp32);
            let masks = self.get_masks(DropoutRows::Likelihood, layer, Some(has_pose.clone()));
            coupling.apply(self.pass, x, &masks, false)
        });
        let squares = (latents * has_pose.clone()).square().sum_dim(1);
        let normalizer = self.flow.pose_len as f32 * TAU.ln();
        ((squares + normalizer) * 0.5 - self.transforms.log_determinant.clone().unsqueeze())
            * has_pose
    }
}
