//! Gradient accumulation and the optimizer update, on flat buffers.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;

use super::DeviceContext;
use crate::gradients::PerTensorGradients;
use crate::{GradientBuffer, OptimizerKind, portable};

/// A parameter starts at a multiple of this many elements of its flat buffer. That is one cache
/// line of a GPU in 16 bits, which suits cuBLAS, cuDNN and vector loads.
pub const PARAMETER_ALIGNMENT: usize = 64;

/// Consecutive weights that share their hyperparameters.
#[derive(Debug, Clone, PartialEq)]
pub struct ParameterGroup {
    /// Their indices in the weights, the autocast weights, the gradient, the optimizer's state and the EMA.
    pub range: Range<usize>,
    /// The multiplier of the step's learning rate.
    pub learning_rate_multiplier: f64,
    /// Decoupled with AdamW, and added to the gradient with SGD.
    pub weight_decay: f64,
    /// Whether their gradient counts in the gradient norm, and is clipped by it.
    pub is_clipped: bool,
    /// Whether they are frozen in a run's first steps, and so have a lower update count.
    pub is_delayed: bool,
}

/// The hyperparameters that are constant in a run.
#[derive(Debug, Clone, PartialEq)]
pub struct OptimizerConfig {
    /// The algorithm.
    pub kind: OptimizerKind,
    /// AdamW's decay of the first and second moment. SGD ignores them.
    pub betas: [f64; 2],
    /// The epsilon in AdamW's denominator. SGD ignores it.
    pub epsilon: f64,
    /// SGD's momentum. AdamW ignores it.
    pub momentum: f64,
    /// Whether SGD uses Nesterov momentum. AdamW ignores it.
    pub nesterov: bool,
    /// In order and disjoint, and none is empty. An update leaves the elements
    /// outside them unchanged.
    pub groups: Vec<ParameterGroup>,
}

impl OptimizerConfig {
    /// The config of the steps in which the delayed groups are frozen.
    pub fn exclude_delayed_groups(&self) -> Self {
        let groups = self.groups.iter().filter(|group| !group.is_delayed);
        Self {
            groups: groups.cloned().collect(),
            ..*self
        }
    }

    /// The ranges of the groups whose `is_clipped` has this value, with adjacent ones merged.
    pub fn list_ranges(&self, is_clipped: bool) -> Vec<Range<usize>> {
        let runs = self.groups.chunk_by(|group, next| {
            group.range.end == next.range.start && group.is_clipped == next.is_clipped
        });
        runs.filter(|run| run[0].is_clipped == is_clipped)
            .map(|run| run[0].range.start..run[run.len() - 1].range.end)
            .collect()
    }
}

/// The values that change with each step. Each is one element on the device, so that the host need
/// not wait for it.
#[derive(Debug, Clone)]
pub struct OptimizerStepInputs {
    /// The scheduled rate.
    pub learning_rate: Tensor<1>,
    /// The number of this update, from 1.
    pub update_count: Tensor<1>,
    /// The number of this update for a delayed group, from 1.
    pub delayed_update_count: Tensor<1>,
    /// The divisor of the gradient of a group that is not clipped.
    pub loss_scale: Tensor<1>,
    /// The divisor for a clipped group: the loss scale times the factor by which the norm exceeds
    /// its limit.
    pub clipping_divisor: Tensor<1>,
    /// 1 to leave all buffers unchanged, else 0.
    pub skip: Tensor<1>,
    /// 1 minus this update's decay of [`OptimizerBuffers::ema`].
    pub ema_weight: Tensor<1>,
}

impl OptimizerStepInputs {
    /// The learning rate, the update count, `group`'s gradient divisor and the skip flag.
    pub(crate) fn select_for(&self, group: &ParameterGroup) -> [Tensor<1>; 4] {
        let divisor = match group.is_clipped {
            true => &self.clipping_divisor,
            false => &self.loss_scale,
        };
        let update_count = match group.is_delayed {
            true => &self.delayed_update_count,
            false => &self.update_count,
        };
        [&self.learning_rate, update_count, divisor, &self.skip].map(Tensor::clone)
    }
}

/// The flat buffers that an update modifies.
#[derive(Debug, Clone)]
pub struct OptimizerBuffers {
    /// The fp32 master weights.
    pub weights: Tensor<1>,
    /// fp32: AdamW's first and second moment, or SGD's momentum buffer.
    pub state: Vec<Tensor<1>>,
    /// The fp32 exponential moving average of the weights.
    pub ema: Option<Tensor<1>>,
    /// See [`Operations::cast_weights`](crate::Operations::cast_weights).
    pub autocast_weights: Option<Tensor<1>>,
}

/// Accumulates gradients and updates weights. A gradient is a list of fp32 tensors that make up a
/// flat buffer when concatenated.
pub trait Optimizer: DeviceContext {
    /// Returns the accumulator for a flat buffer of `len` weights. It is reused in all steps of a
    /// run.
    fn create_gradient_buffer(&self, len: usize) -> Arc<dyn GradientBuffer> {
        Arc::new(PerTensorGradients::new(len, self.device()))
    }

    /// Whether the methods below read a gradient's tensors without concatenating them.
    fn supports_per_tensor_gradients(&self) -> bool {
        false
    }

    /// Concatenates a gradient. A single tensor is not copied.
    fn flatten(&self, gradient: Vec<Tensor<1>>) -> Tensor<1> {
        portable::concatenate(gradient)
    }

    /// The L2 norm of a gradient.
    fn compute_l2_norm(&self, gradient: Vec<Tensor<1>>) -> Tensor<1> {
        self.flatten(gradient).square().sum().sqrt()
    }

    /// One update of `config`'s parameter groups, in one pass. `gradient` has the weights' length.
    fn update_weights(
        &self,
        buffers: OptimizerBuffers,
        gradient: Vec<Tensor<1>>,
        config: &OptimizerConfig,
        inputs: &OptimizerStepInputs,
    ) -> OptimizerBuffers {
        portable::update_weights(buffers, self.flatten(gradient), config, inputs)
    }
}
