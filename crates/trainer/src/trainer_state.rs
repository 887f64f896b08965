//! The progress of a run: the `state` object of `state.json`.

use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::batch_split::BatchSplit;
use crate::checkpoint::{Checkpoint, RetentionFlags, Score, Snapshot};
use crate::checkpoint_manager::SaveReason;
use crate::failed_samples::FailedSampleSet;
use crate::run::{Digests, StoredPath};
use crate::tensor_state::OptimizerCounters;
use crate::validation::{OversizedValidation, ScoreHistory, Validation};

/// Everything that a checkpoint holds besides tensors and the config.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TrainerState {
    /// The number of completed steps, skipped ones included.
    pub step: u64,
    /// Set at step 0, and kept on any number of ranks.
    #[serde(rename = "global_batch")]
    pub global_batch_size: usize,
    /// What `TRAIN.ACCUMULATE: auto` chose.
    pub batch_split: Option<BatchSplit>,
    /// The training sets' sizes, on which the sample order depends.
    pub dataset_sizes: Vec<usize>,
    #[serde(rename = "bad_steps")]
    pub consecutive_non_finite_steps: u64,
    #[serde(rename = "unreadable")]
    pub failed_samples: FailedSampleSet,
    /// The last step whose periodic validation is done or was skipped.
    #[serde(rename = "validated")]
    pub last_validation_step: Option<u64>,
    /// The last step that had the full validation of a run's end.
    #[serde(rename = "concluded")]
    pub final_validation_step: Option<u64>,
    pub counters: OptimizerCounters,
    /// The slowest save of the last launch that timed one, for the next launch's time limit.
    pub save_seconds: Option<f64>,
    /// Seconds since the Unix epoch.
    pub save_time: f64,
    /// A random number, by which the run recognizes its logs.
    pub run_id: u32,
    /// Whether the run's name has a number because an earlier run had the name.
    pub is_numbered: bool,
    /// The `GENERAL.RESUME_FROM` that the run began with.
    pub origin: Option<PathBuf>,
    pub config_file: Option<StoredPath>,
    /// Those of the training sets and of the task's other inputs.
    pub digests: Digests,
    pub scores: ScoreHistory,
    pub oversized_validation: Option<OversizedValidation>,
    #[serde(skip)]
    pub current: CurrentWeights,
}

/// The status of the weights after `step` steps.
#[derive(Debug, Clone, Default)]
pub struct CurrentWeights {
    score: Option<Score>,
    /// Whether their step or their validation was not finite.
    is_diverged: bool,
    /// Whether the run's newest checkpoint holds this state.
    is_saved: bool,
}

impl TrainerState {
    pub fn score(&self) -> Option<&Score> {
        self.current.score.as_ref()
    }

    pub fn is_saved(&self) -> bool {
        self.current.is_saved
    }

    pub fn set_saved(&mut self, is_saved: bool) {
        self.current.is_saved = is_saved;
    }

    /// Counts a step, and returns the number of steps that are done.
    pub fn advance(&mut self) -> u64 {
        (self.current.score, self.current.is_saved) = (None, false);
        self.step += 1;
        self.step
    }

    /// Returns the number of consecutive skipped steps.
    pub fn record_step_result(&mut self, is_skipped: bool, is_diverged: bool) -> u64 {
        self.current.is_diverged = is_diverged;
        self.consecutive_non_finite_steps = if is_skipped {
            self.consecutive_non_finite_steps + 1
        } else {
            0
        };
        self.consecutive_non_finite_steps
    }

    pub fn record_validation(&mut self, validation: &Validation) {
        // The initial weights are not a result of the run.
        let score = validation.score.clone().filter(|_| self.step > 0);
        self.current = CurrentWeights {
            score: score.and_then(|score| {
                self.scores
                    .record(self.step, score, validation.has_failed_samples)
            }),
            is_diverged: self.current.is_diverged || validation.non_finite_error.is_some(),
            is_saved: false,
        };
        (self.last_validation_step, self.final_validation_step) = (Some(self.step), None);
    }

    /// Marks the validation that was just recorded as that of the run's end.
    pub fn record_final_validation(&mut self) {
        self.final_validation_step = Some(self.step);
    }

    pub fn record_skipped_validation(&mut self, oversized: Option<OversizedValidation>) {
        (self.last_validation_step, self.oversized_validation) = (Some(self.step), oversized);
        self.current.is_saved = false;
    }

    /// A checkpoint of this state, to which the caller adds the files.
    pub fn create_snapshot(
        &mut self,
        reason: SaveReason,
        counters: OptimizerCounters,
        save_seconds: Option<f64>,
    ) -> Result<Snapshot> {
        (self.counters, self.save_seconds) = (counters, save_seconds.or(self.save_seconds));
        self.save_time = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs_f64();
        Ok(Snapshot {
            step: self.step,
            score: self.current.score.clone(),
            retention_flags: RetentionFlags {
                is_automatic: reason != SaveReason::Requested,
                is_diverged: self.current.is_diverged,
            },
            state: serde_json::to_value(&self)?,
            files: Vec::new(),
        })
    }

    pub fn read(checkpoint: &Checkpoint) -> Result<Self> {
        Self::deserialize(&checkpoint.state)
            .with_context(|| format!("cannot read the state in {}", checkpoint.path.display()))
    }
}
