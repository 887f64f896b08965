//! Compiles and runs generated CUDA C++.

mod cache;
mod cuda;
#[cfg(feature = "host-executor")]
mod host;
mod nvrtc;

use std::ffi::c_void;
use std::sync::Arc;

use anyhow::Result;

use crate::KernelSource;
pub use cuda::CudaExecutor;
#[cfg(feature = "host-executor")]
pub use host::HostExecutor;
pub use nvrtc::{Cubin, Nvrtc};

/// A device that runs CUDA C++.
pub trait Executor: Send + Sync {
    /// The number of streaming multiprocessors, by which grids are sized.
    fn multiprocessor_count(&self) -> usize;

    /// Compiles `source`, or reads it from the disk cache.
    fn load_kernel(&self, source: KernelSource) -> Result<Arc<dyn LoadedKernel>>;
}

/// One variant of a kernel, ready to run.
pub trait LoadedKernel: Send + Sync {
    /// Runs the kernel, or queues it, on a grid of `block_counts` in x and y.
    ///
    /// # Safety
    ///
    /// `parameters` must point to the kernel's parameters, as `cuLaunchKernel` takes them.
    unsafe fn launch(&self, block_counts: [u32; 2], parameters: &mut [*mut c_void]) -> Result<()>;
}
