//! The process-wide allocator and thread pool, on which the CPU kernels' speed depends.
//!
//! Transparent huge pages slow a short first launch (1.13 s against 0.65 s), and stay enabled for long
//! runs.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;

use mimalloc::MiMalloc;

/// The allocator that a program should install with `#[global_allocator]`: mimalloc.
///
/// A step frees and reallocates the same large buffers. The system's allocator would return them
/// to the kernel each time, and the page faults would cost as much as the arithmetic.
pub struct Allocator;

thread_local! {
    static HAS_FAILED: Cell<bool> = const { Cell::new(false) };
}

impl Allocator {
    /// Whether an allocation of this thread has failed. It is async-signal-safe.
    pub fn has_failed() -> bool {
        HAS_FAILED.get()
    }

    /// Returns freed memory to the operating system now, so that the resident size is that in use.
    pub fn release_free_memory() {
        mimalloc::collect(true);
    }
}

#[inline]
fn record_failure(pointer: *mut u8) -> *mut u8 {
    if pointer.is_null() {
        HAS_FAILED.set(true);
    }
    pointer
}

// SAFETY: each method forwards its arguments, and so its caller's guarantees, to `MiMalloc`.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_failure(unsafe { MiMalloc.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_failure(unsafe { MiMalloc.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, pointer: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        record_failure(unsafe { MiMalloc.realloc(pointer, layout, new_size) })
    }

    #[inline]
    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        unsafe { MiMalloc.dealloc(pointer, layout) }
    }
}

/// Much longer than a step, so that only idle memory is returned to the operating system.
const PURGE_DELAY_MILLISECONDS: std::ffi::c_long = 600_000;

/// Tunes the process for training. Call it first, on the thread that will train.
pub fn prepare_process() {
    mimalloc::option_set(
        mimalloc::sys::mi_option_purge_delay,
        PURGE_DELAY_MILLISECONDS,
    );
    #[cfg(feature = "libtorch")]
    disable_graph_registration_for_expandable_segments();
    // As one of the pool's threads, the caller need not sleep and be woken for each operation.
    // If the program has already set up the pool, that one is used.
    let _ = rayon::ThreadPoolBuilder::new()
        .use_current_thread()
        .build_global();
}

/// NCCL registers the buffers of a captured call, which is an illegal access if libtorch maps them
/// in expandable segments.
#[cfg(feature = "libtorch")]
fn disable_graph_registration_for_expandable_segments() {
    const VARIABLE: &str = "NCCL_GRAPH_REGISTER";
    let has_expandable_segments = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]
        .into_iter()
        .filter_map(|name| std::env::var(name).ok())
        .any(|options| {
            options
                .replace(' ', "")
                .contains("expandable_segments:True")
        });
    if has_expandable_segments && std::env::var_os(VARIABLE).is_none() {
        // SAFETY: the thread pool, libtorch and NCCL have not started any thread that calls getenv.
        unsafe { std::env::set_var(VARIABLE, "0") };
    }
}
