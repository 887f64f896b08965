//! The device's properties, and transfers to and from it.

use anyhow::Result;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

use crate::read_values;

/// The totals of one GPU kernel over a profiled interval.
#[derive(Debug, Clone, PartialEq)]
pub struct KernelProfile {
    /// The entry point's name.
    pub name: String,
    /// The number of launches.
    pub launch_count: u64,
    /// Their total duration.
    pub seconds: f64,
    /// The bytes that they read and wrote. Unknown for a library's kernel.
    pub traffic_bytes: Option<u64>,
}

/// The device that holds a backend's tensors.
pub trait DeviceContext: Send + Sync {
    /// Burn's handle for the device.
    fn device(&self) -> Device;

    /// The compute dtype: that of images, and of the operands of GEMMs.
    fn dtype(&self) -> DType;

    /// The backend and its hardware, for messages.
    fn device_name(&self) -> String;

    /// Whether work continues after a call returns, so that waiting for a result leaves the device
    /// idle.
    fn is_asynchronous(&self) -> bool {
        false
    }

    /// The total duration of the completed training steps, if the device has its own clock.
    fn busy_time(&self) -> Option<std::time::Duration> {
        None
    }

    /// Whether tensors are in the device's own memory, where a failed allocation is an
    /// [`OutOfMemory`](crate::OutOfMemory) error. Otherwise they are in host memory.
    fn has_separate_memory(&self) -> bool {
        false
    }

    /// The peak reserved device memory, if the device has separate memory.
    fn peak_memory_bytes(&self) -> Option<u64> {
        None
    }

    /// Copies 8-bit RGB images to the device.
    fn upload(&self, pixels: &[u8], dims: [usize; 4]) -> Tensor<4, Int> {
        let data = TensorData::new(pixels.to_vec(), dims);
        Tensor::from_data(data, (&self.device(), DType::U8))
    }

    /// Copies a flat buffer to the host.
    fn download(&self, flat: Tensor<1>) -> Vec<f32> {
        read_values(flat)
    }

    /// The device's profiler, if it has one.
    fn profiler(&self) -> Option<&dyn Profiler> {
        None
    }
}

/// Measures a device's kernels.
pub trait Profiler {
    /// Measures the kernels that `run` launches. It must wait for them before it returns.
    fn profile_kernels(&self, run: &mut dyn FnMut() -> Result<()>) -> Result<Vec<KernelProfile>>;
}
