//! Captures a step as a CUDA graph for each shape of its inputs, and replays it.
//!
//! Only one graph runs at a time, so all share one memory pool. A pool's blocks can be split but
//! not merged, so it stays at the largest graph's size only if that graph is captured first. All
//! graphs are therefore released, to be captured again, before a larger one is captured or a new
//! shape runs eagerly.

use std::collections::{HashMap, HashSet};

use burn::tensor::Tensor;

use crate::libtorch::bindings::{self, Graph, MemoryPool};
use crate::libtorch::convert::{
    RawTensor, to_owned_tensor, to_raw_tensor, wrap_raw_integers, wrap_raw_tensor,
};
use crate::{HostInputs, StepFn, pack_metrics};

/// The pixels and the packed arrays of [`HostInputs`], on the device.
pub type UploadedInputs = [RawTensor; 2];

/// A step's packed metrics, and their lengths.
pub type PackedMetrics = (RawTensor, Vec<usize>);

/// The dims of the pixels, the length of each array, and [`HostInputs::is_backbone_frozen`].
type InputShapes = ([usize; 4], Vec<usize>, bool);

/// A captured step, and the static tensors that it reads and writes.
struct CapturedGraph {
    graph: Graph,
    state: Vec<RawTensor>,
    inputs: UploadedInputs,
    metrics: PackedMetrics,
}

#[derive(Default)]
pub struct GraphCache {
    /// The shapes that have run eagerly once. In that step cuDNN picks its algorithms, the kernels
    /// are compiled, NCCL connects, and the step uploads its constants.
    warm_shapes: HashSet<InputShapes>,
    graphs: HashMap<InputShapes, CapturedGraph>,
    pool: Option<MemoryPool>,
}

pub fn run_eagerly(
    state: Vec<Tensor<1>>,
    inputs: &HostInputs,
    [pixels, arrays]: &UploadedInputs,
    step: StepFn,
) -> (Vec<Tensor<1>>, PackedMetrics) {
    let (pixels, arrays) = (
        wrap_raw_integers(pixels.shallow_clone()),
        wrap_raw_tensor(arrays.shallow_clone()),
    );
    let outputs = step(state, inputs.unpack(pixels, arrays));
    let (metrics, metric_lengths) = pack_metrics(outputs.metrics);
    (outputs.state, (to_raw_tensor(metrics), metric_lengths))
}

impl GraphCache {
    /// Queues the step. The metrics must be copied before the next one is queued.
    pub fn run_step(
        &mut self,
        state: Vec<Tensor<1>>,
        inputs: &HostInputs,
        uploaded_inputs: &UploadedInputs,
        step: StepFn,
    ) -> (Vec<Tensor<1>>, PackedMetrics) {
        let shapes = (
            inputs.dims,
            inputs.arrays.iter().map(Vec::len).collect(),
            inputs.is_backbone_frozen,
        );
        if self.warm_shapes.insert(shapes.clone()) {
            self.release_memory();
            return run_eagerly(state, inputs, uploaded_inputs, step);
        }
        let state: Vec<_> = state.into_iter().map(to_owned_tensor).collect();
        let is_smaller =
            |(dims, ..): &InputShapes| dims.iter().product::<usize>() < inputs.pixels.len();
        if self.graphs.keys().all(is_smaller) {
            self.release_memory();
        }
        let captured_graph = self.graphs.entry(shapes).or_insert_with(|| {
            let pool = *self.pool.get_or_insert_with(MemoryPool::new);
            CapturedGraph::new(pool, &state, inputs, uploaded_inputs, step)
        });
        copy_to_static_buffers(&captured_graph.state, &state);
        copy_to_static_buffers(&captured_graph.inputs, uploaded_inputs);
        captured_graph.graph.replay();
        let (metrics, metric_lengths) = &captured_graph.metrics;
        (
            share_with_burn(&captured_graph.state),
            (metrics.shallow_clone(), metric_lengths.clone()),
        )
    }

    /// Drops all graphs, and returns their pool and libtorch's cached blocks to the driver.
    pub fn release_memory(&mut self) {
        self.graphs.clear();
        self.pool = None;
        bindings::release_cached_memory();
    }
}

fn share_with_burn(tensors: &[RawTensor]) -> Vec<Tensor<1>> {
    tensors
        .iter()
        .map(|tensor| wrap_raw_tensor(tensor.shallow_clone()))
        .collect()
}

/// Copies each of `values` to its buffer, unless it is that buffer.
fn copy_to_static_buffers(buffers: &[RawTensor], values: &[RawTensor]) {
    for (buffer, value) in buffers.iter().zip(values) {
        if buffer.data_ptr() != value.data_ptr() {
            buffer.shallow_clone().copy_(value);
        }
    }
}

impl CapturedGraph {
    /// The graph writes the next state over `state`, which is outside the pool.
    fn new(
        pool: MemoryPool,
        state: &[RawTensor],
        inputs: &HostInputs,
        uploaded_inputs: &UploadedInputs,
        step: StepFn,
    ) -> Self {
        let static_inputs = uploaded_inputs.each_ref().map(RawTensor::empty_like);
        let (graph, metrics) = Graph::capture(pool, || {
            let (next_state, metrics) =
                run_eagerly(share_with_burn(state), inputs, &static_inputs, step);
            copy_to_static_buffers(
                state,
                &next_state
                    .into_iter()
                    .map(to_raw_tensor)
                    .collect::<Vec<_>>(),
            );
            metrics
        });
        Self {
            graph,
            state: state.iter().map(RawTensor::shallow_clone).collect(),
            inputs: static_inputs,
            metrics,
        }
    }
}
