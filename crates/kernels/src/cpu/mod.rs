//! The optimized kernels of the pure-Rust CPU backend.
//!
//! Convolutions and linear layers are one blocked GEMM ([`plan`], [`pack`], [`gemm`],
//! [`weight_grad`]) over one micro-kernel ([`tile`]), compiled for each instruction set ([`simd`]).
//! [`winograd`], which computes most 3x3 convolutions, and [`attention`] use the same micro-kernel.
//! Reductions are split by shape alone and merged in a fixed order, so results depend neither on
//! scheduling nor on the thread count.
//!
//! Epilogues (bias, GELU, residual, inference batch norm) are applied while a tile is in L1. Constant
//! weights are packed once. Rows that are known to be zero, such as dropped samples, are skipped.

#![allow(
    unsafe_code,
    reason = "SIMD, and threads that write disjoint parts of one buffer"
)]

mod attention;
mod batch_norm;
mod buffer;
mod convert;
mod epilogue;
mod gemm;
mod layer_norm;
mod layer_scale;
mod linear;
mod mesh;
mod moments;
mod optimizer;
mod pack;
mod plan;
mod pool;
mod process;
mod rows;
mod simd;
mod sink;
mod sparse;
mod tile;
mod weight_cache;
mod weight_grad;
mod winograd;

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_collective::Collective;
use burn::backend::Flex;
use burn::tensor::{DType, Device, Element, Int, Tensor};

use crate::portable::reduce_on_host;
use crate::{
    Affine, Attention, AttentionBackward, Backend, BatchNormParameters, Collectives, DeviceContext,
    Epilogue, EpilogueGradient, FusedOutput, LayerNormBackward, LayerScale, MaxPoolIndices,
    Operations, Optimizer, OptimizerBuffers, OptimizerConfig, OptimizerStepInputs, ReluMask,
    Standardization, StepExecutor, VertexErrorInputs, Window,
};
use buffer::{Contiguous, to_tensor};
use gemm::Gemm;
use pack::{PackedMatrix, Weight};
use plan::ConvPlan;
pub use process::{Allocator, prepare_process};
use simd::{Format, Fp32, Vector};
use sparse::SparseGradient;
use weight_cache::PackedWeightCache;
use weight_grad::compute_weight_grad;
use winograd::ConvAlgorithm;

/// The environment variable that selects an instruction set instead of the fastest one.
const ISA_VARIABLE: &str = "BATON_CPU_ISA";

/// The name and the backend of each instruction set that this CPU supports, fastest first.
pub fn list_backends(group: &Arc<dyn Collective>) -> Vec<(&'static str, Arc<dyn Backend>)> {
    fn create_if_supported<F: Format>(
        name: &'static str,
        group: &Arc<dyn Collective>,
    ) -> Option<(&'static str, Arc<dyn Backend>)> {
        F::is_available().then(|| {
            (
                name,
                Arc::new(Cpu::<F> {
                    group: group.clone(),
                    weight_cache: PackedWeightCache::default(),
                    format: PhantomData,
                }) as _,
            )
        })
    }
    let candidates = [
        #[cfg(target_arch = "x86_64")]
        create_if_supported::<simd::Avx512Bf16>("avx512bf16", group),
        #[cfg(target_arch = "x86_64")]
        create_if_supported::<Fp32<simd::Avx512>>("avx512", group),
        #[cfg(target_arch = "x86_64")]
        create_if_supported::<Fp32<simd::Avx2>>("avx2", group),
        create_if_supported::<Fp32<simd::Baseline>>("baseline", group),
    ];
    candidates.into_iter().flatten().collect()
}

/// Whether this CPU multiplies bf16 values natively.
#[cfg(feature = "libtorch")]
pub fn has_bf16_instructions() -> bool {
    cfg_select! {
        target_arch = "x86_64" => simd::Avx512Bf16::is_available(),
        _ => false,
    }
}

/// Opens the fastest backend that this CPU, [`ISA_VARIABLE`] and `mixed_precision` allow.
pub fn open(mixed_precision: bool, group: &Arc<dyn Collective>) -> Result<Arc<dyn Backend>> {
    let backends = list_backends(group);
    let names: Vec<_> = backends.iter().map(|(name, _)| *name).collect();
    let requested = std::env::var(ISA_VARIABLE).unwrap_or_else(|_| names[0].into());
    let allowed = backends
        .into_iter()
        .skip_while(|(name, _)| !name.eq_ignore_ascii_case(&requested));
    allowed
        .map(|(_, backend)| backend)
        .find(|backend| mixed_precision || backend.dtype() == DType::F32)
        .with_context(|| {
            format!(
                "{ISA_VARIABLE} is {requested:?}, but this CPU has {}",
                names.join(", ")
            )
        })
}

/// Calls a function with the format for `$dtype`: `F`, or fp32 on `F`'s instruction set.
macro_rules! dispatch_by_dtype {
    ($dtype:expr, $($function:ident)::+($($argument:expr),*)) => {
        match $dtype {
            DType::F32 => $($function)::+::<Fp32<F::V>>($($argument),*),
            _ => $($function)::+::<F>($($argument),*),
        }
    };
}

struct Cpu<F> {
    group: Arc<dyn Collective>,
    weight_cache: PackedWeightCache,
    format: PhantomData<F>,
}

impl<F: Format> Cpu<F> {
    /// Calls `run` with the GEMM that convolves `x`, and with the output's shape.
    fn with_conv<R>(
        &self,
        x: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        run: impl FnOnce(Gemm<F>, [usize; 4]) -> R,
    ) -> R {
        let (dims, output_channels) = (x.dims(), weight.dims()[0]);
        let plan = ConvPlan::for_forward(dims, window);
        let packed = self.weight_cache.get_or_pack::<F>(Weight {
            values: &Contiguous::from_tensor(weight),
            dims: [output_channels, plan.tap_count, dims[3]],
            algorithm: ConvAlgorithm::choose(dims, output_channels, window),
        });
        run(
            Gemm::new(&plan, &Contiguous::from_tensor(x), dims[3], packed),
            [dims[0], plan.target[0], plan.target[1], output_channels],
        )
    }
}

impl<F: Format> DeviceContext for Cpu<F> {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn dtype(&self) -> DType {
        F::Elem::dtype()
    }

    fn device_name(&self) -> String {
        format!(
            "cpu ({}, {} threads)",
            F::V::NAME,
            rayon::current_num_threads()
        )
    }

    fn download(&self, flat: Tensor<1>) -> Vec<f32> {
        convert::cast_from_fp32::<Fp32<F::V>>(&Contiguous::from_tensor(flat))
    }
}

impl<F: Format> StepExecutor for Cpu<F> {}

impl<F: Format> Collectives for Cpu<F> {
    fn group(&self) -> &dyn Collective {
        &*self.group
    }

    fn all_reduce(&self, flat: Tensor<1>, as_bf16: bool) -> Tensor<1> {
        let mut sum = Contiguous::from_tensor(flat);
        reduce_on_host(self.group(), sum.make_mut(), as_bf16);
        sum.into_tensor()
    }
}

impl<F: Format> Operations for Cpu<F> {
    fn mark_weights_constant(&self, buffers: Vec<Tensor<1>>) {
        self.weight_cache.set_buffers(buffers);
    }

    fn standardize(&self, pixels: Tensor<4, Int>, standardization: Standardization) -> Tensor<4> {
        let dims = pixels.dims();
        let pixels = Contiguous::<u8>::new(
            pixels
                .try_into_primitive::<Flex>()
                .expect("uploaded by this backend"),
        );
        to_tensor(
            convert::standardize::<F>(&pixels, dims[1] * dims[2], standardization),
            dims,
        )
    }

    fn conv(&self, x: Tensor<4>, weight: Tensor<4>, window: Window) -> Tensor<4> {
        self.with_conv(x, weight, window, |gemm, dims| {
            to_tensor(gemm.compute(), dims)
        })
    }

    fn conv_bias(
        &self,
        x: Tensor<4>,
        layer: Affine<4>,
        window: Window,
        relu: bool,
        dtype: DType,
    ) -> Tensor<4> {
        self.with_conv(x, layer.weight, window, |gemm, dims| {
            linear::compute_with_bias(&gemm, layer.bias, relu, dtype).reshape(dims)
        })
    }

    fn apply_conv_batch_norm(
        &self,
        x: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        norm: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        self.with_conv(x, weight, window, |gemm, dims| {
            batch_norm::forward_as_epilogue(&gemm, dims, norm, residual, relu)
        })
    }

    fn compute_conv_moments(
        &self,
        x: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
    ) -> (Tensor<4>, Tensor<2>) {
        self.with_conv(x, weight, window, |gemm, dims| {
            let (y, moments) = gemm.compute_with_moments();
            (to_tensor(y, dims), to_tensor(moments, [2, dims[3]]))
        })
    }

    fn compute_conv_data_grad(
        &self,
        dy: Tensor<4>,
        weight: Tensor<4>,
        window: Window,
        dims: [usize; 4],
        accumulated_gradient: Option<Tensor<4>>,
    ) -> Tensor<4> {
        if let Some(sparse) = SparseGradient::try_new::<F>(&dy, dims, window) {
            return sparse.compute_data_grad::<F>(self, weight, accumulated_gradient);
        }
        let algorithm = ConvAlgorithm::choose(dy.dims(), dims[3], window);
        let (plan, output_channels, dy) = (
            ConvPlan::for_backward(dims, window),
            dy.dims()[3],
            Contiguous::from_tensor(dy),
        );
        let packed = PackedMatrix::pack_backward::<F>(Weight {
            values: &Contiguous::from_tensor(weight),
            dims: [output_channels, plan.tap_count, dims[3]],
            algorithm,
        });
        let gemm = Gemm::<F>::new(&plan, &dy, output_channels, packed.into());
        match accumulated_gradient.map(Contiguous::from_tensor) {
            Some(mut sum) => {
                gemm.accumulate_into(sum.make_mut());
                sum.into_tensor()
            }
            None => to_tensor(gemm.compute(), dims),
        }
    }

    fn compute_conv_weight_grad(&self, x: Tensor<4>, dy: Tensor<4>, window: Window) -> Tensor<4> {
        if let Some(sparse) = SparseGradient::try_new::<F>(&dy, x.dims(), window) {
            return sparse.compute_weight_grad::<F>(self, x);
        }
        let (plan, input_channels, output_channels) = (
            ConvPlan::for_forward(x.dims(), window),
            x.dims()[3],
            dy.dims()[3],
        );
        let compute = match ConvAlgorithm::choose(x.dims(), output_channels, window) {
            ConvAlgorithm::Direct => compute_weight_grad::<F>,
            ConvAlgorithm::Winograd => winograd::compute_weight_grad::<F>,
        };
        let gradient = compute(
            &plan,
            &Contiguous::from_tensor(x),
            input_channels,
            &Contiguous::from_tensor(dy),
            output_channels,
        );
        to_tensor(
            gradient,
            [output_channels, window.size, window.size, input_channels],
        )
    }

    fn batch_norm(
        &self,
        x: Tensor<4>,
        norm: &BatchNormParameters,
        residual: Option<Tensor<4>>,
        relu: bool,
    ) -> Tensor<4> {
        dispatch_by_dtype!(x.dtype(), batch_norm::forward(x, norm, residual, relu))
    }

    fn compute_batch_norm_parameter_grads(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        norm: &BatchNormParameters,
        mask: Option<&ReluMask>,
    ) -> (Tensor<4>, Tensor<2>) {
        dispatch_by_dtype!(
            x.dtype(),
            batch_norm::compute_parameter_grads(dy, x, norm, mask)
        )
    }

    fn compute_batch_norm_data_grad(
        &self,
        dy: Tensor<4>,
        x: Tensor<4>,
        norm: &BatchNormParameters,
        _mask: Option<&ReluMask>,
        sums: Tensor<2>,
        pixel_count: usize,
    ) -> [Tensor<4>; 2] {
        let dx = dispatch_by_dtype!(
            x.dtype(),
            batch_norm::compute_data_grad(dy.clone(), x, norm, sums, pixel_count)
        );
        [dx, dy]
    }

    fn max_pool(&self, x: Tensor<4>, window: Window) -> (Tensor<4>, MaxPoolIndices) {
        let (plan, channel_count) = (ConvPlan::for_forward(x.dims(), window), x.dims()[3]);
        let dims = [
            plan.batch_size,
            plan.target[0],
            plan.target[1],
            channel_count,
        ];
        let [y, indices] = pool::max_pool::<F>(&plan, &Contiguous::from_tensor(x), channel_count)
            .map(|values| to_tensor(values, dims));
        (y, MaxPoolIndices(indices.into_dispatch()))
    }

    fn compute_max_pool_grad(
        &self,
        dy: Tensor<4>,
        dims: [usize; 4],
        indices: MaxPoolIndices,
        window: Window,
    ) -> Tensor<4> {
        let indices = Contiguous::from_tensor(Tensor::<4>::from_dispatch(indices.0));
        to_tensor(
            pool::compute_max_pool_grad::<F>(
                &ConvPlan::for_backward(dims, window),
                &Contiguous::from_tensor(dy),
                &indices,
                dims[3],
            ),
            dims,
        )
    }

    fn mean_pool(&self, x: Tensor<4>) -> Tensor<2> {
        let dims = x.dims();
        to_tensor(
            pool::mean_pool::<F>(&Contiguous::from_tensor(x), dims),
            [dims[0], dims[3]],
        )
    }

    fn compute_mean_pool_grad(&self, dy: Tensor<2>, dims: [usize; 4]) -> Tensor<4> {
        to_tensor(
            pool::compute_mean_pool_grad::<F>(&Contiguous::from_tensor(dy), dims),
            dims,
        )
    }

    fn cast_to_compute_dtype(&self, x: Tensor<2>) -> Tensor<2> {
        let dims = x.dims();
        match x.dtype() == self.dtype() {
            true => x,
            false => to_tensor(
                convert::cast_from_fp32::<F>(&Contiguous::from_tensor(x)),
                dims,
            ),
        }
    }

    fn linear(&self, x: Tensor<2>, layer: Affine<2>, epilogue: Epilogue) -> Tensor<2> {
        dispatch_by_dtype!(
            x.dtype(),
            linear::forward(&self.weight_cache, x, layer, epilogue)
        )
    }

    fn linear_gelu(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        saves_preactivation: bool,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        linear::gelu::<F>(&self.weight_cache, x, layer, saves_preactivation)
    }

    fn backpropagate_epilogue(
        &self,
        dy: Tensor<2>,
        epilogue: EpilogueGradient,
        dtype: DType,
    ) -> (Tensor<2>, Tensor<1>) {
        match (dy.dtype(), dtype) {
            (_, DType::F32) => {
                linear::backpropagate_epilogue::<Fp32<F::V>, Fp32<F::V>>(dy, epilogue)
            }
            (DType::F32, _) => linear::backpropagate_epilogue::<Fp32<F::V>, F>(dy, epilogue),
            _ => linear::backpropagate_epilogue::<F, F>(dy, epilogue),
        }
    }

    fn compute_linear_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        epilogue: Epilogue,
    ) -> Tensor<2> {
        dispatch_by_dtype!(dy.dtype(), linear::compute_data_grad(dy, weight, epilogue))
    }

    fn compute_gelu_data_grad(
        &self,
        dy: Tensor<2>,
        weight: Tensor<2>,
        saved_preactivation: Tensor<2>,
        _bias: Option<Tensor<1>>,
    ) -> (Tensor<2>, Tensor<1>) {
        let dz = linear::compute_gelu_data_grad::<F>(dy, weight, saved_preactivation);
        linear::backpropagate_epilogue::<F, F>(dz, EpilogueGradient::Identity)
    }

    fn compute_linear_weight_grad(&self, x: Tensor<2>, dy: Tensor<2>) -> Tensor<2> {
        dispatch_by_dtype!(x.dtype(), linear::compute_weight_grad(x, dy))
    }

    fn apply_scaled_linear(
        &self,
        x: Tensor<2>,
        layer: Affine<2>,
        scale: &LayerScale,
        residual: Option<Tensor<2>>,
    ) -> (Tensor<2>, Option<Tensor<2>>) {
        layer_scale::forward::<F>(&self.weight_cache, x, layer, scale, residual)
    }

    fn backpropagate_layer_scale(
        &self,
        dy: Tensor<2>,
        gamma: Tensor<1>,
        output: Tensor<2>,
    ) -> (Tensor<2>, [Tensor<1>; 2]) {
        layer_scale::backward::<F>(dy, gamma, output)
    }

    fn layer_norm(
        &self,
        x: Tensor<2>,
        weights: [Tensor<1>; 2],
        epsilon: f64,
        dtype: DType,
    ) -> (Tensor<2>, LayerNormBackward) {
        dispatch_by_dtype!(dtype, layer_norm::forward(x, weights, epsilon))
    }

    fn attention(&self, inputs: Attention) -> (Tensor<2>, AttentionBackward) {
        attention::apply_attention::<F>(inputs)
    }

    fn try_compute_vertex_errors(
        &self,
        predictions: &[Tensor<2>; 2],
        inputs: &VertexErrorInputs,
    ) -> Option<FusedOutput<2>> {
        Some(mesh::compute_vertex_errors::<Fp32<F::V>>(
            predictions,
            inputs,
        ))
    }
}

impl<F: Format> Optimizer for Cpu<F> {
    fn supports_per_tensor_gradients(&self) -> bool {
        true
    }

    fn flatten(&self, gradient: Vec<Tensor<1>>) -> Tensor<1> {
        <[_; 1]>::try_from(gradient).map_or_else(optimizer::flatten, |[single]| single)
    }

    fn compute_l2_norm(&self, gradient: Vec<Tensor<1>>) -> Tensor<1> {
        to_tensor(vec![optimizer::compute_l2_norm::<F>(gradient)], [1])
    }

    fn update_weights(
        &self,
        buffers: OptimizerBuffers,
        gradient: Vec<Tensor<1>>,
        config: &OptimizerConfig,
        inputs: &OptimizerStepInputs,
    ) -> OptimizerBuffers {
        optimizer::update_weights::<F>(buffers, &gradient, config, inputs)
    }
}
