//! The optimizer update in ordinary Burn operations.
//!
//! Adjacent groups are updated together, as a matrix with hyperparameters for each row, so that the
//! number of operations does not grow with the number of groups.

use std::iter::repeat_n;

use burn::tensor::Tensor;
use num_integer::gcd;

use crate::{
    OptimizerBuffers, OptimizerConfig, OptimizerKind, OptimizerStepInputs, ParameterGroup,
    create_tensor,
};

pub fn update_weights(
    mut buffers: OptimizerBuffers,
    gradient: Tensor<1>,
    config: &OptimizerConfig,
    inputs: &OptimizerStepInputs,
) -> OptimizerBuffers {
    let runs = config.groups.chunk_by(|group, next| {
        group.range.end == next.range.start
            && (group.is_clipped, group.is_delayed) == (next.is_clipped, next.is_delayed)
    });
    for groups in runs {
        buffers = update_adjacent_groups(buffers, &gradient, config, groups, inputs);
    }
    buffers.autocast_weights =
        (buffers.autocast_weights).map(|old| buffers.weights.clone().cast(old.dtype()));
    buffers
}

/// `groups` differ only in their learning-rate multiplier and weight decay.
fn update_adjacent_groups(
    old: OptimizerBuffers,
    gradient: &Tensor<1>,
    config: &OptimizerConfig,
    groups: &[ParameterGroup],
    inputs: &OptimizerStepInputs,
) -> OptimizerBuffers {
    let range = groups[0].range.start..groups[groups.len() - 1].range.end;
    let (offset, len) = (range.start, range.len());
    let row_len = groups.iter().map(|group| group.range.len()).fold(0, gcd);
    let dims = [len / row_len, row_len];
    let read_slice = |buffer: &Tensor<1>| buffer.clone().narrow(0, offset, len).reshape(dims);
    let create_column = |get_value: fn(&ParameterGroup) -> f64| {
        let values = (groups.iter())
            .flat_map(|group| repeat_n(get_value(group) as f32, group.range.len() / row_len));
        create_tensor(values.collect(), [dims[0], 1], &gradient.device())
    };
    let [learning_rate, update_count, divisor, skip] =
        inputs.select_for(&groups[0]).map(Tensor::unsqueeze::<2>);
    let (weights, state) = compute_update(
        read_slice(&old.weights),
        old.state.iter().map(read_slice).collect(),
        read_slice(gradient) / divisor,
        config,
        [
            learning_rate * create_column(|group| group.learning_rate_multiplier),
            create_column(|group| group.weight_decay),
            update_count,
        ],
    );

    let skip = skip.greater_elem(0.0).expand(dims);
    let write_slice = |buffer: Tensor<1>, values: Tensor<2>| {
        let values = values.mask_where(skip.clone(), read_slice(&buffer));
        buffer.slice_assign(offset..offset + len, values.reshape([len]))
    };
    OptimizerBuffers {
        state: (old.state.into_iter().zip(state))
            .map(|(buffer, values)| write_slice(buffer, values))
            .collect(),
        ema: old.ema.map(|buffer| {
            let ema = read_slice(&buffer);
            let change = (weights.clone() - ema.clone()) * inputs.ema_weight.clone().unsqueeze();
            write_slice(buffer, ema + change)
        }),
        weights: write_slice(old.weights, weights),
        autocast_weights: old.autocast_weights,
    }
}

/// The next weights and optimizer state. The hyperparameters are broadcast.
fn compute_update(
    weights: Tensor<2>,
    state: Vec<Tensor<2>>,
    gradient: Tensor<2>,
    config: &OptimizerConfig,
    [learning_rate, weight_decay, update_count]: [Tensor<2>; 3],
) -> (Tensor<2>, Vec<Tensor<2>>) {
    match config.kind {
        OptimizerKind::AdamW => {
            let [beta1, beta2] = config.betas;
            let first = state[0].clone() * beta1 + gradient.clone() * (1.0 - beta1);
            let second = state[1].clone() * beta2 + gradient.square() * (1.0 - beta2);
            // 1 - βᵗ = -2 e^h sinh h with h = t ln(β) / 2, which avoids cancellation in fp32 at
            // small t.
            let compute_bias_correction = |beta: f64| {
                let half = (update_count.clone() * (beta.ln() / 2.0).max(-20.0)).clamp_min(-20.0);
                half.clone().exp() * half.sinh() * -2.0
            };
            let denominator =
                (second.clone() / compute_bias_correction(beta2)).sqrt() + config.epsilon;
            let decayed = weights * (learning_rate.clone() * -weight_decay + 1.0);
            let weights = decayed
                - first.clone() / denominator * (learning_rate / compute_bias_correction(beta1));
            (weights, vec![first, second])
        }
        OptimizerKind::Sgd => {
            let gradient = gradient + weights.clone() * weight_decay;
            let buffer = state[0].clone() * config.momentum + gradient.clone();
            let direction = match config.nesterov {
                true => gradient + buffer.clone() * config.momentum,
                false => buffer.clone(),
            };
            (weights - direction * learning_rate, vec![buffer])
        }
    }
}
