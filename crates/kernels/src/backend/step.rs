//! A training step as one function, which a backend may capture and replay.

use burn::tensor::{Int, Tensor};

use super::DeviceContext;
use crate::{create_flat_tensor, read_values};

/// Each array starts at a multiple of this many elements, so that kernels can load it in vectors.
const ARRAY_ALIGNMENT: usize = 8;

/// Everything that changes from step to step, on the host.
#[derive(Debug, Clone)]
pub struct HostInputs<'a> {
    /// 8-bit RGB images.
    pub pixels: &'a [u8],
    /// `[batch_size, height, width, 3]`
    pub dims: [usize; 4],
    /// All other values. No array is empty.
    pub arrays: Vec<Vec<f32>>,
    /// Whether the step omits the backbone's backward pass. Such a step needs its own graph.
    pub is_backbone_frozen: bool,
}

/// [`HostInputs`] on the device.
pub struct DeviceInputs {
    /// `[batch_size, height, width, 3]`
    pub pixels: Tensor<4, Int>,
    /// One tensor for each of the host's arrays.
    pub arrays: Vec<Tensor<1>>,
}

/// The outputs of a step.
pub struct StepOutputs {
    /// The next state, of the same shapes as the previous one.
    pub state: Vec<Tensor<1>>,
    /// Short arrays for the host to read.
    pub metrics: Vec<Tensor<1>>,
}

/// A step, as a function of the state and the inputs.
///
/// For inputs of the same shapes and [`HostInputs::is_backbone_frozen`] it must always run the same
/// operations, and after its first call with such inputs it must neither read from the device nor upload to it.
pub type StepFn<'a> = &'a dyn Fn(Vec<Tensor<1>>, DeviceInputs) -> StepOutputs;

/// Waits for a step, and returns its [`StepOutputs::metrics`].
pub type StepFuture = Box<dyn FnOnce() -> Vec<Vec<f32>>>;

/// Runs training steps.
pub trait StepExecutor: DeviceContext {
    /// Starts `step`, and returns the next state.
    fn run_step(
        &self,
        state: Vec<Tensor<1>>,
        inputs: &HostInputs,
        step: StepFn,
    ) -> (Vec<Tensor<1>>, StepFuture) {
        run_step_eagerly(self, state, inputs, step)
    }
}

pub(crate) fn run_step_eagerly(
    context: &(impl DeviceContext + ?Sized),
    state: Vec<Tensor<1>>,
    inputs: &HostInputs,
    step: StepFn,
) -> (Vec<Tensor<1>>, StepFuture) {
    let pixels = context.upload(inputs.pixels, inputs.dims);
    let packed = create_flat_tensor(inputs.pack_arrays(), &context.device());
    let outputs = step(state, inputs.unpack(pixels, packed));
    let (packed, metric_lengths) = pack_metrics(outputs.metrics);
    let read_metrics = move || unpack_metrics(&read_values(packed), &metric_lengths);
    (outputs.state, Box::new(read_metrics))
}

impl HostInputs<'_> {
    /// Joins the arrays, for one transfer.
    pub(crate) fn pack_arrays(&self) -> Vec<f32> {
        let mut packed = Vec::new();
        for array in &self.arrays {
            packed.extend(array);
            packed.resize(packed.len().next_multiple_of(ARRAY_ALIGNMENT), 0.0);
        }
        packed
    }

    /// The inverse of [`pack_arrays`](Self::pack_arrays), as views.
    pub(crate) fn unpack(&self, pixels: Tensor<4, Int>, packed: Tensor<1>) -> DeviceInputs {
        let arrays = self.arrays.iter().scan(0, |offset, array| {
            let view = packed.clone().narrow(0, *offset, array.len());
            *offset += array.len().next_multiple_of(ARRAY_ALIGNMENT);
            Some(view)
        });
        DeviceInputs {
            pixels,
            arrays: arrays.collect(),
        }
    }
}

/// Joins the metrics, for one transfer. Also returns their lengths.
pub(crate) fn pack_metrics(metrics: Vec<Tensor<1>>) -> (Tensor<1>, Vec<usize>) {
    let metric_lengths = metrics.iter().map(|metric| metric.dims()[0]).collect();
    (Tensor::cat(metrics, 0), metric_lengths)
}

/// The inverse of [`pack_metrics`].
pub(crate) fn unpack_metrics(mut packed: &[f32], metric_lengths: &[usize]) -> Vec<Vec<f32>> {
    let metrics = metric_lengths
        .iter()
        .map_while(|&len| packed.split_off(..len));
    metrics.map(Vec::from).collect()
}
