//! The calls of the batch norm and layer norm kernels.

use std::sync::Arc;

use baton_fused::Launcher;
use baton_fused::kernels::{batch_norm, layer_norm, row_batch_norm};
use burn::tensor::{DType, Int, Tensor};

use super::matrix::{
    read_matrix, read_raw, read_strided_matrix, reshape_to_tensor, split_row, take_matrix,
    to_element, to_raw, to_tensor,
};
use crate::errors::unwrap_or_unwind;
use crate::libtorch::convert::{multiply, to_raw_integers, to_raw_tensor, wrap_raw_integers};
use crate::{
    BATCH_NORM_EPSILON, BatchNormParameters, BatchStatistics, BranchEnd, BranchEndBackward,
    BranchEndGradients, DropPathMask, FusedOutput, LayerNormBackward, ReluMask,
    RowBatchNormOptions,
};

pub fn read_parameters(parameters: &BatchNormParameters) -> batch_norm::Parameters {
    batch_norm::Parameters {
        moments: read_matrix(parameters.moments.clone()),
        gamma: read_matrix(parameters.gamma.clone()),
        beta: read_matrix(parameters.beta.clone()),
        epsilon: BATCH_NORM_EPSILON,
    }
}

pub fn read_relu_mask(mask: &ReluMask) -> baton_fused::Matrix {
    read_raw(to_raw_integers(Tensor::<2, Int>::from_dispatch(
        mask.values.clone(),
    )))
}

/// Returns a mask if both `has_relu` and `saves_mask`.
pub fn apply_batch_norm(
    launcher: &Launcher,
    x: Tensor<4>,
    parameters: &BatchNormParameters,
    residual: Option<Tensor<4>>,
    has_relu: bool,
    saves_mask: bool,
) -> (Tensor<4>, Option<ReluMask>) {
    let (dims, residual) = (x.dims(), residual.map(read_matrix));
    let (y, mask) = unwrap_or_unwind(batch_norm::forward(
        launcher,
        &read_matrix(x),
        &read_parameters(parameters),
        residual.as_ref(),
        has_relu,
        saves_mask,
    ));
    let mask = mask.map(|bits| ReluMask {
        values: wrap_raw_integers::<2>(to_raw(&bits)).into_dispatch(),
        has_residual: residual.is_some(),
    });
    (reshape_to_tensor(&y, dims), mask)
}

pub fn apply_row_batch_norm(
    launcher: Arc<Launcher>,
    x: &Tensor<2>,
    weights: &[Tensor<1>; 2],
    options: &RowBatchNormOptions,
) -> (FusedOutput<3>, BatchStatistics) {
    let [gamma, beta] = weights.clone().map(read_matrix);
    let inputs = row_batch_norm::RowBatchNormInputs {
        values: read_matrix(x.clone()),
        gamma,
        beta,
        row_mask: options.row_mask.clone().map(read_matrix),
        dropout: options.dropout.clone().map(read_strided_matrix),
        has_relu: options.relu,
        epsilon: BATCH_NORM_EPSILON,
    };
    let (output, saved) = unwrap_or_unwind(row_batch_norm::forward(&launcher, &inputs));
    let is_valid = reshape_to_tensor(&saved.row_count, [2]).narrow(0, 1, 1);
    let statistics = BatchStatistics {
        moments: to_tensor(&saved.unbiased_moments),
        correction: 1.0,
        is_valid: inputs.row_mask.is_some().then_some(is_valid),
    };
    let backward = move |dy| {
        let gradients = row_batch_norm::backward(&launcher, &inputs, &saved, &read_matrix(dy));
        unwrap_or_unwind(gradients).each_ref().map(to_tensor)
    };
    let fused = FusedOutput {
        output: to_tensor(&output),
        backward: Box::new(backward),
    };
    (fused, statistics)
}

fn read_sample_slots(mask: DropPathMask) -> layer_norm::SampleSlots {
    layer_norm::SampleSlots {
        slots: read_matrix(mask.slots),
        scales: read_matrix(mask.scales),
    }
}

fn read_layer_norm(
    weights: [Tensor<1>; 2],
    epsilon: f64,
    dtype: DType,
    mask: Option<DropPathMask>,
) -> layer_norm::LayerNormParameters {
    let [gamma, beta] = weights.map(read_matrix);
    layer_norm::LayerNormParameters {
        gamma,
        beta,
        epsilon: epsilon as f32,
        element: to_element(dtype),
        samples: mask.map(read_sample_slots),
    }
}

pub fn apply_layer_norm(
    launcher: Arc<Launcher>,
    x: Tensor<2>,
    weights: [Tensor<1>; 2],
    epsilon: f64,
    dtype: DType,
) -> (Tensor<2>, LayerNormBackward) {
    let norm = read_layer_norm(weights, epsilon, dtype, None);
    let (normalized, saved) =
        unwrap_or_unwind(layer_norm::forward(&launcher, &read_matrix(x), None, &norm));
    let backward = move |dy, accumulated_gradient: Option<Tensor<2>>| {
        let (dy, accumulated) = (read_matrix(dy), accumulated_gradient.map(take_matrix));
        let gradients = layer_norm::backward(&launcher, &dy, accumulated, &saved, None, &norm);
        let gradients = unwrap_or_unwind(gradients);
        let [gamma, beta, _] = split_row(gradients.parameters);
        (to_tensor(&gradients.stream), [gamma, beta])
    };
    (to_tensor(&normalized), Box::new(backward))
}

pub fn end_branch(
    launcher: Arc<Launcher>,
    inputs: BranchEnd,
) -> ([Tensor<2>; 2], BranchEndBackward) {
    let BranchEnd {
        x,
        layer,
        layer_scale,
        mask,
        stream,
        norm,
    } = inputs;
    let dtype = norm.get_output_dtype(x.dtype());
    let norm = read_layer_norm(norm.weights, norm.epsilon, dtype, norm.mask);
    let output = read_raw(multiply(
        &to_raw_tensor(x),
        to_raw_tensor(layer.weight).tr(),
    ));
    let branch = layer_norm::Branch {
        element: output.element(),
        bias: layer.bias.map(read_matrix),
        layer_scale: layer_scale.map(|scale| read_matrix(scale.gamma)),
        samples: mask.map(read_sample_slots),
    };
    let outputs = layer_norm::forward(
        &launcher,
        &read_matrix(stream),
        Some((&branch, &output)),
        &norm,
    );
    let (normalized, saved) = unwrap_or_unwind(outputs);
    let outputs = [&saved.stream, &normalized].map(to_tensor);
    let backward: BranchEndBackward = Box::new(move |_, dy, accumulated_gradient| {
        let (dy, accumulated) = (read_matrix(dy), accumulated_gradient.map(take_matrix));
        let gradients =
            layer_norm::backward(&launcher, &dy, accumulated, &saved, Some(&branch), &norm);
        let gradients = unwrap_or_unwind(gradients);
        let ([gamma, beta, bias], layer_scale) = match branch.layer_scale {
            Some(_) => {
                let [gamma, beta, bias, layer_scale] = split_row(gradients.parameters);
                ([gamma, beta, bias], Some(layer_scale))
            }
            None => (split_row(gradients.parameters), None),
        };
        BranchEndGradients {
            stream: to_tensor(&gradients.stream),
            branch: to_tensor(&gradients.branch.expect("there is a branch")),
            bias,
            layer_scale,
            norm_weights: [gamma, beta],
        }
    });
    (outputs, backward)
}
