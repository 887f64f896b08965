//! Runs a network on Burn's capture device, which records operations instead of computing them.

use std::collections::{BTreeMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use baton_models::{Builder, FlatParameters, ParameterLayout, Pass};
use burn::backend::Capture;
use burn::tensor::{Device, Tensor, TensorData};
use burn_ir::{OperationIr, TensorId};

use crate::GraphOutput;
use crate::backend::{NCHW_TO_NHWC, RecordingBackend};
use crate::dimension::BATCH_SIZES;

/// A forward pass from normalized images, `[batch_size, height, width, 3]`.
pub type Network<'a> = Box<dyn Fn(&Pass, Tensor<4>) -> Result<GraphOutput> + 'a>;

/// A network's second input: a row of values for each image.
#[derive(Debug, Clone)]
pub struct Conditioning {
    /// The name of the graph's input.
    pub name: &'static str,
    /// A typical row, for checks and benchmarks that have no real input.
    pub example: Vec<f32>,
}

type ConditionedForward<'a> =
    Box<dyn Fn(&Pass, Tensor<4>, Option<Tensor<2>>) -> Result<GraphOutput> + 'a>;

/// A [`Network`] that may have a second input.
pub struct ConditionedNetwork<'a> {
    /// That input.
    pub conditioning: Option<Conditioning>,
    /// The forward pass from the images and that input, `[batch_size, len]`.
    pub forward: ConditionedForward<'a>,
}

/// One forward pass.
pub struct RecordedPass {
    /// `[batch_size, 3, height, width]`
    pub images: TensorId,
    /// `[batch_size, len]`
    pub conditioning: Option<TensorId>,
    pub output: GraphOutput,
    /// The ids of [`GraphOutput::results`].
    pub results: Vec<TensorId>,
}

/// A network's passes at each of the [`BATCH_SIZES`].
pub struct Recording {
    pub layout: ParameterLayout,
    pub conditioning: Option<Conditioning>,
    pub buffers: FlatParameters<TensorId>,
    pub passes: [RecordedPass; 3],
    /// The operations of the constructor and of all passes.
    operations: Vec<OperationIr>,
    /// The values that were uploaded from the host.
    pub data: BTreeMap<TensorId, TensorData>,
}

fn get_tensor_id<const D: usize>(tensor: &Tensor<D>) -> Result<TensorId> {
    match tensor.clone().try_into_primitive::<Capture>() {
        Ok(primitive) => Ok(primitive.id()),
        Err(_) => bail!("a result is not on the device of the images"),
    }
}

/// Burn reports a read-back from the capture device with a panic.
fn catch_readback<T>(function: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(function)).unwrap_or_else(|payload| {
        match payload.downcast_ref::<String>() {
            Some(message) if message.contains("has no concrete value") => {
                bail!("the network reads a computed tensor back, which a graph cannot do")
            }
            _ => resume_unwind(payload),
        }
    })
}

impl Recording {
    pub fn new<'a>(
        [height, width]: [usize; 2],
        build: impl FnOnce(Builder, &Device) -> Result<ConditionedNetwork<'a>>,
    ) -> Result<Self> {
        let (device, mut layout) = (Device::capture(), ParameterLayout::default());
        let record_passes = || {
            let network = build(layout.builder(), &device)?;
            let buffers =
                (layout.buffer_lengths().clone()).map(|len| Tensor::empty([len.max(1)], &device));
            let [first, second, third] = BATCH_SIZES.map(|batch_size| -> Result<RecordedPass> {
                let pass = Pass::new(
                    Arc::new(RecordingBackend(device.clone())),
                    buffers.clone(),
                    None,
                );
                let images = Tensor::empty([batch_size, 3, height, width], &device);
                let conditioning = (network.conditioning.as_ref())
                    .map(|input| Tensor::empty([batch_size, input.example.len()], &device));
                let output = (network.forward)(
                    &pass,
                    images.clone().permute(NCHW_TO_NHWC),
                    conditioning.clone(),
                )?;
                let results = output
                    .results()
                    .iter()
                    .map(|result| get_tensor_id(&result.values));
                Ok(RecordedPass {
                    images: get_tensor_id(&images)?,
                    conditioning: conditioning.as_ref().map(get_tensor_id).transpose()?,
                    results: results.collect::<Result<_>>()?,
                    output,
                })
            });
            let buffers = buffers.map(|buffer| {
                get_tensor_id(&buffer).expect("the buffers are on the capture device")
            });
            Ok((network.conditioning, buffers, [first?, second?, third?]))
        };
        let mut recorded = None;
        let capture = device.capture_scope(|scope| {
            recorded = Some(catch_readback(record_passes));
            scope.complete([], [])
        });
        let capture = capture.map_err(|error| anyhow!("{error}"))?;
        let (conditioning, buffers, passes) = recorded.expect("the scope ran")?;
        Ok(Self {
            layout,
            conditioning,
            buffers,
            passes,
            operations: capture.graph.operations,
            data: capture.values,
        })
    }

    /// The ids of the images, the parameter buffers and the conditioning of `pass`.
    pub fn list_inputs(&self, pass: &RecordedPass) -> Vec<TensorId> {
        let buffers = &self.buffers;
        let ids = [
            pass.images,
            buffers.trainable,
            buffers.running_stats,
            buffers.frozen,
        ];
        ids.into_iter().chain(pass.conditioning).collect()
    }

    /// The operations that lead from the inputs to the results of `pass`, in order.
    pub fn find_required_operations(&self, pass: &RecordedPass) -> Vec<&OperationIr> {
        let (input_ids, mut operations) = (self.list_inputs(pass), Vec::new());
        let mut required_ids: HashSet<_> = pass.results.iter().copied().collect();
        for operation in self.operations.iter().rev() {
            let is_required = |id| required_ids.contains(id) && !input_ids.contains(id);
            if operation.outputs().any(|output| is_required(&output.id)) {
                required_ids.extend(operation.inputs().map(|input| input.id));
                operations.push(operation);
            }
        }
        operations.reverse();
        operations
    }
}
