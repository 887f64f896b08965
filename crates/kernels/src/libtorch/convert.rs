//! From Burn's tensors to libtorch's and back, and the ATen calls that both backends share.

use std::ops::Range;

use burn::backend::LibTorch;
use burn::backend::libtorch::TchTensor;
use burn::tensor::{DType, Int, Tensor};
use tch::Kind;

use crate::Affine;

pub type RawTensor = tch::Tensor;

pub fn to_i64_dims<const D: usize>(dims: [usize; D]) -> [i64; D] {
    dims.map(|len| len as i64)
}

pub fn to_kind(dtype: DType) -> Kind {
    match dtype {
        DType::BF16 => Kind::BFloat16,
        DType::F16 => Kind::Half,
        _ => Kind::Float,
    }
}

pub fn into_primitive<const D: usize>(tensor: Tensor<D>) -> TchTensor {
    tensor
        .try_into_primitive::<LibTorch>()
        .expect("libtorch kernels get untracked libtorch tensors")
}

/// The tensor, for reading.
pub fn to_raw_tensor<const D: usize>(tensor: Tensor<D>) -> RawTensor {
    into_primitive(tensor).tensor
}

/// The tensor for writing, copied first if another one shares its memory.
pub fn to_owned_tensor<const D: usize>(tensor: Tensor<D>) -> RawTensor {
    let tensor = into_primitive(tensor);
    if tensor.can_mut() && tensor.tensor.is_contiguous() {
        return tensor.tensor;
    }
    let mut copy = RawTensor::empty(
        tensor.tensor.size(),
        (tensor.tensor.kind(), tensor.tensor.device()),
    );
    copy.copy_(&tensor.tensor);
    copy
}

/// Burn may write to the result in place, so `tensor` must share its memory with no Burn
/// tensor.
pub fn wrap_raw_tensor<const D: usize>(tensor: RawTensor) -> Tensor<D> {
    Tensor::from_primitive::<LibTorch>(TchTensor::new(tensor))
}

pub fn wrap_raw_integers<const D: usize>(tensor: RawTensor) -> Tensor<D, Int> {
    Tensor::from_primitive::<LibTorch>(TchTensor::new(tensor))
}

pub fn to_raw_integers<const D: usize>(tensor: Tensor<D, Int>) -> RawTensor {
    tensor
        .try_into_primitive::<LibTorch>()
        .expect("uploaded by this backend")
        .tensor
}

/// An image or a convolution's weight in libtorch's order of axes. Its memory stays channels last.
pub fn to_nchw(tensor: &RawTensor) -> RawTensor {
    tensor.contiguous().permute([0, 3, 1, 2])
}

/// The inverse of [`to_nchw`].
pub fn to_nhwc(tensor: &RawTensor) -> RawTensor {
    tensor.permute([0, 2, 3, 1]).contiguous()
}

pub fn upload_pixels(pixels: &[u8], dims: [usize; 4], device: tch::Device) -> Tensor<4, Int> {
    wrap_raw_integers(
        RawTensor::from_slice(pixels)
            .view(to_i64_dims(dims))
            .to(device),
    )
}

/// A view of `range` of a flat buffer.
pub fn slice_flat(buffer: &RawTensor, range: &Range<usize>) -> RawTensor {
    buffer.narrow(0, range.start as i64, range.len() as i64)
}

/// `left · right`, in the type of `left`.
pub fn multiply(left: &RawTensor, right: RawTensor) -> RawTensor {
    left.mm(&right.to_kind(left.kind()))
}

/// `x · weightᵀ + bias`, in the type of `x`. The GEMM adds the bias.
pub fn apply_affine(x: Tensor<2>, layer: Affine<2>) -> RawTensor {
    let (x, weight) = (to_raw_tensor(x), to_raw_tensor(layer.weight).tr());
    match layer.bias {
        Some(bias) => (to_raw_tensor(bias).to_kind(x.kind())).addmm(&x, &weight.to_kind(x.kind())),
        None => multiply(&x, weight),
    }
}
