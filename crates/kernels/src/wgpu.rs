//! Any GPU through wgpu (Vulkan, Metal, DX12). It runs the portable implementations, which Burn
//! fuses and tunes.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_collective::Collective;
use burn::tensor::{DType, Device, DeviceType, Int, Tensor, TensorData};

use crate::{
    Backend, Collectives, DeviceContext, DeviceRequest, HalfType, Operations, Optimizer,
    StepExecutor,
};

struct Wgpu {
    device: Device,
    dtype: DType,
    group: Arc<dyn Collective>,
}

/// One device for each real GPU. Software adapters are left out.
pub fn list_gpus() -> Vec<Device> {
    Device::enumerate_physical()
        .into_iter()
        .filter_map(|gpu| gpu.devices.into_vec().into_iter().next())
        .collect()
}

pub fn open(request: DeviceRequest, group: &Arc<dyn Collective>) -> Result<Arc<dyn Backend>> {
    ensure!(
        request.allow_gpu,
        "GENERAL.BACKEND is wgpu, but GENERAL.ALLOW_CUDA is false, which disables all GPUs"
    );
    let mut devices = list_gpus();
    if devices.is_empty() {
        ensure!(
            !request.has_slurm_gpus,
            "Slurm allocated a GPU to this job, but wgpu finds no hardware adapter; install the GPU's Vulkan driver"
        );
        devices.extend(
            Device::enumerate(DeviceType::Wgpu)
                .into_vec()
                .into_iter()
                .next(),
        );
    }
    devices
        .first()
        .context("GENERAL.BACKEND is wgpu, but there is no Vulkan, Metal or DX12 adapter")?;
    let device = devices.swap_remove(request.select_gpu_index(devices.len())?);
    ensure!(
        request.half_type != HalfType::Bf16,
        "GENERAL.HALF_TYPE is bf16, which wgpu lacks; use auto or fp16"
    );
    let dtype = if request.mixed_precision && device.supports_dtype(DType::F16) {
        DType::F16
    } else {
        DType::F32
    };
    Ok(Arc::new(Wgpu {
        device,
        dtype,
        group: group.clone(),
    }))
}

impl StepExecutor for Wgpu {}
impl Operations for Wgpu {}
impl Optimizer for Wgpu {}

impl Collectives for Wgpu {
    fn group(&self) -> &dyn Collective {
        &*self.group
    }
}

impl DeviceContext for Wgpu {
    fn device(&self) -> Device {
        self.device.clone()
    }

    fn has_separate_memory(&self) -> bool {
        true
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn device_name(&self) -> String {
        format!(
            "wgpu ({})",
            self.device
                .identity()
                .map(|identity| identity.name)
                .unwrap_or_default()
        )
    }

    fn is_asynchronous(&self) -> bool {
        true
    }

    fn peak_memory_bytes(&self) -> Option<u64> {
        // The pools keep what they have reserved, so their size now is their peak.
        self.device
            .memory_pool_usage()
            .map(|usage| usage.bytes_reserved)
    }

    fn upload(&self, pixels: &[u8], dims: [usize; 4]) -> Tensor<4, Int> {
        // Shaders have no 8-bit type.
        Tensor::from_data(
            TensorData::new(pixels.iter().map(|&level| i32::from(level)).collect(), dims),
            (&self.device, DType::I32),
        )
    }
}
