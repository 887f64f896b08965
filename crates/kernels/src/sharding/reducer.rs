//! Starts the reduction of each gradient bucket as soon as the backward pass has completed it.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::Tensor;

use super::{PendingTensor, ShardExchange, lock};
use crate::{GradientBuffer, GradientPart};

/// The reduction of one step's gradient. Only the step's last micro-batch registers parameters.
///
/// A bucket waits for the parameters that the forward pass has read with gradients, so frozen and
/// unused ones do not delay it.
pub struct GradientReducer {
    exchange: Arc<ShardExchange>,
    pub(crate) buffer: Arc<dyn GradientBuffer>,
    as_bf16: bool,
    state: Mutex<ReducerState>,
}

#[derive(Default)]
struct ReducerState {
    /// For each bucket that is not started, the number of its parameters that are not complete.
    incomplete_counts: Vec<usize>,
    /// They are added to the buffer once per bucket, which on a GPU is one launch.
    completed_parts: Vec<GradientPart>,
    /// From the last bucket on.
    reductions: Vec<PendingTensor>,
}

impl GradientReducer {
    pub(super) fn new(
        exchange: Arc<ShardExchange>,
        buffer: Arc<dyn GradientBuffer>,
        as_bf16: bool,
    ) -> Self {
        let state = ReducerState {
            incomplete_counts: vec![0; exchange.layout.buckets().len()],
            ..ReducerState::default()
        };
        Self {
            exchange,
            buffer,
            as_bf16,
            state: Mutex::new(state),
        }
    }

    /// Makes the buckets of `range` wait for a call of [`complete_parameter`](Self::complete_parameter).
    pub(crate) fn register_parameter(&self, range: &Range<usize>) {
        for bucket in self.exchange.layout.find_buckets(range) {
            lock(&self.state).incomplete_counts[bucket] += 1;
        }
    }

    /// `gradient` is what operations have not added to the buffer directly.
    pub(crate) fn complete_parameter(&self, range: &Range<usize>, gradient: Option<Tensor<1>>) {
        let mut state = lock(&self.state);
        state
            .completed_parts
            .extend(gradient.map(|values| GradientPart {
                offset: range.start,
                values,
            }));
        for bucket in self.exchange.layout.find_buckets(range) {
            state.incomplete_counts[bucket] -= 1;
        }
        self.start_complete_buckets(&mut state);
    }

    fn start_complete_buckets(&self, state: &mut ReducerState) {
        let exchange = &self.exchange;
        while state
            .incomplete_counts
            .pop_if(|count| *count == 0)
            .is_some()
        {
            self.buffer
                .add_parts(std::mem::take(&mut state.completed_parts));
            let range = exchange.layout.buckets()[state.incomplete_counts.len()].clone();
            let bucket = exchange.backend.flatten(self.buffer.take_range(range));
            let reduction = (exchange.transport).start_reduce_scatter(bucket, self.as_bf16);
            state.reductions.push(reduction);
        }
    }

    /// Call it after the backward pass. Waits for all buckets, and returns consecutive tensors that
    /// make up this rank's shard of the summed gradient.
    pub fn wait_for_gradient(&self) -> Vec<Tensor<1>> {
        let mut state = lock(&self.state);
        self.start_complete_buckets(&mut state);
        assert!(
            state.incomplete_counts.is_empty(),
            "the backward pass did not complete every registered parameter"
        );
        let mut chunks: Vec<_> = state.reductions.drain(..).map(|wait| wait()).collect();
        chunks.reverse();
        chunks
    }
}
