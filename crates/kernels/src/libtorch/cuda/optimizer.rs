//! The persistent flat gradient, and the calls of the optimizer's kernels.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_fused::kernels::optimizer::{self, Algorithm, Group, Update, UpdatePlan};
use burn::tensor::Tensor;
use tch::Kind;

use super::CudaBackend;
use super::linear::multiply_into;
use super::matrix::{read_matrix, read_raw, reshape_to_tensor, view_raw};
use crate::errors::unwrap_or_unwind;
use crate::gradients::{list_gaps, take_parameters};
use crate::libtorch::bindings;
use crate::libtorch::convert::{
    RawTensor, slice_flat, to_owned_tensor, to_raw_tensor, wrap_raw_tensor,
};
use crate::{
    GradientBuffer, GradientPart, Optimizer, OptimizerBuffers, OptimizerConfig, OptimizerKind,
    OptimizerStepInputs, ParameterGroup,
};

/// One fp32 buffer for the entire run. It is never cleared: a step's first gradient for a parameter
/// overwrites the previous step's gradient.
struct FlatGradient {
    values: RawTensor,
    /// The length of each range that this step has written, by its start.
    written_ranges: BTreeMap<usize, usize>,
}

impl FlatGradient {
    /// Returns the view of `range`, and whether this step has already written to it.
    fn claim_range(&mut self, range: Range<usize>) -> (RawTensor, bool) {
        let previous_len = self.written_ranges.insert(range.start, range.len());
        assert!(
            previous_len.is_none_or(|len| len == range.len()),
            "two parameters have overlapping ranges in the flat gradient buffer"
        );
        (slice_flat(&self.values, &range), previous_len.is_some())
    }
}

struct FlatGradientBuffer(Mutex<FlatGradient>);

impl FlatGradientBuffer {
    fn lock(&self) -> MutexGuard<'_, FlatGradient> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl GradientBuffer for FlatGradientBuffer {
    fn try_add_linear_gradient(&self, offset: usize, x: &Tensor<2>, dy: &Tensor<2>) -> bool {
        let [input_count, output_count] = [x, dy].map(|operand| operand.dims()[1]);
        let (target, is_written) = self
            .lock()
            .claim_range(offset..offset + output_count * input_count);
        let target = target.view([output_count as i64, input_count as i64]);
        multiply_into(
            &target,
            &to_raw_tensor(dy.clone()).tr(),
            to_raw_tensor(x.clone()),
            is_written,
        );
        true
    }

    fn add_parts(&self, parts: Vec<GradientPart>) {
        let mut gradient = self.lock();
        // libtorch copies a list in one launch only if its sources are contiguous and of one type.
        let (mut fp32_copies, mut half_copies, mut additions) =
            (Vec::new(), Vec::new(), Vec::new());
        for GradientPart { offset, values } in parts {
            let (target, is_written) = gradient.claim_range(offset..offset + values.dims()[0]);
            let values = to_raw_tensor(values).contiguous();
            let list = match values.kind() {
                _ if is_written => &mut additions,
                Kind::Float => &mut fp32_copies,
                _ => &mut half_copies,
            };
            list.push((target, values));
        }
        bindings::copy_each(&fp32_copies);
        bindings::copy_each(&half_copies);
        for (mut target, values) in additions {
            target += values;
        }
    }

    fn take_range(&self, range: Range<usize>) -> Vec<Tensor<1>> {
        let mut gradient = self.lock();
        let range = range.start..range.end.min(gradient.values.numel());
        let written = take_parameters(&mut gradient.written_ranges, &range, |&len| len);
        let gaps = list_gaps(written.into_iter().map(|(part, ..)| part), &range);
        let gaps = gaps.iter().filter(|gap| !gap.is_empty());
        bindings::zero_each(
            &gaps
                .map(|gap| slice_flat(&gradient.values, gap))
                .collect::<Vec<_>>(),
        );
        vec![wrap_raw_tensor(slice_flat(&gradient.values, &range))]
    }
}

/// The plan of each list of groups. A plan is uploaded on first use, before a graph is captured, and
/// is never dropped, since graphs keep its addresses.
#[derive(Default)]
pub struct UpdatePlanCache(Mutex<Vec<(Vec<ParameterGroup>, Arc<UpdatePlan>)>>);

impl UpdatePlanCache {
    fn get_or_upload(&self, groups: &[ParameterGroup], device: tch::Device) -> Arc<UpdatePlan> {
        let mut plans = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, plan)) = plans.iter().find(|(key, _)| key == groups) {
            return plan.clone();
        }
        let kernel_groups = groups.iter().map(|group| Group {
            range: group.range.clone(),
            learning_rate_multiplier: group.learning_rate_multiplier as f32,
            weight_decay: group.weight_decay as f32,
            is_clipped: group.is_clipped,
            is_delayed: group.is_delayed,
        });
        let upload_bytes = |bytes: &[u8]| view_raw(RawTensor::from_slice(bytes).to(device));
        let plan = Arc::new(UpdatePlan::new(
            &Vec::from_iter(kernel_groups),
            upload_bytes,
        ));
        plans.push((groups.into(), plan.clone()));
        plan
    }
}

impl Optimizer for CudaBackend {
    fn create_gradient_buffer(&self, len: usize) -> Arc<dyn GradientBuffer> {
        Arc::new(FlatGradientBuffer(Mutex::new(FlatGradient {
            values: RawTensor::empty([len as i64], (Kind::Float, self.device)),
            written_ranges: BTreeMap::new(),
        })))
    }

    fn compute_l2_norm(&self, gradient: Vec<Tensor<1>>) -> Tensor<1> {
        let sum_squares = |part| {
            let sum = unwrap_or_unwind(optimizer::sum_squares(&self.launcher, &read_matrix(part)));
            reshape_to_tensor(&sum, [1])
        };
        let sum = gradient.into_iter().map(sum_squares).reduce(Tensor::add);
        sum.expect("a gradient has a tensor").sqrt()
    }

    fn update_weights(
        &self,
        old: OptimizerBuffers,
        gradient: Vec<Tensor<1>>,
        config: &OptimizerConfig,
        inputs: &OptimizerStepInputs,
    ) -> OptimizerBuffers {
        if config.groups.is_empty() {
            return old;
        }
        let (weights, gradient) = (
            to_owned_tensor(old.weights),
            to_raw_tensor(self.flatten(gradient)),
        );
        let state: Vec<_> = old.state.into_iter().map(to_owned_tensor).collect();
        let [ema, autocast_weights] =
            [old.ema, old.autocast_weights].map(|buffer| buffer.map(to_owned_tensor));
        let view_buffer = |buffer: &RawTensor| view_raw(buffer.shallow_clone());
        let read_scalar = |scalar: &Tensor<1>| read_matrix(scalar.clone());
        let algorithm = match config.kind {
            OptimizerKind::AdamW => Algorithm::AdamW {
                moments: [view_buffer(&state[0]), view_buffer(&state[1])],
                betas: config.betas,
                epsilon: config.epsilon,
            },
            OptimizerKind::Sgd => Algorithm::Sgd {
                velocity: view_buffer(&state[0]),
                momentum: config.momentum,
                nesterov: config.nesterov,
            },
        };
        let update = Update {
            algorithm,
            weights: view_buffer(&weights),
            gradient: read_raw(gradient),
            ema: ema.as_ref().map(view_buffer),
            autocast_weights: autocast_weights.as_ref().map(view_buffer),
            learning_rate: read_scalar(&inputs.learning_rate),
            update_counts: [&inputs.update_count, &inputs.delayed_update_count].map(read_scalar),
            divisors: [&inputs.loss_scale, &inputs.clipping_divisor].map(read_scalar),
            skip: read_scalar(&inputs.skip),
            ema_weight: read_scalar(&inputs.ema_weight),
        };
        let plan = self.update_plans.get_or_upload(&config.groups, self.device);
        unwrap_or_unwind(optimizer::apply_update(&self.launcher, &plan, &update));
        OptimizerBuffers {
            weights: wrap_raw_tensor(weights),
            state: state.into_iter().map(wrap_raw_tensor).collect(),
            ema: ema.map(wrap_raw_tensor),
            autocast_weights: autocast_weights.map(wrap_raw_tensor),
        }
    }
}
