//! Launches a command as a process group.
//!
//! [`run_on_all_ranks`] gives this process one of three roles: the only rank, the supervisor of
//! `GENERAL.NUM_GPUS` worker processes, or one rank of a group that a supervisor, srun, torchrun,
//! mpirun or the user launched.

mod affinity;
mod backend;
mod gpu_isolation;
mod protocol;
mod rank;
mod rank_info;
mod supervisor;
mod worker;

use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, anyhow};
use baton_collective::SingleProcessGroup;
use baton_config::{Backend, Config, Devices, InputKind, Split};
use baton_trainer::stop::Signals;
use baton_trainer::{Failure, Outcome, ProcessContext, create_device_request};

use crate::config_loader::{check_builtin_keys, load_run_config};
use crate::tasks::TaskRegistry;
use baton_trainer::exit_status::{BAD_SETUP, FINISHED};
use protocol::WorkerSpec;
use rank_info::{Launcher, RankInfo};

/// The settings of the command that every rank runs.
pub struct CommandSpec<'a> {
    /// The config file.
    pub config_path: &'a Path,
    /// The command line's config overrides.
    pub overrides: &'a [String],
    /// The splits whose datasets the command opens.
    pub used_splits: &'a [Split],
    /// The time at which this process started.
    pub start_time: Instant,
    /// This process's signal handlers.
    pub signals: Signals,
    /// Whether the command writes checkpoints, from which a crashed group can be restarted.
    pub is_training: bool,
    /// The tasks of this program.
    pub tasks: TaskRegistry,
}

/// The function that each rank runs after the rendezvous.
pub type RankFn<'a> = &'a dyn Fn(&Config, &ProcessContext) -> Result<Outcome, Failure>;

/// Runs `rank_fn` on every rank of the group that the config and the environment describe.
pub fn run_on_all_ranks(
    mut command_spec: CommandSpec,
    rank_fn: RankFn,
) -> Result<Outcome, Failure> {
    if let Some(spec) = WorkerSpec::from_environment().map_err(Failure::Setup)? {
        command_spec.start_time =
            (command_spec.start_time.checked_sub(spec.elapsed)).unwrap_or(command_spec.start_time);
        let rank_info = RankInfo::for_single_node(
            Launcher::Supervisor,
            spec.rank,
            spec.world_size,
            spec.launch_id,
        );
        let command_spec = CommandSpec {
            config_path: &spec.config_path,
            overrides: &spec.overrides,
            ..command_spec
        };
        return Ok(rank::run_rank(
            &command_spec,
            &rank_info,
            spec.run_name_overrides.clone(),
            rank_fn,
        ));
    }
    let (config_path, overrides) = &match command_spec.is_training {
        true => {
            baton_trainer::resolve_training_source(command_spec.config_path, command_spec.overrides)
                .map_err(Failure::Setup)?
        }
        false => (
            command_spec.config_path.into(),
            command_spec.overrides.into(),
        ),
    };
    let command_spec = CommandSpec {
        config_path,
        overrides,
        ..command_spec
    };
    let config = load_run_config(
        command_spec.config_path,
        command_spec.overrides,
        command_spec.used_splits,
    )
    .map_err(Failure::Setup)?;
    check_builtin_keys(&config, command_spec.tasks).map_err(Failure::Setup)?;
    (config.check_command_requests(InputKind::Datasets))
        .map_err(|error| Failure::Setup(error.into()))?;
    affinity::undo_default_mpirun_binding();
    let detected_rank_info = RankInfo::detect(&config.general, &|name| std::env::var(name).ok());
    if let Some(rank_info) = detected_rank_info.map_err(Failure::Setup)? {
        if config.general.allow_cuda && config.general.backend != Backend::Cpu {
            gpu_isolation::configure_nccl_for_isolated_gpus(&rank_info).map_err(Failure::Setup)?;
        }
        return Ok(rank::run_rank(
            &command_spec,
            &rank_info,
            Vec::new(),
            rank_fn,
        ));
    }
    let mut general = config.general.clone();
    if general.devices == Some(Devices::Auto) {
        general.num_gpus = create_device_request(&config, 0).count_gpus().max(1);
    }
    if general.num_gpus == 1 {
        let process_context = ProcessContext {
            start_time: command_spec.start_time,
            signals: command_spec.signals,
            group: Arc::new(SingleProcessGroup),
            local_rank: config.general.local_rank,
            job_seconds: crate::slurm::read_job_time_limit(command_spec.start_time),
            run_name_was_generated: false,
        };
        return rank_fn(&config, &process_context);
    }
    match supervisor::supervise_workers(&command_spec, &general).map_err(Failure::Setup)? {
        Ok(FINISHED) => Ok(Outcome::Finished),
        Ok(_) => Ok(Outcome::Stopped),
        Err(failure) if failure.exit_code == BAD_SETUP => {
            Err(Failure::Setup(anyhow!(failure.message)))
        }
        Err(failure) => Err(Failure::Training(anyhow!(failure.message))),
    }
}
