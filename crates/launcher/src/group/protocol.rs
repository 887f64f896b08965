//! The messages between the supervisor and a worker: a [`WorkerSpec`] at spawn, and at most one
//! [`WorkerFailure`] in return.

use std::env;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use baton_trainer::stop::STOP_SIGNALS;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::getppid;
use serde::{Deserialize, Serialize};

/// The environment variable that holds a worker's serialized [`WorkerSpec`].
pub const SPEC_VARIABLE: &str = "BATON_WORKER_SPEC";

/// The signals that request a checkpoint and a stop. A worker is spawned with them blocked, so a
/// signal that arrives before its handlers are installed stays pending instead of terminating it.
pub fn get_stop_signals() -> SigSet {
    let signals = STOP_SIGNALS.into_iter();
    signals
        .flat_map(|(number, _)| Signal::try_from(number))
        .collect()
}

/// A worker's spawn arguments, in addition to the command line that it shares with the supervisor.
#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerSpec {
    /// The supervisor's process ID.
    pub supervisor_pid: u32,
    /// The worker's rank.
    pub rank: usize,
    /// The number of ranks.
    pub world_size: usize,
    /// Unique to this launch of the group.
    pub launch_id: String,
    /// How long the supervisor had been running, which counts against the time limit.
    pub elapsed: Duration,
    /// The config file, as resolved by the supervisor.
    pub config_path: std::path::PathBuf,
    /// The command line's overrides, as resolved by the supervisor.
    pub overrides: Vec<String>,
    /// With `GENERAL.RESUME=false`, the overrides that select the new run. They follow `overrides`.
    pub run_name_overrides: Vec<String>,
}

impl WorkerSpec {
    /// Returns this process's spec if a supervisor spawned it, and sets its parent-death signal.
    /// Call it on the main thread, once the signal handlers are installed.
    pub fn from_environment() -> Result<Option<Self>> {
        let Ok(text) = env::var(SPEC_VARIABLE) else {
            return Ok(None);
        };
        let spec: Self = serde_json::from_str(&text).with_context(|| {
            format!("cannot parse the internal environment variable {SPEC_VARIABLE}")
        })?;
        #[cfg(target_os = "linux")]
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)
            .context("cannot set the parent-death signal")?;
        let is_supervisor_alive = getppid().as_raw() as u32 == spec.supervisor_pid;
        ensure!(is_supervisor_alive, "the supervisor process has exited");
        get_stop_signals().thread_unblock()?;
        Ok(Some(spec))
    }
}

/// Why a worker failed. If several fail, the first variant in this order is the root cause.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FailureCause {
    /// It was terminated by a signal.
    Killed,
    /// It returned an error, which a restart would reproduce.
    Error,
    /// It exited without a report, as after a panic.
    Crashed,
    /// It identified a stalled rank.
    Stalled,
    /// It timed out in a collective operation, without identifying the stalled rank.
    TimedOut,
    /// Another rank exited.
    PeerExited,
}

/// The failure that a worker sends to the supervisor before it exits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerFailure {
    /// The kind of failure.
    pub cause: FailureCause,
    /// The exit code for the entire command.
    pub exit_code: u8,
    /// The error message.
    pub message: String,
}

impl WorkerFailure {
    /// Sends the failure to the supervisor, over the socket that is this worker's stdin.
    pub fn send_to_supervisor(&self) -> io::Result<()> {
        let mut socket = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.write_all(&serde_json::to_vec(self)?)
    }
}
