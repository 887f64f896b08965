//! Which library call or fused kernel computes each operation.

use baton_fused::kernels::batch_norm;
use baton_fused::kernels::epilogue::{Activation, SavedActivation};
use baton_fused::kernels::image::{self, PoolWindow};
use burn::tensor::{DType, Int, Tensor};

use super::matrix::{read_matrix, read_raw, reshape_to_tensor, to_element, to_raw, to_tensor};
use super::norm::{self, read_parameters, read_relu_mask};
use super::{CudaBackend, attention, body, linear};
use crate::errors::unwrap_or_unwind;
use crate::libtorch::conv;
use crate::libtorch::convert::{
    multiply, to_raw_integers, to_raw_tensor, wrap_raw_integers, wrap_raw_tensor,
};
use crate::{
    Affine, Attention, AttentionBackward, BatchNormParameters, BatchStatistics, BranchEnd,
    BranchEndBackward, Epilogue, EpilogueGradient, FusedOutput, LayerNormBackward, MaxPoolIndices,
    Operations, PoseErrorInputs, ReluMask, RowBatchNormOptions, Standardization, Window, portable,
};

fn to_pool_window(
    Window {
        size,
        stride,
        padding,
    }: Window,
) -> PoolWindow {
    PoolWindow {
        size,
        stride,
        padding,
    }
}

impl Operations for CudaBackend {
    fn cast_weights(&self, weights: &Tensor<1>) -> Option<Tensor<1>> {
        (self.dtype != DType::F32).then(|| weights.clone().cast(self.dtype))
    }

    fn standardize(&self, pixels: Tensor<4, Int>, standardization: Standardization) -> Tensor<4> {
        let Standardization::Fixed { mean, std } = standardization else {
            return portable::standardize(pixels, standardization).cast(self.dtype);
        };
        let scale = std.map(|std| (255.0 * std).recip());
        let shift = std::array::from_fn(|channel| -mean[channel] / std[channel]);
        let (dims, pixels) = (pixels.dims(), read_raw(to_raw_integers(pixels)));
        let images = image::standardize(
            &self.launcher,
            &pixels,
            scale,
            shift,
            to_element(self.dtype),
        );
        reshape_to_tensor(&unwrap_or_unwind(images), dims)
    }

    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
        wrap_raw_tensor(conv::forward(x, weight, window))
    }

    fn conv_bias(
        &self,
        x: Tensor<4>,
        layer: Affine<4>,
        window: Window,
        relu: bool,
        dtype: DType,
    ) -> Tensor<4> {
        let z = conv::forward(x, layer.weight, window);
        let dims: [_; 4] = std::array::from_fn(|axis| z.size()[axis] as usize);
        let activation = if relu {
            Activation::Relu
        } else {
            Activation::Identity
        };
        linear::apply_epilogue(&self.launcher, z, layer.bias, activation, None, dtype).reshape(dims)
    }

    fn compute_conv_data_grad(
        &self,
        dy: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        dims: [usize; 4],
        accumulated_gradient: Option<Tensor<4>>,
    ) -> Tensor<4> {
        conv::compute_data_grad(dy, weight, window, dims, accumulated_gradient)
    }

    fn compute_conv_weight_grad(&self, x: Tensor<4>, dy: Tensor<4>, window: Window) -> Tensor<4> {
        conv::compute_weight_grad(x, dy, window)
    }

    fn compute_moments(&self, x: Tensor<4>) -> Tensor<2> {
        to_tensor(&unwrap_or_unwind(batch_norm::compute_moments(
            &self.launcher,
            &read_matrix(x),
        )))
    }

    fn merge_moments(&self, gathered: Tensor<2>) -> Tensor<2> {
        to_tensor(&unwrap_or_unwind(batch_norm::merge_moments(
            &self.launcher,
            &read_matrix(gathered),
        )))
    }

    fn batch_norm(
        &self,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        norm::apply_batch_norm(&self.launcher, x, parameters, residual, relu, false).0
    }

    fn apply_batch_norm_with_mask(
        &self,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        residual: Option<Tensor<4>>,
    ) -> (Tensor<4>, ReluMask) {
        let (y, mask) = norm::apply_batch_norm(&self.launcher, x, parameters, residual, true, true);
        (y, mask.expect("it was requested"))
    }

    fn compute_batch_norm_parameter_grads(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        mask: Option<&ReluMask>,
    ) -> (Tensor<4>, Tensor<2>) {
        let (dims, dy) = (dy.dims(), read_matrix(dy));
        let sums = unwrap_or_unwind(batch_norm::compute_parameter_gradients(
            &self.launcher,
            &dy,
            &read_matrix(x),
            &read_parameters(parameters),
            mask.map(read_relu_mask).as_ref(),
        ));
        (
            reshape_to_tensor(&dy, dims),
            reshape_to_tensor(&sums, [2, dims[3]]),
        )
    }

    fn compute_batch_norm_data_grad(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        mask: Option<&ReluMask>,
        sums: Tensor<2>,
        pixel_count: usize,
    ) -> [Tensor<4>; 2] {
        let (dims, dy) = (dy.dims(), read_matrix(dy));
        let (dx, residual) = unwrap_or_unwind(batch_norm::compute_input_gradient(
            &self.launcher,
            &dy,
            &read_matrix(x),
            &read_parameters(parameters),
            mask.map(read_relu_mask).as_ref(),
            mask.is_some_and(|mask| mask.has_residual),
            &read_matrix(sums),
            pixel_count,
        ));
        [dx, residual.unwrap_or(dy)].map(|gradient| reshape_to_tensor(&gradient, dims))
    }

    fn try_batch_norm_rows(
        &self,
        x: &Tensor<2>,
        weights: &[Tensor<1>; 2],
        options: &RowBatchNormOptions,
    ) -> Option<(FusedOutput<3>, BatchStatistics)> {
        Some(norm::apply_row_batch_norm(
            self.launcher.clone(),
            x,
            weights,
            options,
        ))
    }

    fn max_pool(&self, x: Tensor<4>, window: Window) -> (Tensor<4>, MaxPoolIndices) {
        let (dims, window) = (x.dims(), to_pool_window(window));
        let (y, indices) = unwrap_or_unwind(image::max_pool(
            &self.launcher,
            &read_matrix(x),
            dims,
            window,
        ));
        (
            reshape_to_tensor(&y, window.compute_output_dims(dims)),
            MaxPoolIndices(wrap_raw_integers::<2>(to_raw(&indices)).into_dispatch()),
        )
    }

    fn compute_max_pool_grad(
        &self,
        dy: Tensor<4>,
        dims: [usize; 4],
        indices: MaxPoolIndices,
        window: Window,
    ) -> Tensor<4> {
        let indices = read_raw(to_raw_integers(Tensor::<2, Int>::from_dispatch(indices.0)));
        let (dy, window) = (read_matrix(dy), to_pool_window(window));
        let dx = image::compute_max_pool_gradient(&self.launcher, &dy, &indices, dims, window);
        reshape_to_tensor(&unwrap_or_unwind(dx), dims)
    }

    fn mean_pool(&self, x: Tensor<4>) -> Tensor<2> {
        conv::mean_pool(x)
    }

    fn linear(&self, x: Tensor<2>, layer: Affine<2>, epilogue: Epilogue) -> Tensor<2> {
        linear::forward(&self.launcher, x, layer, epilogue)
    }

    /// The saved preactivation is the GEMM's output, without the bias.
    fn linear_gelu(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        saves_preactivation: bool,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        let (dtype, z) = (
            x.dtype(),
            multiply(&to_raw_tensor(x), to_raw_tensor(layer.weight).tr()),
        );
        let saved = saves_preactivation.then(|| wrap_raw_tensor(z.shallow_clone()));
        let y =
            linear::apply_epilogue(&self.launcher, z, layer.bias, Activation::Gelu, None, dtype);
        (y, saved)
    }

    fn backpropagate_epilogue(
        &self,
        dy: Tensor<2>,
        epilogue: EpilogueGradient,
        dtype: DType,
    ) -> (Tensor<2>, Tensor<1>) {
        let output = match epilogue {
            EpilogueGradient::Identity => None,
            EpilogueGradient::Relu(output) => Some(read_matrix(output.cast(dy.dtype()))),
        };
        let saved = output
            .as_ref()
            .map_or(SavedActivation::Identity, SavedActivation::Relu);
        linear::backpropagate_epilogue(&self.launcher, dy, saved, dtype)
    }

    fn compute_linear_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        epilogue: Epilogue,
    ) -> Tensor<2> {
        linear::multiply_with_epilogue(dy, to_raw_tensor(weight), epilogue)
    }

    fn compute_gelu_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        saved_preactivation: Tensor<2>,
        bias: Option<Tensor<1>>,
    ) -> (Tensor<2>, Tensor<1>) {
        let (dtype, dh) = (
            dy.dtype(),
            wrap_raw_tensor(multiply(&to_raw_tensor(dy), to_raw_tensor(weight))),
        );
        let (z, bias) = (read_matrix(saved_preactivation), bias.map(read_matrix));
        let saved = SavedActivation::Gelu(&z, bias.as_ref());
        linear::backpropagate_epilogue(&self.launcher, dh, saved, dtype)
    }

    fn compute_linear_weight_grad(&self, x: Tensor<2>, dy: Tensor<2>) -> Tensor<2> {
        wrap_raw_tensor(multiply(&to_raw_tensor(dy).tr(), to_raw_tensor(x)))
    }

    fn layer_norm(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        epsilon: f64,
        dtype: DType,
    ) -> (Tensor<2>, LayerNormBackward) {
        norm::apply_layer_norm(self.launcher.clone(), x, weights, epsilon, dtype)
    }

    fn end_branch(&self, inputs: BranchEnd) -> ([Tensor<2>; 2], BranchEndBackward) {
        norm::end_branch(self.launcher.clone(), inputs)
    }

    fn attention(&self, inputs: Attention) -> (Tensor<2>, AttentionBackward) {
        attention::attend(self, inputs)
    }

    fn try_convert_6d_rotations(&self, poses: &Tensor<2>) -> Option<FusedOutput<1>> {
        Some(body::convert_6d_rotations(self.launcher.clone(), poses))
    }

    fn try_skin_keypoints(
        &self,
        inputs: &[Tensor<2>; 3],
        parents: &Tensor<1>,
    ) -> Option<FusedOutput<3>> {
        Some(body::skin_keypoints(self.launcher.clone(), inputs, parents))
    }

    fn try_compute_pose_errors(
        &self,
        predictions: &[Tensor<2>; 4],
        inputs: &PoseErrorInputs,
    ) -> Option<FusedOutput<4>> {
        Some(body::compute_pose_errors(
            self.launcher.clone(),
            predictions,
            inputs,
        ))
    }
}
