//! Convolution and pooling on ATen's operations, in the type of the images.

use burn::tensor::Tensor;
use tch::Kind;

use super::bindings;
use super::convert::{
    RawTensor, to_i64_dims, to_kind, to_nchw, to_nhwc, to_owned_tensor, to_raw_integers,
    to_raw_tensor, wrap_raw_integers, wrap_raw_tensor,
};
use crate::{MaxPoolIndices, Window};

/// The type in which to convolve `input`, of shape `dims`: its own type, or fp32 as a fallback.
fn choose_compute_kind(input: &RawTensor, dims: [usize; 4], window: Window) -> Kind {
    // In libtorch 2.11, oneDNN's bf16 results are wrong if a strided convolution has an input
    // narrower than `size + stride`.
    let is_too_narrow = window.stride > 1 && dims[2] < window.size + window.stride;
    // Without oneDNN, ATen's CPU kernels would round each partial sum of a gradient to 16 bits.
    let has_onednn_kernel = input.kind() == Kind::BFloat16 && crate::cpu::has_bf16_instructions();
    if input.device().is_cuda() || (has_onednn_kernel && !is_too_narrow) {
        input.kind()
    } else {
        Kind::Float
    }
}

/// An uninitialized channels-last tensor, of which libtorch reads only the shape.
fn create_placeholder(dims: [usize; 4], template: &RawTensor) -> RawTensor {
    to_nchw(&RawTensor::empty(
        to_i64_dims(dims),
        (template.kind(), template.device()),
    ))
}

pub fn forward(x: Tensor<4>, weight: Tensor<4>, window: Window) -> RawTensor {
    let (stride, padding) = (
        to_i64_dims([window.stride; 2]),
        to_i64_dims([window.padding; 2]),
    );
    let (dims, x) = (x.dims(), to_raw_tensor(x));
    let compute_kind = choose_compute_kind(&x, dims, window);
    let [input, weight] =
        [&x, &to_raw_tensor(weight)].map(|tensor| to_nchw(tensor).to_kind(compute_kind));
    to_nhwc(&input.conv2d(&weight, None::<RawTensor>, stride, padding, [1, 1], 1)).to_kind(x.kind())
}

pub fn compute_data_grad(
    dy: Tensor<4>,
    weight: Tensor<4>,
    window: Window,
    dims: [usize; 4],
    accumulated_gradient: Option<Tensor<4>>,
) -> Tensor<4> {
    let (dtype, dy) = (dy.dtype(), to_raw_tensor(dy));
    let compute_kind = choose_compute_kind(&dy, dims, window);
    let [dy, weight] = [dy, to_raw_tensor(weight)].map(|tensor| tensor.to_kind(compute_kind));
    let compute_gradient = || {
        let x = create_placeholder(dims, &dy);
        let dx = bindings::conv_backward(&to_nchw(&dy), &x, &to_nchw(&weight), window, false);
        to_nhwc(&dx).to_kind(to_kind(dtype))
    };
    wrap_raw_tensor(match accumulated_gradient.map(to_owned_tensor) {
        // A pointwise convolution is a GEMM, which accumulates into the existing gradient.
        Some(sum) if window == Window::POINTWISE && compute_kind == sum.kind() => sum
            .flatten(0, 2)
            .addmm_(&dy.flatten(0, 2), &weight.flatten(1, 3))
            .view(to_i64_dims(dims)),
        Some(mut sum) => sum.g_add_(&compute_gradient()),
        None => compute_gradient(),
    })
}

pub fn compute_weight_grad(x: Tensor<4>, dy: Tensor<4>, window: Window) -> Tensor<4> {
    let (dims, output_count, x) = (x.dims(), dy.dims()[3], to_raw_tensor(x));
    let compute_kind = choose_compute_kind(&x, dims, window);
    let [dy, x] = [to_raw_tensor(dy), x].map(|image| to_nchw(&image).to_kind(compute_kind));
    // In libtorch 2.11, oneDNN overruns a buffer in a strided 1x1 convolution of few channels.
    let (x, window) = if (window.size, window.padding) == (1, 0) && !x.device().is_cuda() {
        let stride = window.stride as i64;
        let subsampled = x.slice(2, 0, None, stride).slice(3, 0, None, stride);
        (subsampled, Window::POINTWISE)
    } else {
        (x, window)
    };
    let weight = create_placeholder([output_count, window.size, window.size, dims[3]], &x);
    wrap_raw_tensor(to_nhwc(&bindings::conv_backward(
        &dy, &x, &weight, window, true,
    )))
}

pub fn max_pool(x: Tensor<4>, window: Window) -> (Tensor<4>, MaxPoolIndices) {
    let [size, stride, padding] =
        [window.size, window.stride, window.padding].map(|len| to_i64_dims([len; 2]));
    let (y, indices) =
        to_nchw(&to_raw_tensor(x)).max_pool2d_with_indices(size, stride, padding, [1, 1], false);
    (
        wrap_raw_tensor(to_nhwc(&y)),
        MaxPoolIndices(wrap_raw_integers::<4>(indices).into_dispatch()),
    )
}

pub fn compute_max_pool_grad(
    dy: Tensor<4>,
    dims: [usize; 4],
    indices: MaxPoolIndices,
    window: Window,
) -> Tensor<4> {
    let [size, stride, padding] =
        [window.size, window.stride, window.padding].map(|len| to_i64_dims([len; 2]));
    let indices = to_raw_integers::<4>(Tensor::from_dispatch(indices.0));
    let dy = to_raw_tensor(dy);
    wrap_raw_tensor(to_nhwc(
        &create_placeholder(dims, &dy).max_pool2d_with_indices_backward(
            &to_nchw(&dy),
            size,
            stride,
            padding,
            [1, 1],
            false,
            &indices,
        ),
    ))
}

pub fn mean_pool(x: Tensor<4>) -> Tensor<2> {
    wrap_raw_tensor(to_raw_tensor(x).mean_dim([1, 2].as_slice(), false, Kind::Float))
}
