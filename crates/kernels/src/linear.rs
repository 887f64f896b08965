//! GEMMs with a bias: their arguments, and the portable implementations of their epilogues.

use std::f32::consts::{FRAC_1_SQRT_2, TAU};

use burn::tensor::{DType, Tensor};

/// The tensors of a linear layer, or of a convolution with a bias.
#[derive(Debug, Clone)]
pub struct Affine<const D: usize> {
    /// `[out, in]` or `[out, height, width, in]`
    pub weight: Tensor<D>,
    /// fp32 `[out]`
    pub bias: Option<Tensor<1>>,
}

/// The operation that is applied to a GEMM's output.
#[expect(clippy::large_enum_variant, reason = "an argument, never stored")]
pub enum Epilogue {
    /// It is returned in this type: fp32, or that of the operands.
    Cast(DType),
    /// It is added to this fp32 tensor.
    AddResidual(Tensor<2>),
}

/// The epilogue between a GEMM and the output whose gradient is given.
#[expect(clippy::large_enum_variant, reason = "an argument, never stored")]
pub enum EpilogueGradient {
    /// Nothing but a bias, a cast or a residual.
    Identity,
    /// A ReLU with this output.
    Relu(Tensor<2>),
}

/// `x · weightᵀ + bias` in fp32, with the operands in the type of `x`.
pub(crate) fn apply_affine_fp32(x: Tensor<2>, layer: Affine<2>) -> Tensor<2> {
    let dtype = x.dtype();
    add_bias(
        crate::portable::matmul_in_dtype(x, layer.weight.t(), dtype),
        layer.bias,
    )
}

pub(crate) fn add_bias<const D: usize>(y: Tensor<D>, bias: Option<Tensor<1>>) -> Tensor<D> {
    match bias {
        Some(bias) => y.cast(DType::F32) + bias.unsqueeze(),
        None => y,
    }
}

pub(crate) fn apply_epilogue(y: Tensor<2>, epilogue: Epilogue) -> Tensor<2> {
    match epilogue {
        Epilogue::Cast(dtype) => y.cast(dtype),
        Epilogue::AddResidual(residual) => residual + y.cast(DType::F32),
    }
}

pub(crate) fn backpropagate_epilogue(
    dy: Tensor<2>,
    epilogue: EpilogueGradient,
    dtype: DType,
) -> (Tensor<2>, Tensor<1>) {
    let dy = match epilogue {
        EpilogueGradient::Identity => dy,
        EpilogueGradient::Relu(y) => dy.mask_fill(y.lower_equal_elem(0.0), 0.0),
    };
    let sums = dy.clone().cast(DType::F32).sum_dim(0).squeeze_dim(0);
    (dy.cast(dtype), sums)
}

/// The derivative of GELU at `z`, in fp32.
pub(crate) fn compute_gelu_derivative(z: Tensor<2>) -> Tensor<2> {
    let z = z.cast(DType::F32);
    let density = (z.clone().square() * -0.5).exp() / TAU.sqrt();
    ((z.clone() * FRAC_1_SQRT_2).erf() + 1.0) * 0.5 + z * density
}
