//! Turns the abort that follows a failed allocation into an error message and status 1.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use baton_kernels::Allocator;
use signal_hook::consts::SIGABRT;
use signal_hook::low_level;

use crate::exit_status;

static MESSAGE: OnceLock<String> = OnceLock::new();

/// From now on, a process that runs out of host memory prints `advice` and exits.
#[expect(
    unsafe_code,
    reason = "stable Rust has no hook for a failed allocation"
)]
pub fn install_allocation_failure_handler(advice: &str) -> Result<()> {
    if MESSAGE.set(format!("error: the host {advice}\n")).is_err() {
        return Ok(());
    }
    let handle_signal = || {
        if let Some(message) = MESSAGE.get().filter(|_| Allocator::has_failed()) {
            // SAFETY: the pointer and the length are those of one live string.
            unsafe { libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len()) };
            low_level::exit(exit_status::FAILED.into());
        }
    };
    // SAFETY: the handler only reads initialized memory, and calls `write` and `_exit`, which are
    // async-signal-safe. If it returns, `abort` still ends the process.
    unsafe { low_level::register(SIGABRT, handle_signal) }
        .map(drop)
        .context("cannot handle SIGABRT")
}
