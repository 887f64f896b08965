//! Every kernel in ordinary Burn operations: the reference in tests, and the fallback.

mod optimizer;

use baton_collective::Collective;
use burn::tensor::ops::{ConvOptions, ConvTransposeOptions, MaxPoolOptions};
use burn::tensor::{DType, Device, Int, Tensor, TensorData, activation, module};

use crate::errors::unwrap_or_unwind;
use crate::{
    BATCH_NORM_EPSILON, BatchNormParameters, IMAGE_EPSILON, MaxPoolIndices, ReluMask,
    Standardization, Window, create_tensor, read_values,
};
pub use optimizer::update_weights;

const TO_NCHW: [usize; 4] = [0, 3, 1, 2];
const TO_NHWC: [usize; 4] = [0, 2, 3, 1];

pub fn add_optional<const D: usize>(value: Tensor<D>, addend: Option<Tensor<D>>) -> Tensor<D> {
    match addend {
        Some(addend) => addend + value,
        None => value,
    }
}

pub fn reduce_on_host(group: &dyn Collective, values: &mut [f32], as_bf16: bool) {
    unwrap_or_unwind(if as_bf16 {
        group.all_reduce_bf16(values)
    } else {
        group.all_reduce(values)
    });
}

pub fn all_reduce(group: &dyn Collective, flat: Tensor<1>, as_bf16: bool) -> Tensor<1> {
    let (dims, device, mut sum) = (flat.dims(), flat.device(), read_values(flat));
    reduce_on_host(group, &mut sum, as_bf16);
    create_tensor(sum, dims, &device)
}

pub fn all_gather(group: &dyn Collective, flat: Tensor<1>) -> Tensor<2> {
    let (dims, device) = ([group.world_size(), flat.dims()[0]], flat.device());
    let bytes = unwrap_or_unwind(group.all_gather(bytemuck::cast_slice(&read_values(flat))));
    let data = TensorData::from_bytes_vec(bytes, dims, DType::F32);
    Tensor::from_data(data, (&device, DType::F32))
}

/// A scalar that is created on the device. `Tensor::full` would copy it from the host, which a CUDA
/// graph cannot replay.
pub fn create_scalar<const D: usize>(value: f32, device: &Device) -> Tensor<D> {
    Tensor::ones([1; D], device) * value
}

/// `[1, 1, 1, 3]`
pub fn create_channel_vector(values: [f32; 3], device: &Device) -> Tensor<4> {
    Tensor::cat(values.map(|value| create_scalar(value, device)).into(), 3)
}

pub fn standardize(pixels: Tensor<4, Int>, standardization: Standardization) -> Tensor<4> {
    let x = pixels.cast(burn::tensor::FloatDType::F32) / 255.0;
    match standardization {
        Standardization::Fixed { mean, std } => {
            let [mean, std] = [mean, std].map(|values| create_channel_vector(values, &x.device()));
            (x - mean) / std
        }
        Standardization::PerImage => {
            let centered = x.clone() - x.mean_dims(&[1, 2]);
            let std = centered.clone().square().mean_dims(&[1, 2]).sqrt();
            centered / (std + IMAGE_EPSILON)
        }
    }
}

fn build_conv_options(window: Window) -> ConvOptions<2> {
    ConvOptions::new([window.stride; 2], [window.padding; 2], [1; 2], 1)
}

pub fn conv(x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
    let weight = weight.cast(x.dtype()).permute(TO_NCHW);
    module::conv2d(x.permute(TO_NCHW), weight, None, build_conv_options(window)).permute(TO_NHWC)
}

pub fn compute_conv_data_grad(
    dy: Tensor<4>,
    weight: Tensor<4>,
    window: Window,
    dims: [usize; 4],
) -> Tensor<4> {
    let output_padding =
        [dims[1], dims[2]].map(|side| (side + 2 * window.padding - window.size) % window.stride);
    let options = ConvTransposeOptions::new(
        [window.stride; 2],
        [window.padding; 2],
        output_padding,
        [1; 2],
        1,
    );
    let weight = weight.cast(dy.dtype()).permute(TO_NCHW);
    module::conv_transpose2d(dy.permute(TO_NCHW), weight, None, options).permute(TO_NHWC)
}

pub fn compute_conv_weight_grad(x: Tensor<4>, dy: Tensor<4>, window: Window) -> Tensor<4> {
    let dims = [dy.dims()[3], x.dims()[3], window.size, window.size];
    let weight_placeholder = Tensor::empty(dims, (&x.device(), x.dtype()));
    module::conv2d_weight_backward(
        x.permute(TO_NCHW),
        weight_placeholder,
        dy.permute(TO_NCHW),
        build_conv_options(window),
    )
    .permute(TO_NHWC)
    .cast(DType::F32)
}

/// An image as fp32 `[pixels, channels]`.
fn flatten_pixels(x: Tensor<4>) -> Tensor<2> {
    x.cast(DType::F32).flatten(0, 2)
}

pub fn compute_moments(x: Tensor<4>) -> Tensor<2> {
    let (variance, mean) = flatten_pixels(x).var_mean_bias(0);
    Tensor::cat(vec![mean, variance], 0)
}

/// Avoids `E[x²] - E[x]²`, which suffers from cancellation.
pub fn merge_moments(gathered: Tensor<2>) -> Tensor<2> {
    let channels = gathered.dims()[1] / 2;
    let [means, variances, weights] = [(0, channels), (channels, channels), (2 * channels, 1)]
        .map(|(start, len)| gathered.clone().narrow(1, start, len));
    let mean = (means.clone() * weights.clone()).sum_dim(0);
    let variance = ((variances + (means - mean.clone()).square()) * weights).sum_dim(0);
    Tensor::cat(vec![mean, variance], 0)
}

fn compute_inverse_std(norm: &BatchNormParameters) -> Tensor<2> {
    (norm.moments.clone().narrow(0, 1, 1) + BATCH_NORM_EPSILON)
        .sqrt()
        .recip()
}

fn normalize_pixels(x: Tensor<4>, norm: &BatchNormParameters) -> Tensor<2> {
    (flatten_pixels(x) - norm.moments.clone().narrow(0, 0, 1)) * compute_inverse_std(norm)
}

pub fn batch_norm(
    x: Tensor<4>,
    norm: &BatchNormParameters,
    residual: Option<Tensor<4>>,
    relu: bool,
) -> Tensor<4> {
    let (dims, dtype) = (x.dims(), x.dtype());
    let y =
        normalize_pixels(x, norm) * norm.gamma.clone().unsqueeze() + norm.beta.clone().unsqueeze();
    let y = add_optional(y, residual.map(flatten_pixels));
    let y = if relu { activation::relu(y) } else { y };
    y.reshape(dims).cast(dtype)
}

pub fn compute_batch_norm_parameter_grads(
    dy: Tensor<4>,
    x: Tensor<4>,
    norm: &BatchNormParameters,
    mask: Option<&ReluMask>,
) -> (Tensor<4>, Tensor<2>) {
    let dy = match mask.map(|mask| Tensor::<4>::from_dispatch(mask.values.clone())) {
        Some(output) => dy.mask_fill(output.lower_equal_elem(0.0), 0.0),
        None => dy,
    };
    let flat = flatten_pixels(dy.clone());
    let sums = vec![
        flat.clone().sum_dim(0),
        (flat * normalize_pixels(x, norm)).sum_dim(0),
    ];
    (dy, Tensor::cat(sums, 0))
}

pub fn compute_batch_norm_data_grad(
    dy: Tensor<4>,
    x: Tensor<4>,
    norm: &BatchNormParameters,
    sums: Tensor<2>,
    count: usize,
) -> Tensor<4> {
    let (dims, dtype) = (x.dims(), x.dtype());
    let means = sums / count as f32;
    let centered = flatten_pixels(dy)
        - means.clone().narrow(0, 0, 1)
        - normalize_pixels(x, norm) * means.narrow(0, 1, 1);
    (centered * (compute_inverse_std(norm) * norm.gamma.clone().unsqueeze()))
        .reshape(dims)
        .cast(dtype)
}

pub fn max_pool(x: Tensor<4>, window: Window) -> (Tensor<4>, MaxPoolIndices) {
    let mut options = MaxPoolOptions::new([window.size; 2]);
    options.stride = [window.stride; 2];
    options.padding = [(window.padding, window.padding); 2];
    let (y, indices) = module::max_pool2d_with_indices(x.permute(TO_NCHW), options);
    (y.permute(TO_NHWC), MaxPoolIndices(indices.into_dispatch()))
}

pub fn compute_max_pool_grad(
    dy: Tensor<4>,
    dims: [usize; 4],
    indices: MaxPoolIndices,
    window: Window,
) -> Tensor<4> {
    let Window {
        size,
        stride,
        padding,
    } = window;
    // Only its shape is read.
    let x = Tensor::<4>::empty(dims, (&dy.device(), dy.dtype()));
    let (x, dy) = (x.permute(TO_NCHW), dy.permute(TO_NCHW));
    module::max_pool2d_with_indices_backward(
        x,
        [size; 2],
        [stride; 2],
        [padding; 2],
        [1; 2],
        false,
        dy,
        Tensor::from_dispatch(indices.0),
    )
    .permute(TO_NHWC)
}

pub fn mean_pool(x: Tensor<4>) -> Tensor<2> {
    x.cast(DType::F32)
        .flatten::<3>(1, 2)
        .mean_dim(1)
        .squeeze_dim(1)
}

pub fn compute_mean_pool_grad(dy: Tensor<2>, dims: [usize; 4], dtype: DType) -> Tensor<4> {
    let [batch_size, height, width, channels] = dims;
    (dy / (height * width) as f32)
        .cast(dtype)
        .reshape([batch_size, 1, 1, channels])
        .expand(dims)
}

/// The fp32 matrix product of `left` and `right`, which are first cast to `dtype`.
pub fn matmul_in_dtype<const D: usize>(
    left: Tensor<D>,
    right: Tensor<D>,
    dtype: DType,
) -> Tensor<D> {
    left.cast(dtype).matmul(right.cast(dtype)).cast(DType::F32)
}

/// Joins one or more `parts`. A single one is not copied.
pub fn concatenate(parts: Vec<Tensor<1>>) -> Tensor<1> {
    <[_; 1]>::try_from(parts).map_or_else(|parts| Tensor::cat(parts, 0), |[single]| single)
}
