//! ATen's fused optimizers.

use burn::tensor::Tensor;

use crate::libtorch::bindings;
use crate::libtorch::convert::{slice_flat, to_owned_tensor, to_raw_tensor, wrap_raw_tensor};
use crate::{OptimizerBuffers, OptimizerConfig, OptimizerKind, OptimizerStepInputs, portable};

pub fn update_weights(
    old: OptimizerBuffers,
    gradient: Tensor<1>,
    config: &OptimizerConfig,
    inputs: &OptimizerStepInputs,
) -> OptimizerBuffers {
    // libtorch's fused SGD keeps no buffer without momentum.
    if config.kind == OptimizerKind::Sgd && config.momentum == 0.0 {
        return portable::update_weights(old, gradient, config, inputs);
    }
    let (weights, gradient) = (to_owned_tensor(old.weights), to_owned_tensor(gradient));
    let state: Vec<_> = old.state.into_iter().map(to_owned_tensor).collect();
    let ema = old.ema.map(to_owned_tensor);
    let ema_weight =
        (1.0 - to_raw_tensor(inputs.skip.clone())) * to_raw_tensor(inputs.ema_weight.clone());
    for group in &config.groups {
        let [rate, count, divisor, skip] = inputs
            .select_for(group)
            .map(|input| to_raw_tensor(input).squeeze());
        let inputs = [rate * group.learning_rate_multiplier, count, divisor, skip];
        let slice_group = |buffer| slice_flat(buffer, &group.range);
        let (weights, gradient, decay) = (
            slice_group(&weights),
            slice_group(&gradient),
            group.weight_decay,
        );
        let state: Vec<_> = state.iter().map(slice_group).collect();
        match config.kind {
            OptimizerKind::AdamW => bindings::apply_adamw(
                &weights,
                &gradient,
                &state,
                &inputs,
                decay,
                config.betas,
                config.epsilon,
            ),
            OptimizerKind::Sgd => bindings::apply_sgd(
                &weights,
                &gradient,
                &state[0],
                &inputs,
                decay,
                config.momentum,
                config.nesterov,
            ),
        }
        if let Some(ema) = &ema {
            drop(slice_group(ema).lerp_tensor_(&weights, &ema_weight));
        }
    }
    OptimizerBuffers {
        ema: ema.map(wrap_raw_tensor),
        autocast_weights: old.autocast_weights.map(|copy| {
            let mut copy = to_owned_tensor(copy);
            copy.copy_(&weights);
            wrap_raw_tensor(copy)
        }),
        state: state.into_iter().map(wrap_raw_tensor).collect(),
        weights: wrap_raw_tensor(weights),
    }
}
