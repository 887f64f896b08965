//! Linear layers: cuBLAS, then one fused kernel for whatever follows the GEMM.

use baton_fused::Launcher;
use baton_fused::kernels::epilogue::{self, Activation, SavedActivation};
use burn::tensor::{DType, Tensor};
use tch::Kind;

use super::matrix::{read_matrix, read_raw, split_row, to_element, to_tensor};
use crate::errors::unwrap_or_unwind;
use crate::libtorch::bindings;
use crate::libtorch::convert::{
    RawTensor, apply_affine, multiply, to_owned_tensor, to_raw_tensor, wrap_raw_tensor,
};
use crate::{Affine, Epilogue};

/// Writes `left · right` to fp32 `output`, or adds it if `accumulates`. The operands have `left`'s
/// type.
pub fn multiply_into(output: &RawTensor, left: &RawTensor, right: RawTensor, accumulates: bool) {
    let right = right.to_kind(left.kind());
    match output.device().is_cuda() {
        true => bindings::multiply_into(output, left, &right, accumulates),
        // ATen's CPU GEMM has one type for operands and output.
        false => {
            let [left, right] = [left, &right].map(|operand| operand.to_kind(Kind::Float));
            bindings::multiply_into(output, &left, &right, accumulates)
        }
    }
}

/// `left · right`, with `epilogue` applied by the GEMM itself.
pub fn multiply_with_epilogue(left: Tensor<2>, right: RawTensor, epilogue: Epilogue) -> Tensor<2> {
    let (dtype, left) = (left.dtype(), to_raw_tensor(left));
    let (output, accumulates) = match epilogue {
        Epilogue::Cast(output_dtype) if output_dtype == dtype => {
            return wrap_raw_tensor(multiply(&left, right));
        }
        Epilogue::Cast(_) => {
            let dims = [left.size()[0], right.size()[1]];
            (RawTensor::empty(dims, (Kind::Float, left.device())), false)
        }
        Epilogue::AddResidual(residual) => (to_owned_tensor(residual), true),
    };
    multiply_into(&output, &left, right, accumulates);
    wrap_raw_tensor(output)
}

/// `activation(z + bias) + residual`, as `dtype`.
pub fn apply_epilogue(
    launcher: &Launcher,
    z: RawTensor,
    bias: Option<Tensor<1>>,
    activation: Activation,
    residual: Option<Tensor<2>>,
    dtype: DType,
) -> Tensor<2> {
    let (bias, residual) = (bias.map(read_matrix), residual.map(read_matrix));
    to_tensor(&unwrap_or_unwind(epilogue::forward(
        launcher,
        &read_raw(z),
        bias.as_ref(),
        activation,
        residual.as_ref(),
        to_element(dtype),
    )))
}

pub fn forward(
    launcher: &Launcher,
    x: Tensor<2>,
    layer: Affine<2>,
    epilogue: Epilogue,
) -> Tensor<2> {
    let (residual, dtype) = match epilogue {
        Epilogue::Cast(dtype) if dtype == x.dtype() => {
            return wrap_raw_tensor(apply_affine(x, layer));
        }
        Epilogue::Cast(_) if layer.bias.is_none() => {
            return multiply_with_epilogue(x, to_raw_tensor(layer.weight).tr(), epilogue);
        }
        Epilogue::Cast(dtype) => (None, dtype),
        Epilogue::AddResidual(residual) => (Some(residual), DType::F32),
    };
    let z = multiply(&to_raw_tensor(x), to_raw_tensor(layer.weight).tr());
    apply_epilogue(
        launcher,
        z,
        layer.bias,
        Activation::Identity,
        residual,
        dtype,
    )
}

/// Returns the gradient of the GEMM's output as `dtype`, and that of its bias.
pub fn backpropagate_epilogue(
    launcher: &Launcher,
    dy: Tensor<2>,
    saved: SavedActivation,
    dtype: DType,
) -> (Tensor<2>, Tensor<1>) {
    let dy = read_matrix(dy);
    let (dz, sums) = unwrap_or_unwind(epilogue::backward(launcher, &dy, saved, to_element(dtype)));
    let [bias_gradient] = split_row(sums);
    (to_tensor(&dz.unwrap_or(dy)), bias_gradient)
}
