//! The differentiable operations: each backward pass, written once over [`Backend`].

mod body;
mod linear;
mod row_batch_norm;
mod transformer;

use std::sync::Arc;

use burn::tensor::Tensor;

use crate::autodiff::{Input, Inputs, Tape, detach_input};
use crate::batch_norm::{BatchNorm, BatchSizes, BatchStatistics};
use crate::{Backend, BatchNormParameters, FusedOutput, GradientBuffer, GradientReducer, Window};
pub use linear::LinearPrecision;
pub use transformer::ResidualStream;

/// The tensors of a convolution and the batch norm after it.
pub struct ConvBatchNormWeights {
    /// `[out, height, width, in]`
    pub conv: Tensor<4>,
    /// `[out]`
    pub gamma: Tensor<1>,
    /// `[out]`
    pub beta: Tensor<1>,
    /// The [`BatchNormParameters::moments`](crate::BatchNormParameters::moments) to use, or `None`
    /// to take them from the batch.
    pub moments: Option<Tensor<2>>,
}

/// How a forward pass treats its batch norms and its memory.
#[derive(Debug, Clone, Copy, Default)]
pub struct ForwardOptions {
    /// Takes batch-norm statistics over all ranks.
    pub sync_batch_norm: Option<BatchSizes>,
    /// Activation checkpointing: recomputes each convolution, and the hidden layer of each MLP, in
    /// the backward pass. That about halves the saved activations.
    pub recompute: bool,
}

/// The fused operations, for one forward pass. Layouts are those of
/// [`Operations`](crate::Operations).
///
/// The [compute dtype](crate::DeviceContext::dtype) has 16 bits under mixed precision, and is
/// otherwise fp32.
pub struct Ops {
    backend: Arc<dyn Backend>,
    options: ForwardOptions,
    tape: Tape,
}

impl Ops {
    /// Starts a forward pass on `backend`.
    pub fn new(backend: Arc<dyn Backend>, options: ForwardOptions) -> Self {
        Self {
            backend,
            options,
            tape: Tape::default(),
        }
    }

    /// Makes `values` a leaf of the autodiff graph, whose gradient belongs at `offset` of `buffer`.
    /// A fused operation may add to `buffer` directly. The caller adds the leaf's own gradient, if
    /// any.
    pub fn create_parameter<const D: usize>(
        &self,
        values: Tensor<D>,
        buffer: Arc<dyn GradientBuffer>,
        offset: usize,
    ) -> Tensor<D> {
        self.tape.create_parameter(values, buffer, offset)
    }

    /// As [`create_parameter`](Self::create_parameter), but the entire gradient goes to `reducer`,
    /// as soon as the backward pass of [`attach_parameters`](Self::attach_parameters) completes it.
    pub fn create_reduced_parameter<const D: usize>(
        &self,
        values: Tensor<D>,
        reducer: Arc<GradientReducer>,
        offset: usize,
    ) -> Tensor<D> {
        self.tape.create_reduced_parameter(values, reducer, offset)
    }

    /// Returns `loss`, such that its backward pass completes every reduced parameter.
    pub fn attach_parameters(&self, loss: Tensor<1>) -> Tensor<1> {
        self.tape.attach_parameters(loss)
    }

    /// Makes `fused`'s output a function of `inputs`.
    fn record_fused<const N: usize>(&self, inputs: [Input; N], fused: FusedOutput<N>) -> Tensor<2> {
        let FusedOutput { output, backward } = fused;
        self.tape.record(inputs, output, move |dy, inputs| {
            for (index, gradient) in backward(dy).into_iter().enumerate() {
                inputs.accumulate_gradient(index, gradient.into_dispatch());
            }
        })
    }

    /// Convolution, batch norm, then the residual and the ReLU if requested.
    /// Also returns the statistics that it computed from the batch.
    pub fn conv_batch_norm(
        &self,
        x: Tensor<4>,
        weights: ConvBatchNormWeights,
        window: Window,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> (Tensor<4>, Option<BatchStatistics>) {
        let backend = self.backend.clone();
        let (x, x_input) = detach_input(x);
        let (weight, weight_input) = detach_input(weights.conv);
        let (gamma, gamma_input) = detach_input(weights.gamma);
        let (beta, beta_input) = detach_input(weights.beta);
        let (residual, residual_input) = residual.map(detach_input).unzip();
        let inputs = [
            x_input,
            weight_input,
            gamma_input,
            beta_input,
            residual_input.flatten(),
        ];
        if let Some(moments) = weights.moments.clone()
            && inputs.iter().all(Option::is_none)
        {
            let norm = BatchNormParameters {
                moments,
                gamma,
                beta,
            };
            return (
                backend.apply_conv_batch_norm(x, weight, window, &norm, residual, relu),
                None,
            );
        }

        let norm = BatchNorm {
            backend: backend.clone(),
            gamma,
            beta,
            residual,
            relu,
            sync: self.options.sync_batch_norm,
        };
        let (z, moments) = norm.convolve(x.clone(), weight.clone(), window, weights.moments);
        // Unless `z` is saved, the batch norm may overwrite it.
        let saved_z =
            (inputs.iter().any(Option::is_some) && !self.options.recompute).then(|| z.clone());
        let (y, statistics, norm_backward) = norm.apply(z, moments);

        let y = self.tape.record(inputs, y, move |dy, inputs| {
            let z = saved_z.unwrap_or_else(|| backend.conv(x.clone(), weight.clone(), window));
            let grads = norm_backward(dy, z);
            inputs.accumulate_gradient(2, grads.gamma.into_dispatch());
            inputs.accumulate_gradient(3, grads.beta.into_dispatch());
            inputs.accumulate_gradient(4, grads.residual.into_dispatch());
            conv_backward(&*backend, inputs, x, weight, grads.x, window);
        });
        (y, statistics)
    }

    /// Makes `value`, which was computed without autodiff, a function of `x`. `backward` turns the
    /// gradient of `value` into that of `x`.
    pub fn with_gradient(
        &self,
        x: Tensor<2>,
        value: Tensor<2>,
        backward: impl FnOnce(Tensor<2>) -> Tensor<2> + Send + 'static,
    ) -> Tensor<2> {
        self.tape.record([detach_input(x).1], value, |dy, inputs| {
            inputs.accumulate_gradient(0, backward(dy).into_dispatch())
        })
    }

    /// Max pooling.
    pub fn max_pool(&self, x: Tensor<4>, window: Window) -> Tensor<4> {
        let backend = self.backend.clone();
        let (x, input) = detach_input(x);
        let dims = x.dims();
        let (y, indices) = backend.max_pool(x, window);
        self.tape.record([input], y, move |dy, inputs| {
            let dx = backend.compute_max_pool_grad(dy, dims, indices, window);
            inputs.accumulate_gradient(0, dx.into_dispatch());
        })
    }

    /// The mean over each image, as fp32 `[batch_size, channels]`.
    pub fn mean_pool(&self, x: Tensor<4>) -> Tensor<2> {
        let backend = self.backend.clone();
        let (x, input) = detach_input(x);
        let dims = x.dims();
        self.tape
            .record([input], backend.mean_pool(x), move |dy, inputs| {
                inputs.accumulate_gradient(
                    0,
                    backend.compute_mean_pool_grad(dy, dims).into_dispatch(),
                );
            })
    }
}

/// Accumulates the gradients of a convolution's input and weight, which are inputs 0 and 1.
fn conv_backward(
    backend: &dyn Backend,
    inputs: &mut dyn Inputs,
    x: Tensor<4>,
    weight: Tensor<4>,
    dy: Tensor<4>,
    window: Window,
) {
    let dims = x.dims();
    if inputs.requires_grad(1) {
        let gradient = backend.compute_conv_weight_grad(x, dy.clone(), window);
        inputs.accumulate_gradient(1, gradient.into_dispatch());
    }
    if inputs.requires_grad(0) {
        let accumulated = inputs.take_gradient(0).map(Tensor::from_dispatch);
        let gradient = backend.compute_conv_data_grad(dy, weight, window, dims, accumulated);
        inputs.accumulate_gradient(0, gradient.into_dispatch());
    }
}
