//! The forward and gradient computations that models are made of.

use burn::tensor::{DType, Int, Tensor, activation};

use super::DeviceContext;
use crate::{
    Affine, Attention, AttentionBackward, BatchNormParameters, BatchStatistics, BranchEnd,
    BranchEndBackward, Epilogue, EpilogueGradient, FusedOutput, LayerNormBackward, LayerScale,
    MaxPoolIndices, PoseErrorInputs, ReluMask, RowBatchNormOptions, Standardization,
    VertexErrorInputs, Window, linear, portable, transformer,
};

/// A backend's computations, on tensors that autodiff does not track.
///
/// Images are `[batch_size, height, width, channels]` in the [compute dtype](DeviceContext::dtype).
/// Convolution weights are `[out, height, width, in]`, linear weights `[out, in]`. Statistics and
/// features are fp32; weights and their gradients are fp32 or in the compute dtype. Batch norm and
/// linear layers also take fp32 inputs, and then compute in fp32.
///
/// A method named `try_*` returns `None` if the backend has no kernel for it. [`Ops`](crate::Ops)
/// then composes the operation from others.
pub trait Operations: DeviceContext {
    /// Casts flat fp32 `weights` to the compute dtype, unless the backend casts inside its GEMM.
    fn cast_weights(&self, _weights: &Tensor<1>) -> Option<Tensor<1>> {
        None
    }

    /// Declares that later passes are likely to use the flat `buffers` unchanged, which replaces
    /// the previous declaration. A backend may cache what it derives from their weights.
    fn mark_weights_constant(&self, _buffers: Vec<Tensor<1>>) {}

    /// Converts uploaded images to network input.
    fn standardize(&self, pixels: Tensor<4, Int>, standardization: Standardization) -> Tensor<4> {
        portable::standardize(pixels, standardization).cast(self.dtype())
    }

    /// Convolution without bias.
    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
        portable::conv(x, weight, window)
    }

    /// Convolution, bias, then the ReLU if requested, as `dtype`: fp32 or that of `x`.
    fn conv_bias(
        &self,
        x: Tensor<4>,
        layer: Affine<4>,
        window: Window,
        relu: bool,
        dtype: DType,
    ) -> Tensor<4> {
        let y = linear::add_bias(self.conv(x, layer.weight, window), layer.bias);
        if relu { activation::relu(y) } else { y }.cast(dtype)
    }

    /// Convolution, then [`batch_norm`](Self::batch_norm), where no backward pass follows.
    fn apply_conv_batch_norm(
        &self,
        x: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        parameters: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        self.batch_norm(self.conv(x, weight, window), parameters, residual, relu)
    }

    /// Convolution, and the [moments](Self::compute_moments) of its output.
    fn compute_conv_moments(
        &self,
        x: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
    ) -> (Tensor<4>, Tensor<2>) {
        let y = self.conv(x, weight, window);
        (y.clone(), self.compute_moments(y))
    }

    /// The gradient of a convolution's input, of shape `dims`, added to `accumulated_gradient`.
    fn compute_conv_data_grad(
        &self,
        dy: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        dims: [usize; 4],
        accumulated_gradient: Option<Tensor<4>>,
    ) -> Tensor<4> {
        let dx = portable::compute_conv_data_grad(dy, weight, window, dims);
        portable::add_optional(dx, accumulated_gradient)
    }

    /// The gradient of a convolution's weight.
    fn compute_conv_weight_grad(&self, x: Tensor<4>, dy: Tensor<4>, window: Window) -> Tensor<4> {
        portable::compute_conv_weight_grad(x, dy, window)
    }

    /// `[2, channels]`: the mean of each channel, then its biased variance.
    fn compute_moments(&self, x: Tensor<4>) -> Tensor<2> {
        portable::compute_moments(x)
    }

    /// The moments of all ranks' pixels together. Each row of `gathered` has one rank's means, its
    /// variances and its fraction of the pixels.
    fn merge_moments(&self, gathered: Tensor<2>) -> Tensor<2> {
        portable::merge_moments(gathered)
    }

    /// Batch norm, then the residual, then the ReLU.
    fn batch_norm(
        &self,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        portable::batch_norm(x, parameters, residual, relu)
    }

    /// [`batch_norm`](Self::batch_norm) with the ReLU. Also returns the mask for the backward pass.
    fn apply_batch_norm_with_mask(
        &self,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        residual: Option<Tensor<4>>,
    ) -> (Tensor<4>, ReluMask) {
        let has_residual = residual.is_some();
        let y = self.batch_norm(x, parameters, residual, true);
        let values = y.clone().into_dispatch();
        (
            y,
            ReluMask {
                values,
                has_residual,
            },
        )
    }

    /// The first half of batch norm's backward pass. Returns `dy` for the second half, with or
    /// without the mask applied, and `[2, channels]`: the gradients of beta, then gamma.
    fn compute_batch_norm_parameter_grads(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        mask: Option<&ReluMask>,
    ) -> (Tensor<4>, Tensor<2>) {
        portable::compute_batch_norm_parameter_grads(dy, x, parameters, mask)
    }

    /// The second half, from the first half's results: the gradient of `x`, then that of the
    /// residual if there was one. `sums` and the moments were taken over `pixel_count` pixels.
    fn compute_batch_norm_data_grad(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        _mask: Option<&ReluMask>,
        sums: Tensor<2>,
        pixel_count: usize,
    ) -> [Tensor<4>; 2] {
        let dx =
            portable::compute_batch_norm_data_grad(dy.clone(), x, parameters, sums, pixel_count);
        [dx, dy]
    }

    /// [`Ops::batch_norm`](crate::Ops::batch_norm) by this rank's statistics, with the gradients of
    /// `x` and of `[1, features]` gamma and beta.
    fn try_batch_norm_rows(
        &self,
        _x: &Tensor<2>,
        _weights: &[Tensor<1>; 2],
        _options: &RowBatchNormOptions,
    ) -> Option<(FusedOutput<3>, BatchStatistics)> {
        None
    }

    /// Max pooling.
    fn max_pool(&self, x: Tensor<4>, window: Window) -> (Tensor<4>, MaxPoolIndices) {
        portable::max_pool(x, window)
    }

    /// The gradient of max pooling's input, of shape `dims`.
    fn compute_max_pool_grad(
        &self,
        dy: Tensor<4>,
        dims: [usize; 4],
        indices: MaxPoolIndices,
        window: Window,
    ) -> Tensor<4> {
        portable::compute_max_pool_grad(dy, dims, indices, window)
    }

    /// The mean over each image: `[batch_size, channels]`.
    fn mean_pool(&self, x: Tensor<4>) -> Tensor<2> {
        portable::mean_pool(x)
    }

    /// The gradient of [`mean_pool`](Self::mean_pool)'s input, of shape `dims`.
    fn compute_mean_pool_grad(&self, dy: Tensor<2>, dims: [usize; 4]) -> Tensor<4> {
        portable::compute_mean_pool_grad(dy, dims, self.dtype())
    }

    /// `x` in the compute dtype.
    fn cast_to_compute_dtype(&self, x: Tensor<2>) -> Tensor<2> {
        x.cast(self.dtype())
    }

    /// `x · weightᵀ + bias`, for `x` of `[rows, in]`.
    fn linear(&self, x: Tensor<2>, layer: Affine<2>, epilogue: Epilogue) -> Tensor<2> {
        linear::apply_epilogue(linear::apply_affine_fp32(x, layer), epilogue)
    }

    /// A linear layer and exact GELU, in the type of `x`. If `saves_preactivation`, also returns
    /// what [`compute_gelu_data_grad`](Self::compute_gelu_data_grad) needs, in a form that only the same backend
    /// reads.
    fn linear_gelu(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        saves_preactivation: bool,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        let (dtype, z) = (x.dtype(), linear::apply_affine_fp32(x, layer));
        let saved = saves_preactivation.then(|| z.clone().cast(dtype));
        (activation::gelu(z).cast(dtype), saved)
    }

    /// The gradient of a GEMM's output, as `dtype`, and the sum of its rows, which is its bias's
    /// gradient.
    fn backpropagate_epilogue(
        &self,
        dy: Tensor<2>,
        epilogue: EpilogueGradient,
        dtype: DType,
    ) -> (Tensor<2>, Tensor<1>) {
        linear::backpropagate_epilogue(dy, epilogue, dtype)
    }

    /// The gradient of a linear layer's input.
    fn compute_linear_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        epilogue: Epilogue,
    ) -> Tensor<2> {
        let dtype = dy.dtype();
        linear::apply_epilogue(portable::matmul_in_dtype(dy, weight, dtype), epilogue)
    }

    /// The gradients of the GELU's input and of the `bias` before it, in a call of
    /// [`linear_gelu`](Self::linear_gelu). `dy` and `weight` belong to the linear layer after it.
    fn compute_gelu_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        saved_preactivation: Tensor<2>,
        _bias: Option<Tensor<1>>,
    ) -> (Tensor<2>, Tensor<1>) {
        let dtype = dy.dtype();
        let dz = portable::matmul_in_dtype(dy, weight, dtype)
            * linear::compute_gelu_derivative(saved_preactivation);
        self.backpropagate_epilogue(dz, EpilogueGradient::Identity, dtype)
    }

    /// The gradient of a linear layer's weight.
    fn compute_linear_weight_grad(&self, x: Tensor<2>, dy: Tensor<2>) -> Tensor<2> {
        let dtype = x.dtype();
        portable::matmul_in_dtype(dy.t(), x, dtype)
    }

    /// `(x · weightᵀ + bias) * scale + residual` in fp32, for `x` in the compute dtype. If `scale`
    /// requests it, also returns the linear layer's output, in the compute dtype.
    fn apply_scaled_linear(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        scale: &LayerScale,
        residual: Option<Tensor<2>>,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        transformer::apply_scaled_linear(self, x, layer, scale, residual)
    }

    /// From the fp32 gradient of [`apply_scaled_linear`](Self::apply_scaled_linear) and its saved
    /// `output`: the gradient of the GEMM's output in the compute dtype, then those of the bias
    /// and of `gamma`.
    fn backpropagate_layer_scale(
        &self,
        dy: Tensor<2>,
        gamma: Tensor<1>,
        output: Tensor<2>,
    ) -> (Tensor<2>, [Tensor<1>; 2]) {
        transformer::backpropagate_layer_scale(dy, gamma, output)
    }

    /// Layer norm over each row of fp32 `x`, by gamma and beta, as `dtype`; and its backward pass.
    fn layer_norm(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        epsilon: f64,
        dtype: DType,
    ) -> (Tensor<2>, LayerNormBackward) {
        transformer::layer_norm(x, weights, epsilon, dtype)
    }

    /// Adds a branch's last linear layer to the residual stream, and normalizes the sum for the
    /// next branch. Returns the stream and the normalized rows, and the backward pass up to that
    /// layer's GEMM.
    fn end_branch(&self, inputs: BranchEnd) -> ([Tensor<2>; 2], BranchEndBackward) {
        transformer::end_branch(self, inputs)
    }

    /// Multi-head attention in the compute dtype, and its backward pass.
    fn attention(&self, inputs: Attention) -> (Tensor<2>, AttentionBackward) {
        transformer::attention(inputs)
    }

    /// [`Ops::convert_6d_rotations`](crate::Ops::convert_6d_rotations).
    fn try_convert_6d_rotations(&self, _poses: &Tensor<2>) -> Option<FusedOutput<1>> {
        None
    }

    /// [`Ops::skin_keypoints`](crate::Ops::skin_keypoints). `parents` has each joint's parent, as
    /// fp32.
    fn try_skin_keypoints(
        &self,
        _inputs: &[Tensor<2>; 3],
        _parents: &Tensor<1>,
    ) -> Option<FusedOutput<3>> {
        None
    }

    /// [`Ops::compute_pose_errors`](crate::Ops::compute_pose_errors).
    fn try_compute_pose_errors(
        &self,
        _predictions: &[Tensor<2>; 4],
        _inputs: &PoseErrorInputs,
    ) -> Option<FusedOutput<4>> {
        None
    }

    /// [`Ops::compute_vertex_errors`](crate::Ops::compute_vertex_errors), from the predicted rest
    /// vertices and transforms.
    fn try_compute_vertex_errors(
        &self,
        _predictions: &[Tensor<2>; 2],
        _inputs: &VertexErrorInputs,
    ) -> Option<FusedOutput<2>> {
        None
    }
}
