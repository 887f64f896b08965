//! The CUDA backend. cuBLAS and cuDNN compute GEMMs, convolutions and attention, and the kernels of
//! `baton_fused` everything between them.
//!
//! With the host executor in place of a GPU, the same code runs on libtorch's CPU tensors.

mod attention;
mod body;
mod communication;
mod discovery;
mod gpu;
mod graphs;
mod linear;
mod matrix;
mod norm;
mod operations;
mod optimizer;
mod profile;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_collective::Collective;
use baton_fused::Launcher;
use burn::tensor::{DType, Device, Int, Tensor};

use super::bindings;
use super::convert::{to_owned_tensor, to_raw_tensor, upload_pixels, wrap_raw_tensor};
use crate::{
    Backend, BucketTransport, Collectives, DeviceContext, DeviceRequest, HalfType, HostInputs,
    KernelProfile, Profiler, StepExecutor, StepFn, StepFuture, portable, run_step_eagerly,
};
use attention::AttentionSelector;
pub use discovery::count_cuda_devices;
use gpu::Gpu;
use matrix::TorchAllocator;
use optimizer::UpdatePlanCache;
use transport::{CommunicationStream, HostStream, StreamTransport};

struct CudaBackend {
    device: tch::Device,
    dtype: DType,
    group: Arc<dyn Collective>,
    launcher: Arc<Launcher>,
    attention_selector: AttentionSelector,
    update_plans: UpdatePlanCache,
    /// `None` with the host executor.
    gpu: Option<Gpu>,
}

fn choose_dtype(request: DeviceRequest, has_bf16: bool) -> DType {
    match request.half_type {
        _ if !request.mixed_precision => DType::F32,
        HalfType::Auto | HalfType::Bf16 if has_bf16 => DType::BF16,
        _ => DType::F16,
    }
}

/// Opens GPU `index`, on the thread that will compute.
pub fn open_gpu(
    request: DeviceRequest,
    group: &Arc<dyn Collective>,
    index: usize,
) -> Result<Arc<dyn Backend>> {
    // libtorch's idle threads would spin on the loader's cores.
    tch::set_num_threads(1);
    let (gpu, device) = (
        Gpu::open(index, request, &**group)?,
        tch::Device::Cuda(index),
    );
    // bf16 and both attention libraries need Ampere or later.
    let is_ampere = gpu.context.compute_capability()?.0 >= 8;
    ensure!(
        is_ampere || request.half_type != HalfType::Bf16,
        "GENERAL.HALF_TYPE is bf16, which this GPU lacks; use auto or fp16"
    );
    let executor = Box::new(discovery::open_executor(gpu.context.clone())?);
    Ok(Arc::new(CudaBackend {
        device,
        dtype: choose_dtype(request, is_ampere),
        group: group.clone(),
        launcher: Arc::new(Launcher::new(executor, Box::new(TorchAllocator(device)))),
        attention_selector: AttentionSelector::new(is_ampere && request.mixed_precision),
        update_plans: UpdatePlanCache::default(),
        gpu: Some(gpu),
    }))
}

/// Opens this backend on the CPU, with `executor` for its kernels.
#[cfg(feature = "host-executor")]
pub fn open_host_executor(
    request: DeviceRequest,
    group: &Arc<dyn Collective>,
    executor: Box<dyn baton_fused::Executor>,
) -> Arc<dyn Backend> {
    super::cpu::configure_cpu_tensors();
    let device = tch::Device::Cpu;
    Arc::new(CudaBackend {
        device,
        dtype: choose_dtype(request, true),
        group: group.clone(),
        launcher: Arc::new(Launcher::new(executor, Box::new(TorchAllocator(device)))),
        attention_selector: AttentionSelector::new(true),
        update_plans: UpdatePlanCache::default(),
        gpu: None,
    })
}

impl DeviceContext for CudaBackend {
    fn device(&self) -> Device {
        match self.device {
            tch::Device::Cuda(index) => Device::libtorch_cuda(index),
            _ => Device::libtorch(),
        }
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device_name(&self) -> String {
        match &self.gpu {
            Some(gpu) => format!(
                "libtorch (CUDA, {})",
                gpu.context.name().unwrap_or_default()
            ),
            None => "libtorch (CUDA kernels on the host executor)".into(),
        }
    }

    /// True with the host executor too, so that tests cover the static shapes that a GPU gets.
    fn is_asynchronous(&self) -> bool {
        true
    }

    fn has_separate_memory(&self) -> bool {
        self.gpu.is_some()
    }

    fn busy_time(&self) -> Option<Duration> {
        self.gpu.as_ref().map(Gpu::get_busy_time)
    }

    fn peak_memory_bytes(&self) -> Option<u64> {
        bindings::peak_memory(self.gpu.as_ref()?.context.ordinal()).ok()
    }

    fn upload(&self, pixels: &[u8], dims: [usize; 4]) -> Tensor<4, Int> {
        upload_pixels(pixels, dims, self.device)
    }

    fn profiler(&self) -> Option<&dyn Profiler> {
        Some(self)
    }
}

impl Profiler for CudaBackend {
    fn profile_kernels(&self, run: &mut dyn FnMut() -> Result<()>) -> Result<Vec<KernelProfile>> {
        match self.gpu {
            Some(_) => profile::profile_gpu(&self.launcher, run),
            None => profile::profile_host_executor(&self.launcher, run),
        }
    }
}

impl StepExecutor for CudaBackend {
    fn run_step(
        &self,
        state: Vec<Tensor<1>>,
        inputs: &HostInputs,
        step: StepFn,
    ) -> (Vec<Tensor<1>>, StepFuture) {
        match &self.gpu {
            Some(gpu) => gpu.run_step(state, inputs, step),
            None => run_step_eagerly(self, state, inputs, step),
        }
    }
}

impl Collectives for CudaBackend {
    fn group(&self) -> &dyn Collective {
        &*self.group
    }

    /// On a GPU, collectives on the host run beside the previous step, and do not count.
    fn exposed_communication_time(&self) -> Duration {
        match &self.gpu {
            Some(gpu) => (gpu.communication.as_ref()).map_or(Duration::ZERO, |communication| {
                communication.get_wait_time()
            }),
            None => self.group.communication_time(),
        }
    }

    fn create_bucket_transport(&self) -> Option<Box<dyn BucketTransport>> {
        let stream: Box<dyn CommunicationStream> = match &self.gpu {
            Some(gpu) => Box::new(gpu.communication.clone()?),
            None => Box::new(HostStream(self.group.clone())),
        };
        let world_size = self.group.world_size();
        Some(Box::new(StreamTransport { stream, world_size }))
    }

    fn close_communicators(&self) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), Gpu::close_communicators)
    }

    fn all_reduce(&self, flat: Tensor<1>, as_bf16: bool) -> Tensor<1> {
        match &self.gpu {
            Some(gpu) => wrap_raw_tensor(gpu.all_reduce(to_owned_tensor(flat), as_bf16)),
            None => portable::all_reduce(self.group(), flat, as_bf16),
        }
    }

    fn all_gather(&self, flat: Tensor<1>) -> Tensor<2> {
        match &self.gpu {
            Some(gpu) => {
                wrap_raw_tensor(gpu.all_gather(to_raw_tensor(flat), self.group.world_size()))
            }
            None => portable::all_gather(self.group(), flat),
        }
    }
}
