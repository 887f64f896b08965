//! Linear layers, and convolutions with a bias.

use burn::tensor::{DType, Tensor};

use super::Ops;
use crate::autodiff::{Input, Inputs, detach_input};
use crate::{Affine, Backend, Epilogue, EpilogueGradient, Window};

/// How a linear layer computes, and what it returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LinearPrecision {
    /// fp32, from operands in the compute dtype.
    Fp32Output,
    /// The compute dtype, for another fused operation to take.
    ComputeDtype,
    /// fp32, from fp32 operands.
    Fp32,
}

/// The indices of an operation's inputs. Each layer has its weight, then its bias.
pub(super) const X: usize = 0;
pub(super) const STREAM: usize = 1;
pub(super) const FIRST_LAYER: usize = 2;
pub(super) const SECOND_LAYER: usize = 4;

pub(super) fn detach_layer<const D: usize>(layer: Affine<D>) -> (Affine<D>, [Input; 2]) {
    let (weight, weight_input) = detach_input(layer.weight);
    let (bias, bias_input) = layer.bias.map(detach_input).unzip();
    (
        Affine { weight, bias },
        [weight_input, bias_input.flatten()],
    )
}

/// Accumulates the gradients of the layer at index `layer`, whose input was `x`. `dy` is the
/// gradient of its GEMM's output.
pub(super) fn accumulate_layer_gradients(
    backend: &dyn Backend,
    inputs: &mut dyn Inputs,
    layer: usize,
    x: Tensor<2>,
    dy: &Tensor<2>,
    bias_gradient: Option<Tensor<1>>,
) {
    if inputs.requires_grad(layer + 1) {
        let sum_rows = || {
            backend
                .backpropagate_epilogue(dy.clone(), EpilogueGradient::Identity, dy.dtype())
                .1
        };
        inputs.accumulate_gradient(
            layer + 1,
            bias_gradient.unwrap_or_else(sum_rows).into_dispatch(),
        );
    }
    if inputs.requires_grad(layer) && !inputs.try_add_linear_gradient(layer, &x, dy) {
        let gradient = backend.compute_linear_weight_grad(x, dy.clone());
        inputs.accumulate_gradient(layer, gradient.into_dispatch());
    }
}

/// Accumulates the gradient of the input at index [`X`], which has the type `dtype`.
pub(super) fn accumulate_input_gradient(
    backend: &dyn Backend,
    inputs: &mut dyn Inputs,
    dy: Tensor<2>,
    weight: Tensor<2>,
    dtype: DType,
) {
    if inputs.requires_grad(X) {
        let accumulated = (dtype == DType::F32)
            .then(|| inputs.take_gradient(X))
            .flatten();
        let epilogue = accumulated.map_or(Epilogue::Cast(dtype), |gradient| {
            Epilogue::AddResidual(Tensor::from_dispatch(gradient))
        });
        let dx = backend.compute_linear_data_grad(dy, weight, epilogue);
        inputs.accumulate_gradient(X, dx.into_dispatch());
    }
}

impl Ops {
    /// `x · weightᵀ + bias`, for `x` of `[rows, in]`, in fp32 or the compute dtype.
    pub fn linear(&self, x: Tensor<2>, layer: Affine<2>, precision: LinearPrecision) -> Tensor<2> {
        self.apply_linear(x, layer, precision, None)
    }

    /// fp32 `residual` plus the result of [`linear`](Self::linear), from operands in the compute
    /// dtype.
    pub fn add_linear(&self, x: Tensor<2>, layer: Affine<2>, residual: Tensor<2>) -> Tensor<2> {
        self.apply_linear(x, layer, LinearPrecision::Fp32Output, Some(residual))
    }

    fn apply_linear(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        precision: LinearPrecision,
        residual: Option<Tensor<2>>,
    ) -> Tensor<2> {
        let backend = self.backend.clone();
        let ((x, x_input), (layer, [weight_input, bias_input])) =
            (detach_input(x), detach_layer(layer));
        let (residual, residual_input) = residual.map(detach_input).unzip();
        let dtype = x.dtype();
        let x = match precision {
            LinearPrecision::Fp32 => x.cast(DType::F32),
            _ => backend.cast_to_compute_dtype(x),
        };
        let epilogue = match residual {
            Some(residual) => Epilogue::AddResidual(residual),
            None if precision == LinearPrecision::ComputeDtype => Epilogue::Cast(x.dtype()),
            None => Epilogue::Cast(DType::F32),
        };
        let y = backend.linear(x.clone(), layer.clone(), epilogue);
        let inputs = [x_input, residual_input.flatten(), weight_input, bias_input];
        self.tape.record(inputs, y, move |dy, inputs| {
            let (dz, bias_gradient) = if dy.dtype() == x.dtype() {
                (dy.clone(), None)
            } else {
                let identity = EpilogueGradient::Identity;
                let (dz, sums) = backend.backpropagate_epilogue(dy.clone(), identity, x.dtype());
                (dz, Some(sums))
            };
            accumulate_layer_gradients(&*backend, inputs, FIRST_LAYER, x, &dz, bias_gradient);
            inputs.accumulate_gradient(STREAM, dy.into_dispatch());
            accumulate_input_gradient(&*backend, inputs, dz, layer.weight, dtype);
        })
    }

    /// Convolution, bias, then the ReLU if requested. The result is fp32 if `has_fp32_output`.
    pub fn conv(
        &self,
        x: Tensor<4>,
        layer: Affine<4>,
        window: Window,
        relu: bool,
        has_fp32_output: bool,
    ) -> Tensor<4> {
        let backend = self.backend.clone();
        let ((x, x_input), (layer, [weight_input, bias_input])) =
            (detach_input(x), detach_layer(layer));
        let dtype = if has_fp32_output {
            DType::F32
        } else {
            backend.dtype()
        };
        let y = backend.conv_bias(x.clone(), layer.clone(), window, relu, dtype);
        let epilogue = match relu {
            true => EpilogueGradient::Relu(y.clone().flatten(0, 2)),
            false => EpilogueGradient::Identity,
        };
        let inputs = [x_input, weight_input, bias_input];
        self.tape.record(inputs, y, move |dy, inputs| {
            let dims = dy.dims();
            let (dy, bias) =
                backend.backpropagate_epilogue(dy.flatten(0, 2), epilogue, backend.dtype());
            inputs.accumulate_gradient(2, bias.into_dispatch());
            super::conv_backward(&*backend, inputs, x, layer.weight, dy.reshape(dims), window);
        })
    }
}
