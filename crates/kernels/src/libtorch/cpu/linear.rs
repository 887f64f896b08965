//! Linear layers on ATen's CPU kernels, in the type of their input.

use burn::tensor::{DType, Tensor};

use crate::libtorch::convert::{apply_affine, multiply, to_raw_tensor, wrap_raw_tensor};
use crate::linear::{apply_affine_fp32, apply_epilogue};
use crate::{Affine, Epilogue};

pub fn forward(x: Tensor<2>, layer: Affine<2>, epilogue: Epilogue) -> Tensor<2> {
    match epilogue {
        // The cast takes a pass anyway, in which the bias is added in fp32.
        Epilogue::Cast(DType::F32) if x.dtype() != DType::F32 => apply_affine_fp32(x, layer),
        epilogue => apply_epilogue(wrap_raw_tensor(apply_affine(x, layer)), epilogue),
    }
}

pub fn gelu(
    x: Tensor<2>,
    layer: Affine<2>,
    saves_preactivation: bool,
) -> (Tensor<2>, Option<Tensor<2>>) {
    let z = apply_affine(x, layer);
    (
        wrap_raw_tensor(z.gelu("none")),
        saves_preactivation.then(|| wrap_raw_tensor(z)),
    )
}

pub fn compute_gelu_data_grad(dy: Tensor<2>, weight: Tensor<2>, z: Tensor<2>) -> Tensor<2> {
    let dh = multiply(&to_raw_tensor(dy), to_raw_tensor(weight));
    wrap_raw_tensor(to_raw_tensor(z).gelu_backward_grad_input(&dh, &dh, "none"))
}
