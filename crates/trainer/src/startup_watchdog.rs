//! Ends a process whose startup outlasts a stop signal or its time limit.
//!
//! Opening data can take minutes or block, and cannot be interrupted. Nothing is unsaved yet.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::process_context::ProcessContext;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A startup that ends within this time after a signal, or after the process began, is not interrupted.
const GRACE_PERIOD: Duration = Duration::from_secs(3);

/// Watches until it is dropped.
pub struct StartupWatchdog {
    _sender: Sender<()>,
}

impl StartupWatchdog {
    /// The process exits with `exit_status` on a signal, or `time_limit_seconds` after it began.
    pub fn start(
        process: &ProcessContext,
        time_limit_seconds: Option<f64>,
        exit_status: u8,
    ) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let (signals, start_time, is_main) = (
            process.signals.clone(),
            process.start_time,
            process.group.rank() == 0,
        );
        // Startup always exceeds a time limit below 1 second, which serves to save the initial state and stop.
        let time_limit = (time_limit_seconds.filter(|&seconds| seconds >= 1.0))
            .map(|seconds| Duration::from_secs_f64(seconds).max(GRACE_PERIOD));
        let watch_signals = move || {
            let mut signal_time = None;
            while receiver.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let message = match signals.received() {
                    Some(name)
                        if signal_time.get_or_insert_with(Instant::now).elapsed()
                            > GRACE_PERIOD =>
                    {
                        format!("Stopped by {name} during startup.")
                    }
                    _ if time_limit.is_some_and(|time_limit| {
                        start_time.elapsed() + POLL_INTERVAL > time_limit
                    }) =>
                    {
                        "Stopped by the time limit during startup, with no time for a step; raise \
                         GENERAL.TIME_TO_RUN or the job's limit."
                            .into()
                    }
                    _ => continue,
                };
                if is_main {
                    log::info!("{message}");
                }
                signal_hook::low_level::exit(exit_status.into());
            }
        };
        (thread::Builder::new()
            .name("startup watchdog".into())
            .spawn(watch_signals))
        .context("cannot start a thread")?;
        Ok(Self { _sender: sender })
    }
}
