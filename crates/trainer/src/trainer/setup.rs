//! Builds a [`Trainer`] and its components, and prints what is about to happen.

use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_config::Config;
use baton_data::Dataset;
use baton_models::ParameterKind;

use super::{RunOutputs, Trainer};
use crate::batch_split::resolve_batch_split;
use crate::checkpoint::Run;
use crate::checkpoint_manager::{CheckpointManager, check_free_space};
use crate::config_report::log_config_warnings;
use crate::dataset_loss_weights::DatasetLossWeights;
use crate::deadline::Deadline;
use crate::device_state::DeviceState;
use crate::logging::{Progress, SummaryWriter, log_row};
use crate::lr_schedule::LrSchedule;
use crate::metrics_logger::MetricsLogger;
use crate::model::Model;
use crate::optimizer::Optimizer;
use crate::process_context::ProcessContext;
use crate::rank_agreement::check_ranks_agree;
use crate::resume::StartState;
use crate::run;
use crate::running_stats::RunningStatsUpdater;
use crate::sampler::DistributedBatchSampler;
use crate::save_timer::SaveTimer;
use crate::stop_conditions::StopConditions;
use crate::tensor_files::count_checkpoint_bytes;
use crate::time_advice::TimeAdvisor;
use crate::validation::Validator;

impl<'a> Trainer<'a> {
    /// Collective. A trainer that can take steps, but neither validates nor writes files.
    pub fn new(
        model: &'a Model,
        process: &'a ProcessContext,
        train_data: Arc<dyn Dataset>,
        start: StartState,
    ) -> Result<Self> {
        let (config, group, StartState { mut state, tensors }) =
            (&model.config, model.group(), start);
        let groups = model.layout.list_parameter_groups(config)?;
        let dataset_loss_weights = DatasetLossWeights::new(model, train_data.parts())?;
        let mut sampler = DistributedBatchSampler::new(
            config,
            train_data.parts(),
            state.global_batch_size,
            group.rank(),
            group.world_size(),
        )?;
        check_ranks_agree(model)?;
        let device_state = DeviceState::new(model, &process.group, tensors)?;
        state.batch_split =
            resolve_batch_split(model, process, &*train_data, &state, &device_state)?;
        if let Some(split) = state.batch_split {
            sampler =
                sampler.split_batches(split.micro_batch_count, group.rank(), group.world_size());
        }
        let deadline = Deadline::new(process.start_time, process.get_time_limit_seconds(config));
        Ok(Self {
            model,
            process,
            train_data,
            lr_schedule: LrSchedule::new(config, sampler.steps_per_epoch()),
            sampler,
            dataset_loss_weights,
            optimizer: Optimizer::new(
                &config.train,
                device_state.shard_layout.shard_groups(groups),
            ),
            running_stats_updater: RunningStatsUpdater::default(),
            validator: None,
            stop_conditions: StopConditions {
                signals: process.signals.clone(),
                deadline,
                reserved_save_seconds: 0.0,
            },
            save_timer: SaveTimer::new(config.general.checkpoint_seconds),
            pending_write: None,
            outputs: None,
            device_state,
            first_step: state.step,
            in_flight_step: None,
            state,
        })
    }

    /// Collective. The trainer of the run that the config names, or `None` if that is already finished.
    pub fn resume(
        model: &'a Model,
        process: &'a ProcessContext,
        train_data: Arc<dyn Dataset>,
        val_data: Option<Arc<dyn Dataset>>,
    ) -> Result<Option<Self>> {
        let (start, run) = StartState::find(model, &train_data, process.run_name_was_generated)?;
        let mut trainer = Self::new(model, process, train_data, start)?;
        let (step, total_steps) = (trainer.state.step, trainer.lr_schedule.total_steps);
        if trainer.is_at_end() && trainer.state.final_validation_step == Some(step) {
            if let Some(run) = run {
                ensure!(
                    trainer.state.is_saved(),
                    "the checkpoint to continue is at the end of its run, step {step}; raise GENERAL.TOTAL_STEPS"
                );
                let key = if step < total_steps {
                    "EARLY_STOP_VALIDATIONS"
                } else {
                    "TOTAL_STEPS"
                };
                log::info!(
                    "{} is already finished, at step {step}. Raise GENERAL.{key} to train on, or set GENERAL.RESUME=false for a new run.",
                    run.name()
                );
            }
            return Ok(None);
        }
        trainer.validator = Validator::new(
            model,
            val_data.as_ref(),
            trainer.state.global_batch_size / model.config.train.accumulate.batch_count(),
        )?;
        if (trainer.validator.as_ref()).is_some_and(Validator::has_task_inputs) {
            trainer.state.scores.separate_scores_without_basis();
        }
        if let Some(run) = run {
            check_free_space(
                &model.config.general,
                run.checkpoint_directory(),
                count_checkpoint_bytes(model),
                total_steps.saturating_sub(step),
            )?;
            run::check_log_owner(run.summary_directory(), run.checkpoint_directory())?;
            trainer.log_overview(&run, val_data.as_deref());
            trainer.outputs = Some(trainer.open_outputs(run)?);
        }
        trainer.initialize_save_timer()?;
        Ok(Some(trainer))
    }

    fn open_outputs(&self, run: Run) -> Result<RunOutputs> {
        let (step, run_id, is_resumed) =
            (self.state.step, self.state.run_id, self.state.is_saved());
        let (log_directory, run_directory) = (
            run.summary_directory().to_owned(),
            run.checkpoint_directory().to_owned(),
        );
        let open_summary = move || {
            run::take_over_logs(&log_directory, &run_directory, run_id, is_resumed)?;
            SummaryWriter::open(&log_directory, is_resumed.then_some(step))
        };
        let progress = Progress::new(step, self.lr_schedule.total_steps);
        let mut logger = MetricsLogger::new(
            Box::new(open_summary),
            progress,
            self.sampler.global_batch_size(),
            TimeAdvisor::new(&self.model.config),
        );
        let config = create_saved_config(&self.model.config, run.name())?;
        logger.log_text(step, "config", &config.to_yaml());
        Ok(RunOutputs {
            logger,
            checkpoints: CheckpointManager::new(&config.general, &run)?,
            config,
            is_resumed,
            run,
        })
    }

    fn log_overview(&self, run: &Run, val_data: Option<&dyn Dataset>) {
        let (model, config, step) = (self.model, &self.model.config, self.state.step);
        let count_elements = |kind| model.layout.count_elements(kind);
        let other_count =
            count_elements(ParameterKind::RunningStats) + count_elements(ParameterKind::Frozen);
        let (batch_size, rank_count) =
            (self.sampler.global_batch_size(), model.group().world_size());
        let resuming = match self.state.is_saved() || step > 0 {
            true => format!(", resuming from {step}"),
            false => String::new(),
        };
        log_row("run", format!("{}, from {}", run.name(), config.source()));
        log_row("device", model.describe_device());
        log_row(
            "parameters",
            format!(
                "{} learned, {other_count} others",
                count_elements(ParameterKind::Trainable)
            ),
        );
        log_row("training", describe_datasets(&*self.train_data));
        log_row(
            "validation",
            val_data.map_or("none".into(), describe_datasets),
        );
        log_row(
            "batch",
            format!(
                "{batch_size} (ranks: {rank_count}, accumulated: {})",
                self.sampler.micro_batch_count()
            ),
        );
        log_row(
            "steps",
            format!("{}{resuming}", self.lr_schedule.total_steps),
        );
        log_row("checkpoints", run.checkpoint_directory().display());
        log_row("logs", run.summary_directory().display());
        log_config_warnings(config);
    }
}

/// `config`, without the keys that concern only this launch, as the config that resumes `run_name`.
fn create_saved_config(config: &Config, run_name: &str) -> Result<Config> {
    let (general, mut saved) = (&config.general, config.clone());
    if !general.resume {
        saved = saved
            .with("GENERAL.RUN_NAME", run_name.into())?
            .with("GENERAL.RESUME", true.into())?;
    }
    if !general.accept_changes.is_empty() {
        saved = saved.with("GENERAL.ACCEPT_CHANGES", serde_json::json!([]))?;
    }
    if general.resume_from.is_some() {
        saved = saved.with("GENERAL.RESUME_FROM", serde_json::Value::Null)?;
    }
    Ok(saved)
}

fn describe_datasets(dataset: &dyn Dataset) -> String {
    let parts = dataset.parts().iter().map(|part| match part.weight {
        Some(weight) => format!("{} ({} samples, weight {weight})", part.name, part.len),
        None => format!("{} ({} samples)", part.name, part.len),
    });
    parts.collect::<Vec<_>>().join(", ")
}
