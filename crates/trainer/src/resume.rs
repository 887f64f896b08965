//! Where a launch starts: the run's newest checkpoint, `GENERAL.RESUME_FROM`, or step 0.

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_config::{Config, Difference};
use baton_data::{Dataset, Part};
use baton_models::{FlatParameters, ParameterKind};
use burn::tensor::Tensor;

use crate::checkpoint::{Checkpoint, ParallelLoader, Run, serve_load_requests};
use crate::gather::broadcast_value;
use crate::initial_weights::create_initial_weights;
use crate::model::Model;
use crate::run::{self, Conflict, Digests};
use crate::shard_layout::create_zeroed_shards;
use crate::tensor_files::read_tensor_files;
use crate::tensor_state::TensorState;
use crate::trainer_state::TrainerState;

const ADVICE: &str = "Undo the change, or start a new run with another GENERAL.RUN_NAME or with GENERAL.RESUME=false";

/// The state that a launch starts from.
pub struct StartState {
    pub state: TrainerState,
    /// This rank's shards, on the device.
    pub tensors: TensorState<Tensor<1>>,
}

impl StartState {
    /// Collective. The initial weights, for steps that are not saved.
    pub fn without_run(model: &Model, train_data: &Arc<dyn Dataset>) -> Result<Self> {
        let state = TrainerState {
            global_batch_size: model.config.global_batch_size(),
            ..TrainerState::default()
        };
        Self::with_weights(model, state, create_initial_weights(model, train_data)?)
    }

    fn with_weights(
        model: &Model,
        state: TrainerState,
        weights: FlatParameters<Tensor<1>>,
    ) -> Result<Self> {
        let tensors = model
            .catch_device_error(|| TensorState::new(&model.config, weights, state.counters))?;
        Ok(Self { state, tensors })
    }

    /// Collective. Also returns the opened run on rank 0, which selects the checkpoint.
    pub fn find(
        model: &Model,
        train_data: &Arc<dyn Dataset>,
        run_name_was_generated: bool,
    ) -> Result<(Self, Option<Run>)> {
        let group = model.group();
        let (state, checkpoint, run, is_shared) = if group.rank() == 0 {
            let mut loader = ParallelLoader::new(group);
            let (state, checkpoint, run) =
                Self::open_run(model, train_data, run_name_was_generated, &mut loader)?;
            (state, checkpoint, Some(run), loader.finish()?)
        } else {
            let checkpoint = serve_load_requests(group)?;
            let is_shared = checkpoint.is_some();
            (TrainerState::default(), checkpoint, None, is_shared)
        };
        let is_saved = state.is_saved();
        let (mut state, is_saved, has_checkpoint) =
            broadcast_value(group, (state, is_saved, checkpoint.is_some()))?;
        state.set_saved(is_saved);
        if !has_checkpoint {
            let weights = create_initial_weights(model, train_data)?;
            return Ok((Self::with_weights(model, state, weights)?, run));
        }
        let mut start = Self::with_weights(model, state, create_zeroed_shards(model)?)?;
        start.tensors = read_tensor_files(model, start.tensors, checkpoint.as_ref(), is_shared)?;
        Ok((start, run))
    }

    /// Rank 0's part: the state, the checkpoint that has its tensors, if any, and the run.
    fn open_run(
        model: &Model,
        train_data: &Arc<dyn Dataset>,
        run_name_was_generated: bool,
        loader: &mut ParallelLoader,
    ) -> Result<(TrainerState, Option<Checkpoint>, Run)> {
        let (config, general) = (&model.config, &model.config.general);
        let run = Run::open(
            &general.checkpoint_dir,
            &general.summary_dir,
            &general.run_name,
            general.resume,
        )?;
        let new_state = TrainerState {
            global_batch_size: config.global_batch_size(),
            dataset_sizes: train_data.parts().iter().map(|part| part.len).collect(),
            run_id: fastrand::u32(1..),
            is_numbered: run_name_was_generated || run.name() != general.run_name,
            config_file: Some(run::identify_config_file(
                config,
                run.checkpoint_directory(),
            )),
            digests: collect_digests(model, &**train_data),
            origin: general
                .resume_from
                .as_ref()
                .map(std::path::absolute)
                .transpose()?,
            ..TrainerState::default()
        };
        let run_checkpoint = run.load_latest_with(|directory| loader.load(directory))?;
        let is_resumed = run_checkpoint.is_some();
        let checkpoint = match (run_checkpoint, &general.resume_from) {
            (None, Some(path)) => {
                let directory = run::find_checkpoint(path)?;
                Some(
                    loader
                        .load(directory.as_ref().unwrap_or(path))
                        .context("GENERAL.RESUME_FROM")?,
                )
            }
            (checkpoint, _) => checkpoint,
        };
        let mut state = match &checkpoint {
            Some(checkpoint) => {
                (checkpoint.skipped.iter()).for_each(|message| log::warn!("{message}"));
                let run = is_resumed.then_some(&run);
                restore_state(model, train_data.parts(), checkpoint, run, new_state)?
            }
            None => new_state,
        };
        state.set_saved(is_resumed);
        Ok((state, checkpoint, run))
    }
}

fn collect_digests(model: &Model, data: &dyn Dataset) -> Digests {
    let datasets = (data.parts().iter().zip(data.get_digests()))
        .filter_map(|(part, digest)| Some((format!("DATASETS.TRAIN.{}", part.name), digest?)));
    datasets.chain(model.task.get_input_digests()).collect()
}

/// The state of `checkpoint`, if `model` is compatible with it. `run` is `Some` if the checkpoint
/// belongs to that run, and `None` for `GENERAL.RESUME_FROM`. `new_state` is the state of a new run.
fn restore_state(
    model: &Model,
    parts: &[Part],
    checkpoint: &Checkpoint,
    run: Option<&Run>,
    new_state: TrainerState,
) -> Result<TrainerState> {
    let (config, saved) = (&model.config, run::read_saved_config(checkpoint, &[])?);
    let mut state = TrainerState::read(checkpoint)?;
    let mut conflicts = list_training_conflicts(model, parts, &saved, &state, &new_state.digests);
    if let Some(run) = run {
        let differences = config.list_differences(&saved);
        let (file, conflict) = run::check_config_file(
            config,
            &differences,
            state.config_file.as_ref(),
            run.checkpoint_directory(),
        )?;
        state.config_file = file;
        conflicts.extend(conflict);
        conflicts.extend(find_origin_conflict(&state, &new_state));
        if has_comparable_legacy_scores(&saved, &state, &differences) {
            state.scores.continue_scores_without_basis();
        }
    } else {
        state.run_id = new_state.run_id;
        state.is_numbered = new_state.is_numbered;
        state.config_file = new_state.config_file;
        state.scores = new_state.scores;
        state.origin = new_state.origin;
    }
    run::check_conflicts(
        &conflicts,
        &config.general.accept_changes,
        &checkpoint.path,
        ADVICE,
    )?;

    if conflicts.iter().any(|conflict| conflict.is_in("DATASETS")) {
        state.failed_samples = new_state.failed_samples;
    }
    (state.dataset_sizes, state.digests) = (new_state.dataset_sizes, new_state.digests);
    report_changes(model, &saved);
    Ok(state)
}

/// The changes to the config, the data and the global batch size since the checkpoint with the
/// config `saved` and `state`. `digests` are those of the current inputs.
fn list_training_conflicts(
    model: &Model,
    parts: &[Part],
    saved: &Config,
    state: &TrainerState,
    digests: &Digests,
) -> Vec<Conflict> {
    let config = &model.config;
    let mut conflicts = run::list_config_conflicts(
        config,
        saved,
        [digests, &state.digests],
        &model.task.list_free_keys(),
        model.task.is_extended(),
    );
    // A changed key explains the changed content that follows from it.
    if conflicts.is_empty() || !config.general.accept_changes.is_empty() {
        conflicts.extend(list_size_conflicts(parts, saved, state));
        conflicts.extend(run::list_digest_conflicts(digests, &state.digests));
    }
    // Another world size splits the same global batch differently. New sizes must multiply to it.
    let get_sizes = |config: &Config| {
        (
            config.train.batch_size,
            config.train.accumulate.batch_count(),
        )
    };
    if get_sizes(config) != get_sizes(saved)
        && config.global_batch_size() != state.global_batch_size
    {
        conflicts.push(Conflict::fatal(format!(
            "TRAIN.BATCH_SIZE x TRAIN.ACCUMULATE x ranks: was {}, now {}",
            state.global_batch_size,
            config.global_batch_size()
        )));
    }
    conflicts
}

/// A conflict if `GENERAL.RESUME_FROM` is set, and is not the checkpoint that the run began from.
fn find_origin_conflict(state: &TrainerState, new_state: &TrainerState) -> Option<Conflict> {
    let origin = new_state.origin.as_ref()?;
    (Some(origin) != state.origin.as_ref()).then(|| {
        Conflict::fatal(format!(
            "GENERAL.RESUME_FROM: the run did not begin from {}",
            origin.display()
        ))
    })
}

/// Whether `state` comes from 0.2.0, which stored scores without a basis, and its scores remain
/// comparable with new ones despite the config's `differences`.
fn has_comparable_legacy_scores(
    saved: &Config,
    state: &TrainerState,
    differences: &[Difference],
) -> bool {
    const SCORE_KEY_PREFIXES: [&str; 5] = [
        "DATASETS.VAL",
        "DETECT",
        "LOSS_WEIGHTS",
        "GENERAL.BEST",
        "GENERAL.VAL_BATCHES",
    ];
    let affects_scores = |difference: &Difference| {
        (SCORE_KEY_PREFIXES.iter()).any(|prefix| difference.key.starts_with(prefix))
    };
    // A finished run mixes the scores of a subset with that of a full validation.
    let has_uniform_scores = saved.general.val_batches.is_none()
        || (saved.datasets.val.len() == 1 && state.final_validation_step.is_none());
    state.save_time == 0.0 && has_uniform_scores && !differences.iter().any(affects_scores)
}

fn list_size_conflicts(parts: &[Part], saved: &Config, state: &TrainerState) -> Vec<Conflict> {
    let parts = parts
        .iter()
        .enumerate()
        .filter(|(_, part)| part.weight != Some(0.0));
    parts
        .filter_map(|(index, part)| {
            let saved_index = saved
                .datasets
                .train
                .iter()
                .position(|entry| entry.name == part.name);
            let saved_len = *state.dataset_sizes.get(saved_index.unwrap_or(index))?;
            let key = format!("DATASETS.TRAIN.{}", part.name);
            let message = format!("samples in {key}: were {saved_len}, now {}", part.len);
            (saved_len != part.len).then(|| Conflict::acceptable(key, message))
        })
        .collect()
}

fn report_changes(model: &Model, saved: &Config) {
    let general = &model.config.general;
    for difference in model.config.list_differences(saved) {
        log::info!("changed since the checkpoint: {difference}");
    }
    let (saved_ranks, ranks) = (saved.general.rank_count(), model.group().world_size());
    if saved_ranks != ranks
        && !general.use_syncbn
        && model.layout.count_elements(ParameterKind::RunningStats) > 0
    {
        log::info!(
            "note: batch norm now takes its statistics over 1/{ranks} of the global batch instead of \
             1/{saved_ranks}; with GENERAL.USE_SYNCBN they do not depend on the number of ranks"
        );
    }
}
