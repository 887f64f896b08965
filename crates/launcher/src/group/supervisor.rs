//! The supervisor: spawns one worker per device, monitors them, and restarts the group on a crash.

use std::path::Path;
use std::process::{self, Command};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use anyhow::{Context, Result};
use baton_config::General;
use baton_trainer::checkpoint::Run;
use baton_trainer::stop::Signals;
use nix::sys::signal::Signal;

use super::protocol::{FailureCause, WorkerFailure, WorkerSpec};
use super::worker::Worker;
use super::{CommandSpec, affinity};
use baton_trainer::exit_status::FAILED;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// After a failure, how long to wait for the other workers' reports, which may identify its cause.
const FAILURE_REPORT_TIMEOUT: Duration = Duration::from_secs(1);
/// Successful workers exit together, but releasing device memory can be slow.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs this command line on `GENERAL.NUM_GPUS` ranks. Returns their exit code, or the root
/// cause of the failure that was not followed by a restart.
pub fn supervise_workers(
    command_spec: &CommandSpec,
    general: &General,
) -> Result<Result<u8, WorkerFailure>> {
    let max_restarts = if command_spec.is_training {
        general.max_restarts
    } else {
        0
    };
    let mut run_name_overrides = Vec::new();
    if command_spec.is_training && !general.resume {
        // Generate the run name once, so that a restart resumes that run instead of creating another.
        let run = Run::open(
            &general.checkpoint_dir,
            &general.summary_dir,
            &general.run_name,
            false,
        )?;
        if run.name() != general.run_name {
            let (old_name, new_name) = (&general.run_name, run.name());
            log::info!(
                "the run {old_name} exists and GENERAL.RESUME is false; the new run is {new_name}"
            );
        }
        let name = serde_json::to_string(run.name())?;
        run_name_overrides = vec![
            format!("GENERAL.RUN_NAME=!!str {name}"),
            "GENERAL.RESUME=true".into(),
        ];
    }
    let executable = env::current_exe().context("cannot determine the executable's path")?;
    let mut restart_count = 0;
    loop {
        let mut workers = spawn_workers(
            &executable,
            general.num_gpus,
            command_spec,
            &run_name_overrides,
        )?;
        let exit_result = monitor_workers(&mut workers, &command_spec.signals)?;
        workers
            .iter()
            .for_each(|worker| worker.send_signal(Signal::SIGKILL));
        drop(workers);
        match exit_result {
            Err(WorkerFailure { cause, message, .. })
                if cause != FailureCause::Error
                    && restart_count < max_restarts
                    && command_spec.signals.received().is_none() =>
            {
                restart_count += 1;
                log::warn!(
                    "{message}; restart {restart_count} of {max_restarts}, from the last checkpoint"
                );
            }
            exit_result => return Ok(exit_result),
        }
    }
}

fn spawn_workers(
    executable: &Path,
    world_size: usize,
    command_spec: &CommandSpec,
    run_name_overrides: &[String],
) -> Result<Vec<Worker>> {
    let supervisor_pid = process::id();
    // The PID alone is not unique: containers can share sockets without sharing a PID namespace.
    let launch_id = format!("{supervisor_pid} {:?}", SystemTime::now());
    let cpus = affinity::list_allowed_cpus();
    // Unlike the affinity mask, this respects a container's CPU quota.
    let thread_count =
        thread::available_parallelism().map_or(1, |total| (total.get() / world_size).max(1));
    let spawn_worker = |rank| {
        let mut command = Command::new(executable);
        command.args(env::args_os().skip(1));
        for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
            if env::var_os(name).is_none() {
                command.env(name, thread_count.to_string());
            }
        }
        let spec = WorkerSpec {
            supervisor_pid,
            rank,
            world_size,
            launch_id: launch_id.clone(),
            elapsed: command_spec.start_time.elapsed(),
            config_path: command_spec.config_path.into(),
            overrides: command_spec.overrides.into(),
            run_name_overrides: run_name_overrides.to_vec(),
        };
        // A child inherits this thread's affinity, so it is pinned before its first allocation.
        affinity::set_affinity(affinity::get_partition(&cpus, rank, world_size));
        Worker::spawn(command, &spec).with_context(|| format!("cannot spawn rank {rank}"))
    };
    let workers = (0..world_size).map(spawn_worker).collect();
    affinity::set_affinity(&cpus);
    workers
}

/// Forwards signals until all workers have exited, or until a timeout after the first exit.
fn monitor_workers(workers: &mut [Worker], signals: &Signals) -> Result<Result<u8, WorkerFailure>> {
    let (mut forwarded_signal, mut first_exit_time) = (None, None);
    loop {
        let received_signal = signals.received();
        if let Some(name) = received_signal.filter(|_| received_signal != forwarded_signal) {
            let signal = name.parse()?;
            workers.iter().for_each(|worker| worker.send_signal(signal));
            forwarded_signal = received_signal;
        }
        for worker in &mut *workers {
            worker.poll_exit().context("cannot wait for a rank")?;
        }
        let list_exit_results = || {
            workers
                .iter()
                .filter_map(|worker| worker.exit_result.as_ref())
        };
        let failures = list_exit_results().filter_map(|exit_result| exit_result.as_ref().err());
        let root_cause = failures.min_by_key(|failure| failure.cause);
        if let Some(exit_result) = list_exit_results().next() {
            let elapsed = first_exit_time.get_or_insert_with(Instant::now).elapsed();
            let running_rank = workers
                .iter()
                .position(|worker| worker.exit_result.is_none());
            match (root_cause, running_rank) {
                (None, None) => return Ok(exit_result.clone()),
                (Some(failure), _)
                    if running_rank.is_none() || elapsed > FAILURE_REPORT_TIMEOUT =>
                {
                    return Ok(Err(failure.clone()));
                }
                (None, Some(rank)) if elapsed > EXIT_TIMEOUT => {
                    return Ok(Err(WorkerFailure {
                        cause: FailureCause::Stalled,
                        exit_code: FAILED,
                        message: format!(
                            "rank {rank} did not exit within {EXIT_TIMEOUT:?} of the other ranks"
                        ),
                    }));
                }
                _ => {}
            }
        }
        thread::sleep(POLL_INTERVAL);
    }
}
