//! ATen's and oneDNN's kernels on the CPU.

mod linear;
mod norm;
mod update;

use std::sync::Arc;

use anyhow::Result;
use baton_collective::Collective;
use burn::tensor::{DType, Device, Int, Tensor};

use super::attention::{AttentionLibrary, apply_attention};
use super::conv;
use super::convert::{RawTensor, upload_pixels, wrap_raw_tensor};
use crate::{
    Affine, Attention, AttentionBackward, Backend, BatchNormParameters, Collectives, DeviceContext,
    DeviceRequest, Epilogue, EpilogueGradient, LayerNormBackward, MaxPoolIndices, Operations,
    Optimizer, OptimizerBuffers, OptimizerConfig, OptimizerStepInputs, ReluMask, StepExecutor,
    Window,
};

struct LibtorchCpu {
    dtype: DType,
    group: Arc<dyn Collective>,
}

pub fn open_cpu(request: DeviceRequest, group: &Arc<dyn Collective>) -> Result<Arc<dyn Backend>> {
    configure_cpu_tensors();
    Ok(Arc::new(LibtorchCpu {
        dtype: crate::cpu::open(request.mixed_precision, group)?.dtype(),
        group: group.clone(),
    }))
}

/// Sets libtorch's thread count, and stops the C allocator from mapping and unmapping each large
/// tensor.
pub(super) fn configure_cpu_tensors() {
    tch::set_num_threads(rayon::current_num_threads() as i32);
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: these only set two thresholds of the allocator.
    unsafe {
        libc::mallopt(libc::M_MMAP_MAX, 0);
        libc::mallopt(libc::M_TRIM_THRESHOLD, -1);
    }
}

impl DeviceContext for LibtorchCpu {
    fn device(&self) -> Device {
        Device::libtorch()
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device_name(&self) -> String {
        format!("libtorch (CPU, {} threads)", tch::get_num_threads())
    }

    fn upload(&self, pixels: &[u8], dims: [usize; 4]) -> Tensor<4, Int> {
        upload_pixels(pixels, dims, tch::Device::Cpu)
    }
}

impl StepExecutor for LibtorchCpu {}

impl Collectives for LibtorchCpu {
    fn group(&self) -> &dyn Collective {
        &*self.group
    }
}

impl Operations for LibtorchCpu {
    fn cast_weights(&self, weights: &Tensor<1>) -> Option<Tensor<1>> {
        (self.dtype != DType::F32).then(|| weights.clone().cast(self.dtype))
    }

    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
        wrap_raw_tensor(conv::forward(x, weight, window))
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
        norm::compute_moments(x)
    }

    fn batch_norm(
        &self,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        norm::apply_batch_norm(x, parameters, residual, relu)
    }

    fn compute_batch_norm_parameter_grads(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        mask: Option<&ReluMask>,
    ) -> (Tensor<4>, Tensor<2>) {
        norm::compute_parameter_gradients(dy, x, parameters, mask)
    }

    fn compute_batch_norm_data_grad(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        parameters: &BatchNormParameters,
        _mask: Option<&ReluMask>,
        sums: Tensor<2>,
        pixel_count: usize,
    ) -> [Tensor<4>; 2] {
        let means = sums / pixel_count as f32;
        [
            norm::compute_input_gradient(dy.clone(), x, parameters, means),
            dy,
        ]
    }

    fn max_pool(&self, x: Tensor<4>, window: Window) -> (Tensor<4>, MaxPoolIndices) {
        conv::max_pool(x, window)
    }

    fn compute_max_pool_grad(
        &self,
        dy: Tensor<4>,
        dims: [usize; 4],
        indices: MaxPoolIndices,
        window: Window,
    ) -> Tensor<4> {
        conv::compute_max_pool_grad(dy, dims, indices, window)
    }

    fn mean_pool(&self, x: Tensor<4>) -> Tensor<2> {
        conv::mean_pool(x)
    }

    fn linear(&self, x: Tensor<2>, layer: Affine<2>, epilogue: Epilogue) -> Tensor<2> {
        linear::forward(x, layer, epilogue)
    }

    fn linear_gelu(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        saves_preactivation: bool,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        linear::gelu(x, layer, saves_preactivation)
    }

    fn compute_gelu_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        saved_preactivation: Tensor<2>,
        _bias: Option<Tensor<1>>,
    ) -> (Tensor<2>, Tensor<1>) {
        let dz = linear::compute_gelu_data_grad(dy, weight, saved_preactivation);
        self.backpropagate_epilogue(dz, EpilogueGradient::Identity, self.dtype)
    }

    fn layer_norm(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        epsilon: f64,
        dtype: DType,
    ) -> (Tensor<2>, LayerNormBackward) {
        norm::apply_layer_norm(x, weights, epsilon, dtype)
    }

    fn attention(&self, inputs: Attention) -> (Tensor<2>, AttentionBackward) {
        let (y, backward) = apply_attention(inputs, AttentionLibrary::Flash);
        (
            y,
            Box::new(|dy| (wrap_raw_tensor(RawTensor::cat(&backward(dy), 1)), None)),
        )
    }
}

impl Optimizer for LibtorchCpu {
    fn update_weights(
        &self,
        buffers: OptimizerBuffers,
        gradient: Vec<Tensor<1>>,
        config: &OptimizerConfig,
        inputs: &OptimizerStepInputs,
    ) -> OptimizerBuffers {
        update::update_weights(buffers, self.flatten(gradient), config, inputs)
    }
}
