//! The context of one forward pass: its parameters, operations and batch statistics.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::f32::consts::TAU;
use std::sync::Arc;

use baton_kernels::{
    Backend, BatchStatistics, DropPathMask, ForwardOptions, GatheredWeights, GradientBuffer,
    GradientPart, GradientReducer, Ops,
};
use burn::backend::DispatchTensor;
use burn::tensor::{Gradients, Tensor};

use crate::{DropPath, FlatParameters, Noise, Param, ParameterKind};

/// The additional inputs of a training pass.
pub struct TrainingInputs {
    /// `[batch, noise_len]`, uniform in 0..1, unless the model declared none.
    pub noise: Option<Tensor<2>>,
    /// One for each of [`ParameterLayout::drop_path_rates`](crate::ParameterLayout::drop_path_rates).
    pub drop_path_masks: Vec<DropPathMask>,
    /// Accumulates the gradient of the trainable buffer.
    pub gradient_buffer: Arc<dyn GradientBuffer>,
    /// The options of the fused operations.
    pub options: ForwardOptions,
}

/// The parameter buffers in the compute dtype. Each is `None` if the backend casts inside its kernels.
#[derive(Debug, Clone)]
pub struct AutocastWeights {
    /// The buffer of [`ParameterKind::Trainable`].
    pub trainable: Option<Tensor<1>>,
    /// The buffer of [`ParameterKind::Frozen`].
    pub frozen: Option<Tensor<1>>,
}

impl AutocastWeights {
    /// Casts `buffers`.
    pub fn new(backend: &dyn Backend, buffers: &FlatParameters<Tensor<1>>) -> Self {
        Self {
            trainable: backend.cast_weights(&buffers.trainable),
            frozen: backend.cast_weights(&buffers.frozen),
        }
    }
}

/// A trainable parameter in the autodiff graph.
struct Leaf {
    tensor: DispatchTensor,
    /// Removes its gradient, unless it has none or a fused operation added it to the buffer.
    remove_gradient: RemoveGradient,
}

type RemoveGradient = Box<dyn FnOnce(&mut Gradients) -> Option<Tensor<1>>>;

/// A leaf's offset, its dims, and whether it is the autocast copy. The flag keeps a cached 16-bit leaf
/// from being returned for an fp32 request.
type LeafKey = (usize, Vec<usize>, bool);

/// The batch statistics of one batch norm call.
pub struct BatchNormUpdate {
    /// The offset of its running mean, followed by its variance, in the running statistics buffer.
    pub offset: usize,
    /// The batch's mean and variance.
    pub statistics: BatchStatistics,
}

/// The updates of a pass. Element `n` has those of each batch norm's `n`-th call, in buffer order.
pub type BatchNormUpdates = Vec<Vec<BatchNormUpdate>>;

/// The context of one forward pass: the parameters, the fused operations, and the training mode.
#[doc(alias = "ForwardContext")]
pub struct Pass {
    /// The fused operations, for layers to call.
    pub ops: Ops,
    buffers: FlatParameters<Tensor<1>>,
    autocast_weights: AutocastWeights,
    training: Option<TrainingInputs>,
    /// Replaces the trainable buffer and its autocast copy, if those are one rank's shards.
    gathered_weights: Option<Arc<GatheredWeights>>,
    gradient_reducer: Option<Arc<GradientReducer>>,
    /// The trainable parameters that this pass has read.
    leaves: RefCell<BTreeMap<LeafKey, Leaf>>,
    /// Whether parameters that are read now require gradients.
    requires_grad: Cell<bool>,
    is_backbone_frozen: bool,
    batch_norm_updates: RefCell<Vec<BTreeMap<usize, BatchNormUpdate>>>,
}

impl Pass {
    /// Without `training` there are no gradients and no dropout, and batch norm uses running statistics.
    pub fn new(
        backend: Arc<dyn Backend>,
        buffers: FlatParameters<Tensor<1>>,
        training: Option<TrainingInputs>,
    ) -> Self {
        let autocast_weights = AutocastWeights::new(&*backend, &buffers);
        Self::with_autocast_weights(backend, buffers, autocast_weights, training)
    }

    /// As [`new`](Self::new), for a caller that keeps `buffers` cast between passes.
    pub fn with_autocast_weights(
        backend: Arc<dyn Backend>,
        buffers: FlatParameters<Tensor<1>>,
        autocast_weights: AutocastWeights,
        training: Option<TrainingInputs>,
    ) -> Self {
        let options = training
            .as_ref()
            .map(|training| training.options)
            .unwrap_or_default();
        let trainable = training.is_none().then(|| buffers.trainable.clone());
        backend.mark_weights_constant(
            trainable
                .into_iter()
                .chain([buffers.frozen.clone()])
                .collect(),
        );
        Self {
            ops: Ops::new(backend, options),
            autocast_weights,
            buffers,
            requires_grad: Cell::new(training.is_some()),
            is_backbone_frozen: false,
            training,
            gathered_weights: None,
            gradient_reducer: None,
            leaves: RefCell::default(),
            batch_norm_updates: RefCell::default(),
        }
    }

    /// If `is_frozen`, the backbone's parameters require no gradients, so it has no backward pass.
    pub fn with_frozen_backbone(mut self, is_frozen: bool) -> Self {
        self.is_backbone_frozen = is_frozen;
        self
    }

    /// On several ranks, reads the trainable parameters from `weights`, and passes each complete
    /// gradient to `reducer`, which must be that of [`TrainingInputs::gradient_buffer`].
    pub fn with_sharding(
        mut self,
        weights: Option<Arc<GatheredWeights>>,
        reducer: Option<Arc<GradientReducer>>,
    ) -> Self {
        (self.gathered_weights, self.gradient_reducer) = (weights, reducer);
        self
    }

    /// Whether this is a training step's pass.
    pub fn is_training(&self) -> bool {
        self.training.is_some()
    }

    /// Runs `function` with detached parameters: gradients flow through the layers, but not to their
    /// parameters.
    pub fn with_constant_weights<T>(&self, function: impl FnOnce() -> T) -> T {
        let previous = self.requires_grad.replace(false);
        let result = function();
        self.requires_grad.set(previous);
        result
    }

    /// The parameter in fp32.
    pub fn get_parameter<const D: usize>(&self, param: Param<D>) -> Tensor<D> {
        self.view_parameter(param, None)
    }

    /// The weight, possibly cast to the compute dtype. Pass it only to a fused convolution or linear
    /// layer.
    pub fn get_autocast_weight<const D: usize>(&self, param: Param<D>) -> Tensor<D> {
        let buffer = match param.kind {
            ParameterKind::Trainable => self.autocast_weights.trainable.as_ref(),
            ParameterKind::Frozen => self.autocast_weights.frozen.as_ref(),
            ParameterKind::RunningStats => None,
        };
        self.view_parameter(param, buffer)
    }

    /// A view of `autocast_buffer`, or else of the fp32 buffer.
    fn view_parameter<const D: usize>(
        &self,
        param: Param<D>,
        autocast_buffer: Option<&Tensor<1>>,
    ) -> Tensor<D> {
        let (buffer, len): (_, usize) = (
            autocast_buffer.unwrap_or(&self.buffers[param.kind]),
            param.dims.iter().product(),
        );
        let create_view = || {
            let values = match &self.gathered_weights {
                Some(weights) if param.kind == ParameterKind::Trainable => {
                    weights.read_range(param.offset..param.offset + len, autocast_buffer.is_some())
                }
                _ => buffer.clone().narrow(0, param.offset, len),
            };
            values.reshape(param.dims)
        };
        let requires_grad = self.requires_grad.get()
            && param.kind == ParameterKind::Trainable
            && !(self.is_backbone_frozen && param.is_in_backbone);
        let Some(training) = self.training.as_ref().filter(|_| requires_grad) else {
            return create_view();
        };
        let create_leaf = || {
            if let Some(reducer) = self.gradient_reducer.clone() {
                let parameter =
                    (self.ops).create_reduced_parameter(create_view(), reducer, param.offset);
                return Leaf {
                    tensor: parameter.into_dispatch(),
                    remove_gradient: Box::new(|_| None),
                };
            }
            let gradient_buffer = training.gradient_buffer.clone();
            let leaf = self
                .ops
                .create_parameter(create_view(), gradient_buffer, param.offset);
            Leaf {
                tensor: leaf.clone().into_dispatch(),
                remove_gradient: Box::new(move |gradients| {
                    Some(leaf.grad_remove(gradients)?.reshape([len]))
                }),
            }
        };
        let key = (param.offset, param.dims.into(), autocast_buffer.is_some());
        let mut leaves = self.leaves.borrow_mut();
        Tensor::from_dispatch(leaves.entry(key).or_insert_with(create_leaf).tensor.clone())
    }

    /// In training, the samples that keep `drop_path`'s branch. They depend only on the seed, the step
    /// and the indices in the global batch.
    pub fn get_drop_path_mask(&self, drop_path: DropPath) -> Option<DropPathMask> {
        Some(self.training.as_ref()?.drop_path_masks[drop_path.index].clone())
    }

    /// In training, `[batch, len]` values uniform in 0..1. A sample's values depend only on the seed,
    /// the step and its index in the global batch.
    pub fn noise(&self, noise: Noise) -> Option<Tensor<2>> {
        Some(
            self.training
                .as_ref()?
                .noise
                .clone()?
                .narrow(1, noise.offset, noise.len),
        )
    }

    /// As [`noise`](Self::noise), but standard normal, by the Box-Muller transform. `len` is even.
    pub fn get_normal_noise(&self, noise: Noise) -> Option<Tensor<2>> {
        let (uniform, half_len) = (self.noise(noise)?, noise.len / 2);
        let radius = (uniform.clone().narrow(1, 0, half_len).neg().log1p() * -2.0).sqrt();
        let angle = uniform.narrow(1, half_len, half_len) * TAU;
        let parts = [angle.clone().cos(), angle.sin()].map(|part| part * radius.clone());
        Some(Tensor::cat(parts.into(), 1))
    }

    /// The running mean and variance, or `None` if the batch norm must compute batch statistics.
    pub(crate) fn get_running_stats(&self, moments: Param<2>) -> Option<Tensor<2>> {
        (self.training.is_none() || moments.kind == ParameterKind::Frozen)
            .then(|| self.get_parameter(moments))
    }

    /// Records the batch statistics for the batch norm whose running statistics are `param`.
    pub(crate) fn record_batch_stats(&self, param: Param<2>, statistics: Option<BatchStatistics>) {
        let Some(statistics) = statistics else {
            return;
        };
        let update = BatchNormUpdate {
            offset: param.offset,
            statistics,
        };
        let mut batch_norm_updates = self.batch_norm_updates.borrow_mut();
        let use_index =
            batch_norm_updates.partition_point(|updates| updates.contains_key(&update.offset));
        if use_index == batch_norm_updates.len() {
            batch_norm_updates.push(BTreeMap::new());
        }
        batch_norm_updates[use_index].insert(update.offset, update);
    }

    /// Runs the backward pass, which adds to [`TrainingInputs::gradient_buffer`]. Returns the batch statistics.
    pub fn backward(self, loss: Tensor<1>) -> BatchNormUpdates {
        let mut gradients = self.ops.attach_parameters(loss).backward();
        let parts = self
            .leaves
            .into_inner()
            .into_iter()
            .filter_map(|((offset, ..), leaf)| {
                let values = (leaf.remove_gradient)(&mut gradients)?;
                Some(GradientPart { offset, values })
            });
        let training = self
            .training
            .expect("only a training pass has a backward pass");
        training.gradient_buffer.add_parts(parts.collect());
        let batch_norm_updates = self.batch_norm_updates.into_inner().into_iter();
        batch_norm_updates
            .map(|updates| updates.into_values().collect())
            .collect()
    }
}
