//! Runs one rank of a multi-process group: rendezvous, the command under a watchdog, and exit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use baton_collective::{Collective, PeerError, StallLocation, WatchdogGroup};
use baton_config::Config;
use baton_trainer::{Failure, Outcome, ProcessContext};
use signal_hook::low_level::exit;

use super::protocol::{FailureCause, WorkerFailure};
use super::rank_info::{Launcher, RankInfo};
use super::{CommandSpec, RankFn, affinity, backend};
use crate::config_loader::load_run_config;
use baton_trainer::exit_status::{BAD_SETUP, FAILED, STOPPED};

/// The watchdog fires this long after the communication backend's timeout, whose error can
/// identify the stalled rank.
const WATCHDOG_DELAY: Duration = Duration::from_secs(2);

/// Runs `rank_fn` as the rank that `rank_info` describes. `run_name_overrides` select a new run,
/// and follow the command line's overrides. On failure the process exits.
pub fn run_rank(
    command_spec: &CommandSpec,
    rank_info: &RankInfo,
    run_name_overrides: Vec<String>,
    rank_fn: RankFn,
) -> Outcome {
    baton_trainer::logging::set_rank(rank_info.rank);
    let run_name_was_generated = !run_name_overrides.is_empty();
    let (config, group) = match load_config_and_join(command_spec, rank_info, run_name_overrides) {
        Ok(joined) => joined,
        Err(error) => exit_on_failure(
            rank_info,
            error.downcast_ref().copied(),
            Failure::Setup(error),
        ),
    };
    let run_in_group = || {
        if rank_info.launcher != Launcher::Supervisor {
            affinity::partition_shared_cpus(&*group).map_err(Failure::Setup)?;
        }
        let process_context = ProcessContext {
            start_time: command_spec.start_time,
            signals: command_spec.signals.clone(),
            group: group.clone(),
            local_rank: rank_info.local_rank,
            job_seconds: broadcast_job_time_limit(&*group, command_spec.start_time)
                .map_err(Failure::Setup)?,
            run_name_was_generated,
        };
        let outcome = rank_fn(&config, &process_context)?;
        group.finish().map_err(Failure::Training)?;
        Ok(outcome)
    };
    match run_in_group() {
        // srun kills the other ranks at the first nonzero exit code, and would report them as
        // killed. A process that is already exiting keeps its code, so all exit immediately.
        Ok(Outcome::Stopped) if rank_info.launcher == Launcher::Srun => exit(STOPPED.into()),
        Ok(outcome) => outcome,
        Err(failure) => exit_on_failure(rank_info, group.peer_error(), failure),
    }
}

fn load_config_and_join(
    command_spec: &CommandSpec,
    rank_info: &RankInfo,
    run_name_overrides: Vec<String>,
) -> Result<(Config, Arc<WatchdogGroup>)> {
    let mut rank_overrides = vec![
        format!("GENERAL.WORLD_SIZE={}", rank_info.world_size),
        format!("GENERAL.LOCAL_RANK={}", rank_info.local_rank),
    ];
    if rank_info.launcher == Launcher::Supervisor {
        // The supervisor may have resolved this count from `GENERAL.DEVICES: auto`.
        rank_overrides.push(format!("GENERAL.NUM_GPUS={}", rank_info.world_size));
    }
    let config = load_run_config(
        command_spec.config_path,
        &[command_spec.overrides, &run_name_overrides, &rank_overrides].concat(),
        command_spec.used_splits,
    )?;
    let seconds = config.general.stall_seconds;
    let timeout = if seconds > 0.0 {
        Duration::from_secs_f64(seconds)
    } else {
        Duration::MAX
    };
    let stalled_rank = rank_info.clone();
    let on_stall = move |location| {
        let (cause, description) = match location {
            StallLocation::BetweenCollectives => (
                FailureCause::Stalled,
                "stalled outside a collective operation",
            ),
            StallLocation::InCollective => {
                (FailureCause::TimedOut, "waited in a collective operation")
            }
        };
        let message = format!(
            "rank {} {description} for {seconds} s (GENERAL.STALL_SECONDS)",
            stalled_rank.rank
        );
        report_and_exit(&stalled_rank, cause, FAILED, message)
    };
    let join_group = || backend::join_group(&config, rank_info, timeout);
    let group = WatchdogGroup::join(timeout.saturating_add(WATCHDOG_DELAY), on_stall, join_group)?;
    Ok((config, Arc::new(group)))
}

/// Collective. Only rank 0 queries Slurm, to limit the load on the cluster's controller.
fn broadcast_job_time_limit(group: &dyn Collective, start_time: Instant) -> Result<Option<f64>> {
    let seconds = (group.rank() == 0).then(|| crate::slurm::read_job_time_limit(start_time));
    let mut bytes = seconds.flatten().unwrap_or(f64::INFINITY).to_le_bytes();
    group.broadcast(&mut bytes)?;
    Ok(Some(f64::from_le_bytes(bytes)).filter(|seconds| seconds.is_finite()))
}

/// Reports `peer_error` if there is one, since `failure` is then only its consequence.
fn exit_on_failure(rank_info: &RankInfo, peer_error: Option<PeerError>, failure: Failure) -> ! {
    let prefix_rank = |error: Error| format!("rank {}: {error:#}", rank_info.rank);
    let (cause, exit_code, message) = match (peer_error, failure) {
        (Some(peer_error @ PeerError::Exited { .. }), _) => {
            (FailureCause::PeerExited, FAILED, peer_error.to_string())
        }
        (Some(peer_error), _) => (
            FailureCause::Stalled,
            FAILED,
            format!("{peer_error} (GENERAL.STALL_SECONDS)"),
        ),
        (None, Failure::Setup(error)) => (FailureCause::Error, BAD_SETUP, prefix_rank(error)),
        (None, Failure::Training(error)) => (FailureCause::Error, FAILED, prefix_rank(error)),
    };
    report_and_exit(rank_info, cause, exit_code, message)
}

/// Sends the failure to the supervisor, or else prints it, and exits. Skips exit handlers, since a
/// library's handler may block on an unresponsive device or rank.
fn report_and_exit(rank_info: &RankInfo, cause: FailureCause, exit_code: u8, message: String) -> ! {
    let failure = WorkerFailure {
        cause,
        exit_code,
        message,
    };
    if rank_info.launcher != Launcher::Supervisor || failure.send_to_supervisor().is_err() {
        log::error!("{}", failure.message);
    }
    exit(exit_code.into())
}
