//! Device errors. Burn's operations cannot return one, so they propagate by unwinding.

use std::fmt;
use std::panic::{self, AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Once;

use anyhow::{Error, Result};

/// Unwinds to [`catch_device_error`] if `result` is an error.
pub(crate) fn unwrap_or_unwind<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| resume_unwind(Box::new(error)))
}

/// The device has too little memory for the work.
#[derive(Debug)]
pub struct OutOfMemory;

impl fmt::Display for OutOfMemory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("the device is out of memory")
    }
}

impl std::error::Error for OutOfMemory {}

/// Matches the GPU libraries' out-of-memory messages, which Burn turns into panics.
fn indicates_out_of_memory(message: &str) -> bool {
    [
        "out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUDA_ERROR_OUT_OF_MEMORY",
        "can't allocate buffer",
    ]
    .iter()
    .any(|pattern| message.contains(pattern))
}

/// Runs tensor operations, and returns the failure of a device or of another rank as an error.
pub fn catch_device_error<T>(work: impl FnOnce() -> T) -> Result<T> {
    static INSTALL_HOOK: Once = Once::new();
    INSTALL_HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !panic.payload_as_str().is_some_and(indicates_out_of_memory) {
                previous_hook(panic);
            }
        }));
    });
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| match payload.downcast::<Error>() {
        Ok(error) if indicates_out_of_memory(&format!("{error:#}")) => OutOfMemory.into(),
        Ok(error) => *error,
        Err(payload)
            if payload
                .downcast_ref::<String>()
                .is_some_and(|message| indicates_out_of_memory(message)) =>
        {
            OutOfMemory.into()
        }
        Err(payload) => resume_unwind(payload),
    })
}
