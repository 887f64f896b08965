//! From a step's gradient to the next state: unscaling, the finite check, clipping and the update.

use baton_config::Train;
use baton_kernels::{
    Backend, OptimizerBuffers, OptimizerConfig, OptimizerStepInputs, ParameterGroup, slice_gradient,
};
use baton_models::FlatParameters;
use burn::tensor::{Bool, Tensor};

use crate::tensor_state::{OptimizerCounters, TensorState};

/// The epsilon that clipping adds to the norm, as in PyTorch.
const CLIP_EPSILON: f32 = 1e-6;
/// The number of finite steps after which the loss scale doubles, as in PyTorch.
const SCALE_GROWTH_INTERVAL: f32 = 2000.0;

/// This rank's shard of a step's gradient, summed over all ranks.
pub struct Gradient {
    /// Consecutive parts of the shard, times the loss scale.
    pub parts: Vec<Tensor<1>>,
    /// `[1]`: the result of [`Optimizer::compute_norm`], over all ranks' shards.
    pub norm: Tensor<1>,
    /// `[1]`, in fp16 only.
    pub loss_scale: Option<Tensor<1>>,
    /// Whether the delayed groups are frozen in this step, and so have no gradient.
    pub is_backbone_frozen: bool,
}

impl Gradient {
    fn get_loss_scale(&self) -> Tensor<1> {
        self.loss_scale
            .clone()
            .unwrap_or_else(|| self.norm.ones_like())
    }
}

/// A gradient with its clipping, which the update applies in the same pass over memory.
pub struct ClippedGradient {
    gradient: Gradient,
    /// `[1]`: the unscaled L2 norm before clipping. The update is skipped unless it is finite.
    pub norm: Tensor<1>,
    /// `[1]`: the loss scale, times the factor by which `norm` exceeds its limit.
    divisor: Tensor<1>,
}

/// AdamW or SGD, with gradient clipping, loss scaling and the moving average of the weights.
pub struct Optimizer {
    config: OptimizerConfig,
    /// `config` without the delayed groups.
    frozen_backbone_config: OptimizerConfig,
    max_norm: Option<f64>,
    ema_decay: f64,
}

fn select(condition: &Tensor<1, Bool>, if_true: Tensor<1>, if_false: Tensor<1>) -> Tensor<1> {
    if_false.mask_where(condition.clone().expand(if_true.dims()), if_true)
}

impl Optimizer {
    pub fn new(train: &Train, groups: Vec<ParameterGroup>) -> Self {
        let config = OptimizerConfig {
            kind: train.optimizer,
            betas: train.adam_betas,
            epsilon: train.adam_epsilon,
            momentum: train.momentum,
            nesterov: train.nesterov,
            groups,
        };
        Self {
            frozen_backbone_config: config.exclude_delayed_groups(),
            config,
            max_norm: train.clip_norm(),
            ema_decay: train.ema,
        }
    }

    fn select_config(&self, is_backbone_frozen: bool) -> &OptimizerConfig {
        match is_backbone_frozen {
            true => &self.frozen_backbone_config,
            false => &self.config,
        }
    }

    /// `[1]`: the L2 norm of the clipped groups of the gradient `parts`. It is NaN if another group's
    /// norm is not finite, or if `non_finite_marker` is NaN instead of 0.
    pub fn compute_norm(
        &self,
        backend: &dyn Backend,
        parts: &[Tensor<1>],
        non_finite_marker: Tensor<1>,
        is_backbone_frozen: bool,
    ) -> Tensor<1> {
        let compute_norm = |is_clipped| {
            let ranges = self
                .select_config(is_backbone_frozen)
                .list_ranges(is_clipped);
            let parts: Vec<_> = (ranges.iter())
                .flat_map(|range| slice_gradient(parts, range))
                .collect();
            (!parts.is_empty()).then(|| backend.compute_l2_norm(parts))
        };
        let summands = compute_norm(true)
            .into_iter()
            .chain(compute_norm(false).map(|norm| norm * 0.0));
        summands.fold(non_finite_marker, Tensor::add)
    }

    pub fn clip_gradient(&self, gradient: Gradient) -> ClippedGradient {
        let loss_scale = gradient.get_loss_scale();
        let norm = gradient.norm.clone() / loss_scale.clone();
        let excess = self
            .max_norm
            .map(|limit| ((norm.clone() + CLIP_EPSILON) / limit).clamp_min(1.0));
        ClippedGradient {
            gradient,
            norm,
            divisor: excess.into_iter().fold(loss_scale, Tensor::mul),
        }
    }

    /// Applies the gradient and adopts `running_stats`, unless the gradient's norm is not finite.
    pub fn update(
        &self,
        backend: &dyn Backend,
        state: TensorState<Tensor<1>>,
        clipped: ClippedGradient,
        running_stats: Tensor<1>,
        learning_rate: Tensor<1>,
    ) -> TensorState<Tensor<1>> {
        let ClippedGradient {
            gradient,
            norm,
            divisor,
        } = clipped;
        let (weights, mut counters) = (state.weights, state.counters);
        let is_finite = norm.lower_elem(f32::INFINITY);
        let update_count = counters.update_count.clone() + 1.0;
        let inputs = OptimizerStepInputs {
            learning_rate,
            update_count: update_count.clone(),
            delayed_update_count: update_count.clone() - counters.frozen_update_count.clone(),
            clipping_divisor: divisor,
            loss_scale: gradient.get_loss_scale(),
            ema_weight: self.compute_ema_weight(update_count.clone()),
            skip: is_finite.clone().bool_not().float(),
        };
        let (ema, running_stats_ema) = state
            .ema
            .map(|[trainable, running_stats]| (trainable, running_stats))
            .unzip();
        let buffers = OptimizerBuffers {
            weights: weights.trainable,
            state: state.optimizer_state,
            ema,
            autocast_weights: state.autocast_weights,
        };
        let config = self.select_config(gradient.is_backbone_frozen);
        let buffers = backend.update_weights(buffers, gradient.parts, config, &inputs);

        let running_stats_ema = running_stats_ema.map(|average| {
            let change = (running_stats.clone() - average.clone()) * inputs.ema_weight.clone();
            select(&is_finite, average.clone() + change, average)
        });
        counters.update_count = select(&is_finite, update_count, counters.update_count);
        if gradient.is_backbone_frozen {
            counters.frozen_update_count = counters.frozen_update_count + is_finite.clone().float();
        }
        if gradient.loss_scale.is_some() {
            counters = update_loss_scale(counters, &is_finite);
        }
        TensorState {
            weights: FlatParameters {
                trainable: buffers.weights,
                running_stats: select(&is_finite, running_stats, weights.running_stats),
                frozen: weights.frozen,
            },
            optimizer_state: buffers.state,
            ema: buffers.ema.zip(running_stats_ema).map(Into::into),
            autocast_weights: buffers.autocast_weights,
            counters,
        }
    }

    /// 1 minus the decay of update t, counted from 1, which is at most (1 + t) / (10 + t). Without
    /// this warm-up the average of a short run would consist mostly of the initial weights.
    fn compute_ema_weight(&self, update_count: Tensor<1>) -> Tensor<1> {
        ((update_count + 10.0).recip() * 9.0).clamp_min(1.0 - self.ema_decay)
    }
}

/// PyTorch's `GradScaler.update`.
fn update_loss_scale(
    counters: OptimizerCounters<Tensor<1>>,
    is_finite: &Tensor<1, Bool>,
) -> OptimizerCounters<Tensor<1>> {
    let scale = counters.loss_scale;
    let growth_tracker = (counters.growth_tracker + 1.0) * is_finite.clone().float();
    let is_growing = growth_tracker
        .clone()
        .greater_equal_elem(SCALE_GROWTH_INTERVAL);
    let grown = select(&is_growing, scale.clone() * 2.0, scale.clone());
    OptimizerCounters {
        update_count: counters.update_count,
        frozen_update_count: counters.frozen_update_count,
        loss_scale: select(is_finite, grown, scale * 0.5),
        growth_tracker: growth_tracker.mask_fill(is_growing, 0.0),
    }
}

#[cfg(test)]
mod tests {
    use baton_config::Config;
    use baton_kernels::{create_flat_tensor, open_backend, read_values};

    use super::*;
    use crate::{ProcessContext, create_device_request};

    /// Updates 64 weights of 1 by a gradient of 64 `scaled_gradient`s, under a loss scale of 4.
    fn run_update(scaled_gradient: f32) -> TensorState<Vec<f32>> {
        let text = "GENERAL: {BACKEND: cpu}\nTRAIN: {OPTIMIZER: sgd, CLIP_GRAD: true, CLIP_GRAD_VALUE: 2, EMA: 0.99}";
        let config = Config::from_yaml(text, &[]).unwrap();
        let backend = open_backend(
            create_device_request(&config, 0),
            ProcessContext::single_process().group,
        )
        .unwrap();
        let upload_values = |values| create_flat_tensor(values, &backend.device());
        let weights = FlatParameters {
            trainable: vec![1.0; 64],
            running_stats: vec![0.0],
            frozen: vec![0.0],
        };
        let counters = OptimizerCounters {
            loss_scale: 4.0,
            ..Default::default()
        };
        let state = TensorState::new(&config, weights.map(upload_values), counters);
        let group = ParameterGroup {
            range: 0..64,
            is_delayed: false,
            learning_rate_multiplier: 1.0,
            weight_decay: 0.0,
            is_clipped: true,
        };
        let optimizer = Optimizer::new(&config.train, vec![group]);
        let parts = vec![upload_values(vec![scaled_gradient; 64])];
        let gradient = Gradient {
            norm: optimizer.compute_norm(&*backend, &parts, upload_values(vec![0.0]), false),
            parts,
            loss_scale: Some(upload_values(vec![4.0])),
            is_backbone_frozen: false,
        };
        let clipped = optimizer.clip_gradient(gradient);
        optimizer
            .update(
                &*backend,
                state,
                clipped,
                upload_values(vec![7.0]),
                upload_values(vec![0.5]),
            )
            .map(read_values)
    }

    #[test]
    fn a_gradient_is_unscaled_clipped_and_averaged() {
        // The norm is 8, so each element is clipped to 1/4. The first decay is 2/11.
        let state = run_update(4.0);
        assert!((state.weights.trainable[63] - 0.875).abs() < 1e-6);
        assert!((state.ema.as_ref().unwrap()[0][63] - (1.0 - 0.125 * 9.0 / 11.0)).abs() < 1e-6);
        assert_eq!(
            (
                state.weights.running_stats[0],
                state.counters.update_count[0]
            ),
            (7.0, 1.0)
        );
    }

    #[test]
    fn a_non_finite_gradient_only_halves_the_loss_scale() {
        let state = run_update(f32::INFINITY);
        assert_eq!(
            (&state.weights.trainable[..], state.weights.running_stats[0]),
            (&[1.0; 64][..], 0.0)
        );
        assert_eq!(
            (state.counters.update_count[0], state.counters.loss_scale[0]),
            (0.0, 2.0)
        );
    }
}
