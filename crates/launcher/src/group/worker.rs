//! The supervisor's handle to a worker process.

use std::io::{self, BufRead, BufReader, IsTerminal, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;

use super::protocol::{self, FailureCause, WorkerFailure, WorkerSpec};
use baton_trainer::exit_status::{FAILED, FINISHED, STOPPED};

/// A process in uninterruptible sleep (in a driver or a file system) survives SIGKILL, and must
/// not block the supervisor.
const REAP_TIMEOUT: Duration = Duration::from_secs(2);

/// The child process of one rank. It is killed on drop.
pub struct Worker {
    rank: usize,
    child: Child,
    failure_socket: UnixStream,
    /// The bytes read from `failure_socket` so far.
    failure_bytes: Vec<u8>,
    stderr_forwarder: Option<JoinHandle<()>>,
    /// The exit code or the failure; `None` while the process runs.
    pub exit_result: Option<Result<u8, WorkerFailure>>,
}

impl Worker {
    /// Spawns `command` as the rank that `spec` describes.
    pub fn spawn(mut command: Command, spec: &WorkerSpec) -> Result<Self> {
        let rank = spec.rank;
        let (failure_socket, worker_socket) = UnixStream::pair()?;
        failure_socket.set_nonblocking(true)?;
        command.env(protocol::SPEC_VARIABLE, serde_json::to_string(spec)?);
        command.stdin(OwnedFd::from(worker_socket));
        // Only rank 0 inherits stderr, so only it draws a progress bar.
        if rank > 0 {
            command.stderr(Stdio::piped());
        }
        protocol::get_stop_signals().thread_block()?;
        let child = command.spawn();
        protocol::get_stop_signals().thread_unblock()?;
        let mut process = Self {
            rank,
            child: child?,
            failure_socket,
            failure_bytes: Vec::new(),
            stderr_forwarder: None,
            exit_result: None,
        };
        if let Some(stderr) = process.child.stderr.take() {
            // Each line overwrites the progress bar, which rank 0 then redraws below it.
            let clear_line = if io::stderr().is_terminal() {
                "\r\x1b[K"
            } else {
                ""
            };
            process.stderr_forwarder = Some(thread::Builder::new().spawn(move || {
                for line in BufReader::new(stderr).split(b'\n').map_while(Result::ok) {
                    log::info!(
                        "{clear_line}[rank {rank}] {}",
                        String::from_utf8_lossy(&line)
                    );
                }
            })?);
        }
        Ok(process)
    }

    /// Sends a signal, unless the process has been reaped and its PID may have been reused.
    pub fn send_signal(&self, signal: Signal) {
        if self.exit_result.is_none() {
            let _ = signal::kill(Pid::from_raw(self.child.id() as i32), signal);
        }
    }

    /// Updates `exit_result` without blocking.
    pub fn poll_exit(&mut self) -> io::Result<()> {
        if self.exit_result.is_none() {
            let status = self.child.try_wait()?;
            // On `WouldBlock`, the bytes read so far stay in the buffer.
            let _ = self.failure_socket.read_to_end(&mut self.failure_bytes);
            self.exit_result = status.map(|status| self.interpret_exit_status(status));
        }
        Ok(())
    }

    fn interpret_exit_status(&self, status: ExitStatus) -> Result<u8, WorkerFailure> {
        if let Some(Ok(failure)) = serde_json::Deserializer::from_slice(&self.failure_bytes)
            .into_iter()
            .next()
        {
            return Err(failure);
        }
        let (cause, description) = match (status.code(), status.signal().map(Signal::try_from)) {
            (Some(code), _) if [FINISHED, STOPPED].contains(&(code as u8)) => return Ok(code as u8),
            (Some(code), _) => (
                FailureCause::Crashed,
                format!("crashed with exit status {code}"),
            ),
            (_, Some(Ok(Signal::SIGKILL))) => {
                let description = "was killed by SIGKILL, possibly by the out-of-memory killer";
                (FailureCause::Killed, description.into())
            }
            (_, Some(Ok(signal))) => (FailureCause::Killed, format!("was killed by {signal}")),
            _ => (FailureCause::Killed, format!("was killed ({status})")),
        };
        Err(WorkerFailure {
            cause,
            exit_code: FAILED,
            message: format!("rank {} {description}", self.rank),
        })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let start_time = Instant::now();
        let is_forwarding = |thread: &JoinHandle<()>| !thread.is_finished();
        while start_time.elapsed() < REAP_TIMEOUT
            && (matches!(self.child.try_wait(), Ok(None))
                || self.stderr_forwarder.as_ref().is_some_and(is_forwarding))
        {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
