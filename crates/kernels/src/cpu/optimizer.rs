//! Operations on flat buffers: gradient concatenation, the gradient norm, and the optimizer update.
//!
//! These are plain loops, which the compiler vectorizes for each instruction set.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::{Contiguous, SharedPtr, create_vec_with, to_tensor};
use super::simd::Format;
use crate::{OptimizerBuffers, OptimizerConfig, OptimizerKind, OptimizerStepInputs};

/// The element count per job.
const BLOCK_LEN: usize = 1 << 14;

/// The consecutive tensors that make up a flat buffer.
struct BufferParts(Vec<Contiguous<f32>>);

impl BufferParts {
    fn new(parts: Vec<Tensor<1>>) -> Self {
        Self(parts.into_iter().map(Contiguous::from_tensor).collect())
    }

    fn len(&self) -> usize {
        self.0.iter().map(|part| part.len()).sum()
    }

    /// Each job's offset in the flat buffer, and its elements.
    fn iter_blocks(&self) -> impl IndexedParallelIterator<Item = (usize, &[f32])> {
        let blocks = self.0.iter().flat_map(|part| part.chunks(BLOCK_LEN));
        let blocks_with_offsets = blocks.scan(0, |end, block| {
            Some((std::mem::replace(end, *end + block.len()), block))
        });
        blocks_with_offsets
            .collect::<Vec<_>>()
            .into_par_iter()
            .with_max_len(16)
    }
}

pub fn flatten(parts: Vec<Tensor<1>>) -> Tensor<1> {
    let parts = BufferParts::new(parts);
    let len = parts.len();
    // SAFETY: the parts cover the buffer, and each element has one job.
    let flat = unsafe {
        create_vec_with(len, |flat: SharedPtr<f32>| {
            parts.iter_blocks().for_each(|(start, from)| {
                flat.get_ptr(start)
                    .copy_from_nonoverlapping(from.as_ptr(), from.len())
            })
        })
    };
    to_tensor(flat, [len])
}

pub fn compute_l2_norm<F: Format>(parts: Vec<Tensor<1>>) -> f32 {
    assert!(F::is_available());
    let sum_block_squares = |(_, block): (usize, &[f32])| {
        let (rows, remainder) = block.as_chunks::<64>();
        let mut sums = [0f32; 64];
        // SAFETY: CPU support for `F` was checked.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    for row in rows {
                        sums.iter_mut()
                            .zip(row)
                            .for_each(|(sum, value)| *sum += value * value);
                    }
                },
            )
        };
        sums.into_iter()
            .chain(remainder.iter().map(|value| value * value))
            .map(f64::from)
            .sum::<f64>()
    };
    let sums: Vec<f64> = BufferParts::new(parts)
        .iter_blocks()
        .map(sum_block_squares)
        .collect();
    sums.iter().sum::<f64>().sqrt() as f32
}

pub fn update_weights<F: Format>(
    old: OptimizerBuffers,
    gradient: &[Tensor<1>],
    config: &OptimizerConfig,
    inputs: &OptimizerStepInputs,
) -> OptimizerBuffers {
    assert!(F::is_available());
    let read_scalar = |tensor: Tensor<1>| f64::from(Contiguous::<f32>::from_tensor(tensor)[0]);
    if read_scalar(inputs.skip.clone()) > 0.0 {
        return old;
    }
    let ema_weight = read_scalar(inputs.ema_weight.clone()) as f32;
    let (state_count, has_ema) = (old.state.len(), old.ema.is_some());
    let mut buffers: Vec<_> = [old.weights]
        .into_iter()
        .chain(old.state)
        .chain(old.ema)
        .map(Contiguous::<f32>::from_tensor)
        .collect();
    let gradient = BufferParts::new(gradient.into());
    assert_eq!(gradient.len(), buffers[0].len());
    let groups = &config.groups;
    assert!(groups.is_sorted_by(|group, next| group.range.end <= next.range.start));
    let min_len = groups.last().map_or(0, |last| last.range.end);
    assert!(buffers.iter().all(|buffer| buffer.len() >= min_len));
    let starts: Vec<_> = buffers
        .iter_mut()
        .map(|buffer| SharedPtr::new(buffer.make_mut()))
        .collect();
    let group_inputs: Vec<_> = (groups.iter())
        .map(|group| inputs.select_for(group).map(read_scalar))
        .collect();

    // Updates the weights of group `index` from index `start` on, one for each of `gradient`.
    let update_block = |index: usize, start: usize, gradient: &[f32]| {
        let (group, [learning_rate, update_count, divisor, _]) =
            (&groups[index], group_inputs[index]);
        let (learning_rate, scale) = (
            learning_rate * group.learning_rate_multiplier,
            divisor.recip() as f32,
        );
        // SAFETY: the CPU, the lengths and the groups' order were checked. Each buffer is unshared
        // after `make_mut`, and each of its blocks is borrowed once at a time, by one job.
        unsafe {
            let get_block = |buffer: usize| {
                std::slice::from_raw_parts_mut(starts[buffer].get_ptr(start), gradient.len())
            };
            F::run_vectorized(
                #[inline(always)]
                || {
                    let weight_decay = group.weight_decay;
                    match config.kind {
                        OptimizerKind::AdamW => apply_adamw(
                            [get_block(0), get_block(1), get_block(2)],
                            gradient,
                            scale,
                            [learning_rate, weight_decay, update_count],
                            config,
                        ),
                        OptimizerKind::Sgd => {
                            let constants = [learning_rate, weight_decay, config.momentum]
                                .map(|value| value as f32);
                            apply_sgd(
                                [get_block(0), get_block(1)],
                                gradient,
                                scale,
                                constants,
                                config.nesterov,
                            )
                        }
                    }
                    if has_ema {
                        for (ema, weight) in get_block(1 + state_count).iter_mut().zip(get_block(0))
                        {
                            *ema += ema_weight * (*weight - *ema);
                        }
                    }
                },
            )
        }
    };
    gradient.iter_blocks().for_each(|(offset, values)| {
        let end = offset + values.len();
        let first_index = groups.partition_point(|group| group.range.end <= offset);
        let end_index = groups.partition_point(|group| group.range.start < end);
        for (index, group) in (first_index..).zip(&groups[first_index..end_index]) {
            let (start, end) = (group.range.start.max(offset), group.range.end.min(end));
            update_block(index, start, &values[start - offset..end - offset]);
        }
    });

    let mut tensors = buffers.into_iter().map(Contiguous::into_tensor);
    let weights = tensors.next().expect("the weights come first");
    OptimizerBuffers {
        state: tensors.by_ref().take(state_count).collect(),
        ema: tensors.next(),
        autocast_weights: (old.autocast_weights).map(|old| weights.clone().cast(old.dtype())),
        weights,
    }
}

#[inline(always)]
fn apply_sgd(
    [weights, buffer]: [&mut [f32]; 2],
    gradient: &[f32],
    scale: f32,
    [learning_rate, weight_decay, momentum]: [f32; 3],
    nesterov: bool,
) {
    for ((weight, buffer), gradient) in weights.iter_mut().zip(buffer).zip(gradient) {
        let gradient = gradient * scale + weight_decay * *weight;
        *buffer = momentum * *buffer + gradient;
        let direction = match nesterov {
            true => gradient + momentum * *buffer,
            false => *buffer,
        };
        *weight -= learning_rate * direction;
    }
}

#[inline(always)]
fn apply_adamw(
    [weights, first_moment, second_moment]: [&mut [f32]; 3],
    gradient: &[f32],
    scale: f32,
    [learning_rate, weight_decay, update_count]: [f64; 3],
    config: &OptimizerConfig,
) {
    let [beta1, beta2] = config.betas;
    let [
        decay_factor,
        one_minus_beta1,
        second_moment_decay,
        one_minus_beta2,
        step_size,
        inverse_bias_correction,
        epsilon,
    ] = [
        1.0 - learning_rate * weight_decay,
        1.0 - beta1,
        beta2,
        1.0 - beta2,
        learning_rate / (1.0 - beta1.powf(update_count)),
        (1.0 - beta2.powf(update_count)).sqrt().recip(),
        config.epsilon,
    ]
    .map(|value| value as f32);
    for (((weight, first_moment), second_moment), gradient) in weights
        .iter_mut()
        .zip(first_moment)
        .zip(second_moment)
        .zip(gradient)
    {
        let gradient = gradient * scale;
        *first_moment += one_minus_beta1 * (gradient - *first_moment);
        *second_moment =
            second_moment_decay * *second_moment + one_minus_beta2 * gradient * gradient;
        *weight = *weight * decay_factor
            - step_size * *first_moment
                / (second_moment.sqrt() * inverse_bias_correction + epsilon);
    }
}
