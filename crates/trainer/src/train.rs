//! The entry point of training, and its outcomes.

use anyhow::{Error, Result};
use baton_config::{Config, Split};

use crate::datasets::{open_dataset, open_required_dataset};
use crate::exit_status;
use crate::inherited_keys::inherit_for_training;
use crate::model::{Model, TaskFactory};
use crate::process_context::ProcessContext;
use crate::startup_watchdog::StartupWatchdog;
use crate::trainer::Trainer;
use crate::validation::BestMetricError;

/// How a launch ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// All the work is done.
    Finished,
    /// Stopped early with a checkpoint; the next launch resumes from it.
    Stopped,
}

/// Why a launch failed.
#[derive(Debug)]
pub enum Failure {
    /// An invalid config or dataset, detected before the first step.
    Setup(Error),
    /// Anything else.
    Training(Error),
}

/// Collective. Trains the task that `task_factory` constructs, from where its run stopped.
pub fn train(
    config: &Config,
    process: &ProcessContext,
    task_factory: TaskFactory,
) -> Result<Outcome, Failure> {
    let time_limit = process.get_time_limit_seconds(config);
    let watchdog = StartupWatchdog::start(process, time_limit, exit_status::STOPPED)
        .map_err(Failure::Setup)?;
    let config = &inherit_for_training(config, &*process.group).map_err(Failure::Setup)?;
    let model = Model::new(config, process, task_factory).map_err(Failure::Setup)?;
    let train_data =
        open_required_dataset(config, &*model.task, Split::Train).map_err(Failure::Setup)?;
    let val_data = open_dataset(&*model.task, Split::Val).map_err(Failure::Setup)?;
    let Some(mut trainer) =
        Trainer::resume(&model, process, train_data, val_data).map_err(Failure::Setup)?
    else {
        (model.backend.close_communicators()).map_err(Failure::Training)?;
        return Ok(Outcome::Finished);
    };
    drop(watchdog);
    let outcome = trainer
        .run()
        .and_then(|stop_reason| trainer.finish(stop_reason))
        .and_then(|outcome| model.backend.close_communicators().map(|()| outcome));
    if outcome.is_err() {
        // Freeing a device that waits for a dead rank would hang before the error is shown.
        std::mem::forget(model.backend.clone());
    }
    outcome.map_err(|error| match error.is::<BestMetricError>() {
        true => Failure::Setup(error),
        false => Failure::Training(error),
    })
}
