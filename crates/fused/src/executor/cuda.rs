//! Runs kernels on a GPU, through NVRTC and the CUDA driver.

use std::ffi::{CString, c_void};
use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::sys::{CUdevice_attribute, CUfunction, CUstream};
use cudarc::driver::{CudaContext, result};

use super::cache::CacheEntry;
use super::{Executor, LoadedKernel, Nvrtc};
use crate::KernelSource;

/// Returns the stream that the calling thread's tensor operations are queued on.
type GetStream = fn() -> Result<CUstream>;

/// Queues kernels on the tensor library's current stream, so they can be captured in its graphs.
pub struct CudaExecutor {
    context: Arc<CudaContext>,
    nvrtc: Nvrtc,
    get_stream: GetStream,
    architecture: u32,
    multiprocessor_count: usize,
}

impl CudaExecutor {
    /// `context` is the primary context of the device that holds the tensors.
    pub fn new(context: Arc<CudaContext>, nvrtc: Nvrtc, get_stream: GetStream) -> Result<Self> {
        let (major, minor) = context.compute_capability()?;
        let count =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Self {
            context,
            nvrtc,
            get_stream,
            architecture: (10 * major + minor) as u32,
            multiprocessor_count: count as usize,
        })
    }

    /// The cache only saves time, so a directory that cannot be read or written is no error.
    fn read_or_compile(&self, source: &KernelSource) -> Result<Vec<u8>> {
        let options = Nvrtc::list_options(source, self.architecture).join(" ");
        let key = [&source.text, self.nvrtc.version(), &options];
        let entry = CacheEntry::new(source.name, &key, "cubin").ok();
        if let Some(entry) = &entry
            && let Ok(image) = std::fs::read(entry.path())
        {
            return Ok(image);
        }
        let image = self.nvrtc.compile(source, self.architecture)?.image;
        if let Some(entry) = entry {
            let _ = entry.write(&image);
        }
        Ok(image)
    }
}

impl Executor for CudaExecutor {
    fn multiprocessor_count(&self) -> usize {
        self.multiprocessor_count
    }

    fn load_kernel(&self, source: KernelSource) -> Result<Arc<dyn LoadedKernel>> {
        let image = self.read_or_compile(&source)?;
        self.context.bind_to_thread()?;
        // SAFETY: `image` is NVRTC's output. The module is never unloaded, since graphs refer to it.
        let function = unsafe {
            let module = result::module::load_data(image.as_ptr().cast())?;
            result::module::get_function(module, CString::new(source.name)?)?
        };
        Ok(Arc::new(CudaKernel {
            context: self.context.clone(),
            function,
            get_stream: self.get_stream,
            block_size: source.block_size,
            shared_memory_bytes: source.shared_memory_bytes,
        }))
    }
}

struct CudaKernel {
    context: Arc<CudaContext>,
    function: CUfunction,
    get_stream: GetStream,
    block_size: u32,
    shared_memory_bytes: u32,
}

// SAFETY: a function handle is valid on every thread that has bound its context.
unsafe impl Send for CudaKernel {}
unsafe impl Sync for CudaKernel {}

impl LoadedKernel for CudaKernel {
    unsafe fn launch(&self, [x, y]: [u32; 2], parameters: &mut [*mut c_void]) -> Result<()> {
        self.context.bind_to_thread()?;
        // SAFETY: the caller guarantees `parameters`, and the driver copies them during the call.
        unsafe {
            result::launch_kernel(
                self.function,
                (x, y, 1),
                (self.block_size, 1, 1),
                self.shared_memory_bytes,
                (self.get_stream)()?,
                parameters,
            )?;
        }
        Ok(())
    }
}
