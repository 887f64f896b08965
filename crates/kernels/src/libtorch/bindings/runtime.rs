//! The bindings for devices, streams, graphs, memory and tracing.
//!
//! SAFETY (all blocks): pointers are borrowed for the call, and the C++ side catches every
//! exception.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use anyhow::Result;
use cudarc::driver::sys::CUstream;
use tch::Tensor;
use torch_sys::C_tensor;

use super::{ErrorMessage, TensorPointer, convert_error, unwind_on_error};

/// The name and the duration in seconds of each kernel that ran.
type Trace = Vec<(String, f64)>;

unsafe extern "C" {
    safe fn baton_cuda_version() -> u32;
    fn baton_library_path(out: *mut *const c_char) -> ErrorMessage;
    fn baton_device_count(out: *mut c_int) -> ErrorMessage;
    fn baton_sleep(cycles: i64) -> ErrorMessage;
    fn baton_start_trace() -> ErrorMessage;
    fn baton_stop_trace(
        visit: extern "C" fn(*mut c_void, *const c_char, u64),
        context: *mut c_void,
    ) -> ErrorMessage;
    fn baton_new_pool(out: *mut [u64; 2]) -> ErrorMessage;
    fn baton_pin(host: TensorPointer, out: *mut *mut C_tensor) -> ErrorMessage;
    fn baton_configure_cudnn() -> ErrorMessage;
    fn baton_new_stream(device: c_int, out: *mut CUstream) -> ErrorMessage;
    fn baton_current_stream(out: *mut CUstream) -> ErrorMessage;
    fn baton_use_stream(device: c_int, stream: CUstream) -> ErrorMessage;
    fn baton_peak_memory(device: c_int, out: *mut i64) -> ErrorMessage;
    fn baton_release_cached_memory() -> ErrorMessage;
    fn baton_graph_begin(pool: *const [u64; 2], out: *mut *mut c_void) -> ErrorMessage;
    fn baton_graph_end(graph: *mut c_void) -> ErrorMessage;
    fn baton_graph_replay(graph: *mut c_void) -> ErrorMessage;
    fn baton_graph_free(graph: *mut c_void) -> ErrorMessage;
}

/// libtorch's CUDA version, such as 13000 for 13.0, or 0 if it has no CUDA.
pub fn get_cuda_version() -> u32 {
    baton_cuda_version()
}

/// The directory of the libtorch that this process has loaded.
pub fn find_library_directory() -> Result<PathBuf> {
    let mut path = null();
    convert_error(unsafe { baton_library_path(&mut path) })?;
    let path = Path::new(OsStr::from_bytes(
        unsafe { CStr::from_ptr(path) }.to_bytes(),
    ));
    Ok(path.with_file_name(""))
}

/// Fails, with CUDA's reason, instead of returning 0.
pub fn count_cuda_devices() -> Result<usize> {
    let mut count = 0;
    convert_error(unsafe { baton_device_count(&mut count) })?;
    Ok(count as usize)
}

/// Queues a kernel that only waits.
pub fn queue_sleep(cycles: i64) {
    unwind_on_error(unsafe { baton_sleep(cycles) });
}

/// Traces the kernels that run during `run`.
pub fn trace_kernels(run: &mut dyn FnMut() -> Result<()>) -> Result<Trace> {
    extern "C" fn push_event(trace: *mut c_void, name: *const c_char, nanoseconds: u64) {
        let (trace, name) = unsafe { (&mut *trace.cast::<Trace>(), CStr::from_ptr(name)) };
        trace.push((name.to_string_lossy().into(), nanoseconds as f64 * 1e-9));
    }
    convert_error(unsafe { baton_start_trace() })?;
    let (outcome, mut trace) = (run(), Trace::new());
    convert_error(unsafe { baton_stop_trace(push_event, (&raw mut trace).cast()) })?;
    outcome.map(|()| trace)
}

/// A copy in page-locked memory. tch's own form passes an argument that libtorch warns of at each
/// call.
pub fn pin(host: &Tensor) -> Tensor {
    let mut out = null_mut();
    unwind_on_error(unsafe { baton_pin(host.as_ptr(), &mut out) });
    unsafe { Tensor::from_ptr(out) }
}

/// Makes cuDNN time its algorithms, and never round fp32 operands to TF32, in the entire process.
pub fn configure_cudnn() -> Result<()> {
    convert_error(unsafe { baton_configure_cudnn() })
}

/// The stream that this thread's operations go to.
pub fn current_stream() -> Result<CUstream> {
    let mut stream = null_mut();
    convert_error(unsafe { baton_current_stream(&mut stream) })?;
    Ok(stream)
}

/// The peak memory that libtorch has reserved on the GPU.
pub fn peak_memory(device: usize) -> Result<u64> {
    let mut bytes = 0;
    convert_error(unsafe { baton_peak_memory(device as c_int, &mut bytes) })?;
    Ok(bytes as u64)
}

pub fn release_cached_memory() {
    unwind_on_error(unsafe { baton_release_cached_memory() });
}

/// One of libtorch's CUDA streams, which live as long as the process.
#[derive(Clone, Copy)]
pub struct Stream {
    device: c_int,
    pub raw: CUstream,
}

// SAFETY: CUDA's streams may be used from any thread.
unsafe impl Send for Stream {}
unsafe impl Sync for Stream {}

impl Stream {
    /// Also makes `device` this thread's GPU.
    pub fn new(device: usize) -> Result<Self> {
        let mut stream = Self {
            device: device as c_int,
            raw: null_mut(),
        };
        convert_error(unsafe { baton_new_stream(stream.device, &mut stream.raw) })?;
        Ok(stream)
    }

    /// The one that this thread's operations on `device` go to.
    pub fn get_current(device: usize) -> Result<Self> {
        Ok(Self {
            device: device as c_int,
            raw: current_stream()?,
        })
    }

    /// Sends this thread's operations to the stream.
    pub fn enter(self) {
        unwind_on_error(unsafe { baton_use_stream(self.device, self.raw) });
    }
}

/// The name of a memory pool for graphs. The pool exists while a graph that uses it does.
#[derive(Clone, Copy)]
pub struct MemoryPool([u64; 2]);

impl MemoryPool {
    pub fn new() -> Self {
        let mut id = [0; 2];
        unwind_on_error(unsafe { baton_new_pool(&mut id) });
        Self(id)
    }
}

/// A CUDA graph.
pub struct Graph(*mut c_void);

// SAFETY: nothing in it belongs to a thread once the capture has ended.
unsafe impl Send for Graph {}

impl Graph {
    /// Captures the operations of `work` without running them. Their memory comes from `pool`.
    pub fn capture<T>(pool: MemoryPool, work: impl FnOnce() -> T) -> (Self, T) {
        let mut graph = null_mut();
        unwind_on_error(unsafe { baton_graph_begin(&pool.0, &mut graph) });
        // A stream that is left in capture mode would make every later call fail, and hide the
        // cause.
        let result = catch_unwind(AssertUnwindSafe(work));
        let end_error = unsafe { baton_graph_end(graph) };
        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        unwind_on_error(end_error);
        (Self(graph), result)
    }

    pub fn replay(&self) {
        unwind_on_error(unsafe { baton_graph_replay(self.0) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        unsafe { baton_graph_free(self.0) };
    }
}
