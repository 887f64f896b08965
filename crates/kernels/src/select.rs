//! Chooses the backend.

use std::sync::Arc;

use anyhow::{Result, bail};
use baton_collective::Collective;

#[cfg(feature = "libtorch")]
use crate::libtorch;
use crate::{Backend, BackendKind, HalfType, cpu};

/// The device that a run requests. The default is the CPU in fp32.
#[derive(Debug, Clone, Copy)]
pub struct DeviceRequest {
    /// The backend to open.
    pub backend: BackendKind,
    /// Whether a GPU may be used.
    pub allow_gpu: bool,
    /// Whether Slurm allocated GPUs to this process's job, which must then not fall back to the
    /// CPU.
    pub has_slurm_gpus: bool,
    /// This process's index on its node, which picks its GPU.
    pub local_rank: usize,
    /// The visible GPU to use, in place of the one that `local_rank` picks.
    pub device_index: Option<usize>,
    /// Whether to compute in 16 bits where the hardware has instructions for it.
    pub mixed_precision: bool,
    /// The 16-bit type on a GPU.
    pub half_type: HalfType,
    /// Whether to stage batches in page-locked memory.
    pub pin_memory: bool,
    /// Whether to replay steps as CUDA graphs.
    pub graphs: bool,
}

impl Default for DeviceRequest {
    fn default() -> Self {
        Self {
            backend: BackendKind::Auto,
            allow_gpu: false,
            has_slurm_gpus: false,
            local_rank: 0,
            device_index: None,
            mixed_precision: false,
            half_type: HalfType::Auto,
            pin_memory: false,
            graphs: false,
        }
    }
}

#[cfg(not(feature = "libtorch"))]
const LIBTORCH_COMMAND: &str =
    "run scripts/setup-libtorch, then add `--features libtorch` to the cargo command";

impl DeviceRequest {
    /// This rank's GPU, of the `count` that it sees. Slurm may show each rank only its own.
    pub(crate) fn select_gpu_index(&self, count: usize) -> Result<usize> {
        if let Some(index) = self.device_index {
            anyhow::ensure!(
                index < count,
                "GENERAL.DEVICES lists GPU {index}, but only {count} are visible; \
                 indices start at 0 and count the GPUs of CUDA_VISIBLE_DEVICES"
            );
            return Ok(index);
        }
        let rank = self.local_rank;
        anyhow::ensure!(
            count == 1 || rank < count,
            "rank {rank} of this node has no GPU: only {count} are visible; lower GENERAL.NUM_GPUS"
        );
        Ok(rank % count)
    }

    /// The GPUs that ranks with this request could use; 0 if they run on the CPU.
    pub fn count_gpus(&self) -> usize {
        match self.allows_cuda().then(count_cuda_devices) {
            Some(Ok(count)) => count,
            _ if self.allow_gpu
                && matches!(self.backend, BackendKind::Auto | BackendKind::Wgpu) =>
            {
                count_wgpu_gpus()
            }
            _ => 0,
        }
    }

    fn allows_cuda(&self) -> bool {
        self.allow_gpu && matches!(self.backend, BackendKind::Auto | BackendKind::Libtorch)
    }

    /// The CUDA device that [`open_backend`] will use, if any. Fails if the run requires a GPU and
    /// has none.
    pub fn find_cuda_device(&self) -> Result<Option<usize>> {
        if !self.allows_cuda() {
            return Ok(None);
        }
        let cause = match count_cuda_devices() {
            Ok(count) => return self.select_gpu_index(count).map(Some),
            Err(cause) => cause,
        };
        let reason = match self.backend {
            _ if is_host_executor_requested() => return Ok(None),
            BackendKind::Libtorch => "GENERAL.BACKEND is libtorch and GENERAL.ALLOW_CUDA is true",
            _ if self.has_slurm_gpus && !has_wgpu_gpu() => "Slurm allocated a GPU to this job",
            _ if self.device_index.is_some() && !has_wgpu_gpu() => "GENERAL.DEVICES lists GPUs",
            _ => return Ok(None),
        };
        bail!(
            "{reason}, but no GPU is usable: {cause:#}. To use the CPU, set GENERAL.ALLOW_CUDA=false"
        )
    }

    /// A warning if this machine has an NVIDIA GPU that the run will not use.
    pub fn describe_unused_gpu(&self) -> Option<String> {
        let has_driver = std::path::Path::new("/dev/nvidiactl").exists();
        let cause = (self.allows_cuda() && has_driver)
            .then(count_cuda_devices)?
            .err()?;
        Some(format!(
            "this machine has an NVIDIA driver, but CUDA is not used: {cause:#}"
        ))
    }
}

/// At least 1, or the reason why there is none.
fn count_cuda_devices() -> Result<usize> {
    cfg_select! {
        feature = "libtorch" => libtorch::count_cuda_devices(),
        _ => Err(anyhow::anyhow!("this build has no CUDA; {LIBTORCH_COMMAND}")),
    }
}

fn count_wgpu_gpus() -> usize {
    cfg_select! {
        feature = "wgpu" => crate::wgpu::list_gpus().len(),
        _ => 0,
    }
}

fn has_wgpu_gpu() -> bool {
    count_wgpu_gpus() > 0
}

/// Whether a test asks for the CUDA backend's code path on a machine without a GPU.
fn is_host_executor_requested() -> bool {
    cfg!(feature = "host-executor") && std::env::var_os("BATON_HOST_EXECUTOR").is_some()
}

/// Opens the device that suits `request`, for this rank of `group`, on the thread that will use it.
pub fn open_backend(
    request: DeviceRequest,
    group: Arc<dyn Collective>,
) -> Result<Arc<dyn Backend>> {
    #[cfg(feature = "host-executor")]
    if request.allows_cuda() && is_host_executor_requested() {
        return Ok(libtorch::open_host_executor(
            request,
            &group,
            Box::new(baton_fused::executor::HostExecutor),
        ));
    }
    #[cfg_attr(not(feature = "libtorch"), expect(unused_variables))]
    let cuda_device = request.find_cuda_device()?;
    #[cfg(feature = "libtorch")]
    if let Some(index) = cuda_device {
        return libtorch::open_gpu(request, &group, index);
    }
    match request.backend {
        #[cfg(feature = "libtorch")]
        BackendKind::Libtorch => libtorch::open_cpu(request, &group),
        #[cfg(not(feature = "libtorch"))]
        BackendKind::Libtorch => {
            bail!("GENERAL.BACKEND is libtorch, which this build lacks; {LIBTORCH_COMMAND}")
        }
        #[cfg(feature = "wgpu")]
        BackendKind::Auto if request.allow_gpu && has_wgpu_gpu() => {
            crate::wgpu::open(request, &group)
        }
        #[cfg(feature = "wgpu")]
        BackendKind::Wgpu => crate::wgpu::open(request, &group),
        #[cfg(not(feature = "wgpu"))]
        BackendKind::Wgpu => bail!(
            "GENERAL.BACKEND is wgpu, which this build lacks; add `--features wgpu` to the cargo command"
        ),
        BackendKind::Auto | BackendKind::Cpu => cpu::open(request.mixed_precision, &group),
    }
}

#[cfg(test)]
mod tests {
    use super::DeviceRequest;

    #[test]
    fn a_device_index_replaces_the_local_rank() {
        let request = DeviceRequest {
            local_rank: 1,
            device_index: Some(3),
            ..DeviceRequest::default()
        };
        assert_eq!(request.select_gpu_index(4).unwrap(), 3);
        for visible_count in [1, 3] {
            let error = request
                .select_gpu_index(visible_count)
                .unwrap_err()
                .to_string();
            assert!(error.contains("GENERAL.DEVICES lists GPU 3"), "{error}");
        }
    }
}
