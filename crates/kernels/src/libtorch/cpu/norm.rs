//! Batch norm and layer norm on ATen's CPU kernels.

use burn::tensor::{DType, Tensor};
use tch::Kind;

use crate::libtorch::bindings;
use crate::libtorch::convert::{
    RawTensor, to_kind, to_nchw, to_nhwc, to_owned_tensor, to_raw_tensor, wrap_raw_tensor,
};
use crate::{BATCH_NORM_EPSILON, BatchNormParameters, LayerNormBackward, ReluMask};

const EPSILON: f64 = BATCH_NORM_EPSILON as f64;

pub fn compute_moments(x: Tensor<4>) -> Tensor<2> {
    // With fp32 running statistics, ATen computes and returns fp32 for a bf16 input too.
    let running = RawTensor::zeros([2, x.dims()[3] as i64], (Kind::Float, tch::Device::Cpu));
    let (mean, variance) = to_nchw(&to_raw_tensor(x)).batch_norm_update_stats(
        Some(running.get(0)),
        Some(running.get(1)),
        0.0,
    );
    wrap_raw_tensor(RawTensor::stack(&[mean, variance], 0))
}

/// `(x - mean) / sqrt(variance + EPSILON) * scale + shift`, by the moments of `parameters`.
fn normalize(
    x: Tensor<4>,
    parameters: &BatchNormParameters,
    scale: RawTensor,
    shift: RawTensor,
) -> RawTensor {
    let moments = to_raw_tensor(parameters.moments.clone());
    let [mean, variance] = [0, 1].map(|row| Some(moments.get(row)));
    let (y, ..) = to_nchw(&to_raw_tensor(x)).native_batch_norm(
        Some(scale),
        Some(shift),
        mean,
        variance,
        false,
        0.0,
        EPSILON,
    );
    to_nhwc(&y)
}

pub fn apply_batch_norm(
    x: Tensor<4>,
    parameters: &BatchNormParameters,
    residual: Option<Tensor<4>>,
    relu: bool,
) -> Tensor<4> {
    let [gamma, beta] =
        [&parameters.gamma, &parameters.beta].map(|vector| to_raw_tensor(vector.clone()));
    let mut y = normalize(x, parameters, gamma, beta);
    if let Some(residual) = residual {
        y += to_raw_tensor(residual);
    }
    wrap_raw_tensor(if relu { y.relu_() } else { y })
}

fn compute_inverse_std(parameters: &BatchNormParameters) -> RawTensor {
    (to_raw_tensor(parameters.moments.clone()).get(1) + EPSILON).rsqrt()
}

pub fn compute_parameter_gradients(
    mut dy: Tensor<4>,
    x: Tensor<4>,
    parameters: &BatchNormParameters,
    mask: Option<&ReluMask>,
) -> (Tensor<4>, Tensor<2>) {
    if let Some(mask) = mask {
        let (output, unmasked) = (
            Tensor::<4>::from_dispatch(mask.values.clone()),
            to_owned_tensor(dy),
        );
        dy = wrap_raw_tensor(
            to_raw_tensor(output).threshold_backward_grad_input(&unmasked, &unmasked, 0),
        );
    }
    let [_, gamma_gradient, beta_gradient] = bindings::compute_batch_norm_parameter_gradients([
        &to_nchw(&to_raw_tensor(dy.clone())),
        &to_nchw(&to_raw_tensor(x)),
        &to_raw_tensor(parameters.gamma.clone()),
        &to_raw_tensor(parameters.moments.clone()).get(0),
        &compute_inverse_std(parameters),
    ]);
    (
        dy,
        wrap_raw_tensor(RawTensor::stack(&[beta_gradient, gamma_gradient], 0)),
    )
}

/// `means` are the gradients of beta and gamma, divided by the pixel count.
pub fn compute_input_gradient(
    dy: Tensor<4>,
    x: Tensor<4>,
    parameters: &BatchNormParameters,
    means: Tensor<2>,
) -> Tensor<4> {
    let scale = to_raw_tensor(parameters.gamma.clone()) * compute_inverse_std(parameters);
    let factors = to_raw_tensor(means) * -&scale;
    let mut dx = normalize(x, parameters, factors.get(1), factors.get(0));
    wrap_raw_tensor(dx.addcmul_(&to_raw_tensor(dy), &scale.to_kind(dx.kind())))
}

pub fn apply_layer_norm(
    x: Tensor<2>,
    weights: [Tensor<1>; 2],
    epsilon: f64,
    dtype: DType,
) -> (Tensor<2>, LayerNormBackward) {
    // While Burn's own handles live, Burn does not reuse the memory.
    let read_inputs = move || (to_raw_tensor(x.clone()), weights.clone().map(to_raw_tensor));
    let (x, [gamma, beta]) = read_inputs();
    let (y, mean, inverse_std) =
        x.native_layer_norm(gamma.size(), Some(gamma), Some(beta), epsilon);
    let backward = move |dy, accumulated_gradient: Option<Tensor<2>>| {
        let ((x, [gamma, beta]), dy) = (read_inputs(), to_raw_tensor(dy).to_kind(Kind::Float));
        let [mut dx, gamma_gradient, beta_gradient] =
            bindings::layer_norm_backward([&dy, &x, &mean, &inverse_std, &gamma, &beta]);
        if let Some(gradient) = accumulated_gradient {
            dx += to_raw_tensor(gradient);
        }
        (
            wrap_raw_tensor(dx),
            [
                wrap_raw_tensor(gamma_gradient),
                wrap_raw_tensor(beta_gradient),
            ],
        )
    };
    (
        wrap_raw_tensor(y.to_kind(to_kind(dtype))),
        Box::new(backward),
    )
}
