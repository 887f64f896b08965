//! Rank 0's part of saving: which steps are saved, their commit, and whether its directory has room for that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use baton_config::General;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, CheckpointWriter, PendingWrite, Run, Score, Snapshot};
use crate::trainer::is_due;

const SAVE_FAILED: &str = "a checkpoint was not saved, and the one before it, if any, stays in use";
/// Saves for an improved score may take this fraction of the elapsed time, and these seconds besides.
/// Training waits only for the copy to the host; the rest is in the background.
const SCORE_SAVE_TIME_FRACTION: f64 = 0.1;
const SCORE_SAVE_ALLOWANCE_SECONDS: f64 = 10.0;

/// Why a checkpoint is saved.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SaveReason {
    /// `GENERAL.CHECKPOINT_STEPS`, a stop, or the end of the run.
    Requested,
    ElapsedTime,
    ImprovedScore,
}

/// Decides when to save, independently of the files.
struct SavePolicy {
    interval_steps: u64,
    score_save_count: u32,
    /// The lowest saved score of each basis.
    best_scores: BTreeMap<String, f64>,
}

impl SavePolicy {
    /// A save takes `save_seconds`.
    fn find_reason(
        &self,
        step: u64,
        score: Option<&Score>,
        elapsed_seconds: f64,
        save_seconds: f64,
    ) -> Option<SaveReason> {
        let is_improved = score.is_some_and(|score| {
            self.best_scores
                .get(&score.basis)
                .is_none_or(|&best| score.value < best)
        });
        let max_total_seconds =
            SCORE_SAVE_ALLOWANCE_SECONDS + SCORE_SAVE_TIME_FRACTION * elapsed_seconds;
        if step > 0 && is_due(step, self.interval_steps) {
            Some(SaveReason::Requested)
        } else if is_improved
            && f64::from(self.score_save_count) * save_seconds <= max_total_seconds
        {
            Some(SaveReason::ImprovedScore)
        } else {
            None
        }
    }
}

/// Saves the checkpoints of a run in the background.
pub struct CheckpointManager {
    writer: CheckpointWriter,
    policy: SavePolicy,
    start_time: Instant,
    directory: PathBuf,
}

impl CheckpointManager {
    pub fn new(general: &General, run: &Run) -> Result<Self> {
        Ok(Self {
            writer: CheckpointWriter::new(run, usize::try_from(general.checkpoint_save_top_k).ok()),
            policy: SavePolicy {
                interval_steps: general.checkpoint_steps,
                score_save_count: 0,
                best_scores: checkpoint::read_best_scores(run.checkpoint_directory())?,
            },
            start_time: Instant::now(),
            directory: run.checkpoint_directory().into(),
        })
    }

    /// Why the state after `step` steps, with its `score`, should be saved now.
    pub fn find_save_reason(&self, step: u64, score: Option<&Score>) -> Option<SaveReason> {
        let elapsed_seconds = self.start_time.elapsed().as_secs_f64();
        self.policy.find_reason(
            step,
            score,
            elapsed_seconds,
            self.get_save_seconds().unwrap_or(0.0),
        )
    }

    /// Completes in the background the save that began at `start_time`, after
    /// [`wait_for_save`](Self::wait_for_save).
    pub fn commit(
        &mut self,
        snapshot: Snapshot,
        write: PendingWrite,
        start_time: Instant,
        reason: SaveReason,
    ) -> Result<()> {
        let policy = &mut self.policy;
        policy.score_save_count += u32::from(reason == SaveReason::ImprovedScore);
        if let Some(score) = &snapshot.score {
            let best = policy
                .best_scores
                .entry(score.basis.clone())
                .or_insert(score.value);
            *best = best.min(score.value);
        }
        self.writer.commit(snapshot, Some(write), start_time)
    }

    /// Waits for the running save, and returns whether it succeeded. A failure, such as a full disk,
    /// only gives a warning, since the next save may succeed.
    pub fn wait_for_save(&mut self) -> bool {
        let Err(error) = self.writer.wait() else {
            return true;
        };
        log::warn!("{SAVE_FAILED}: {error:#}");
        self.policy.best_scores = checkpoint::read_best_scores(&self.directory).unwrap_or_default();
        false
    }

    /// Whether [`wait_for_save`](Self::wait_for_save) has a result to report at once.
    pub fn has_result(&self) -> bool {
        self.writer.has_result()
    }

    /// The duration of this launch's slowest save.
    pub fn get_save_seconds(&self) -> Option<f64> {
        self.writer
            .max_save_duration()
            .map(|time| time.as_secs_f64())
    }

    /// Waits until the last checkpoint is durable.
    pub fn finish(&mut self) -> Result<()> {
        self.writer.finish().context(SAVE_FAILED)
    }
}

/// The number of checkpoints for which a run needs room: those that it retains during its
/// `remaining_steps` and one that is being written, less the `existing_count`.
fn count_needed_checkpoints(general: &General, remaining_steps: u64, existing_count: u64) -> u64 {
    let save_count = remaining_steps
        .checked_div(general.checkpoint_steps)
        .unwrap_or(0)
        .saturating_add(2);
    // How many of them "keep all" means depends on when the user ends the run.
    let retained_count = u64::try_from(general.checkpoint_save_top_k)
        .unwrap_or(0)
        .max(2);
    (retained_count + 1)
        .saturating_sub(existing_count)
        .clamp(1, save_count)
}

/// Fails if the file system of `directory` is too small for checkpoints of `checkpoint_bytes`.
pub fn check_free_space(
    general: &General,
    directory: &Path,
    checkpoint_bytes: usize,
    remaining_steps: u64,
) -> Result<()> {
    // Some network file systems report no size.
    let Some(statistics) = rustix::fs::statvfs(directory)
        .ok()
        .filter(|statistics| statistics.f_blocks > 0)
    else {
        return Ok(());
    };
    let existing_count = checkpoint::list_steps(directory)?.len() as u64;
    let needed_count = count_needed_checkpoints(general, remaining_steps, existing_count);
    let free_bytes = statistics.f_bavail.saturating_mul(statistics.f_frsize);
    ensure!(
        free_bytes >= needed_count.saturating_mul(checkpoint_bytes as u64),
        "{} has {:.1} MB free, and the run needs room for {needed_count} more checkpoints of {:.1} MB; free some \
         space, set another GENERAL.CHECKPOINT_DIR, or lower GENERAL.CHECKPOINT_SAVE_TOP_K",
        directory.display(),
        free_bytes as f64 / 1e6,
        checkpoint_bytes as f64 / 1e6
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use baton_config::Config;

    use super::*;

    fn create_policy() -> SavePolicy {
        SavePolicy {
            interval_steps: 1000,
            score_save_count: 0,
            best_scores: [("a".into(), 5.0)].into(),
        }
    }

    #[test]
    fn each_reason_has_its_condition() {
        let policy = create_policy();
        let find_reason = |step, score: Option<(f64, &str)>, seconds| {
            let score = score.map(|(value, basis)| Score {
                value,
                basis: basis.into(),
            });
            policy.find_reason(step, score.as_ref(), seconds, 1.0)
        };
        assert_eq!(find_reason(0, None, 899.0), None);
        assert_eq!(find_reason(2000, None, 0.0), Some(SaveReason::Requested));
        assert_eq!(find_reason(7, Some((5.0, "a")), 1.0), None);
        assert_eq!(
            find_reason(7, Some((4.9, "a")), 1.0),
            Some(SaveReason::ImprovedScore)
        );
        assert_eq!(
            find_reason(7, Some((9.0, "b")), 1.0),
            Some(SaveReason::ImprovedScore)
        );
    }

    #[test]
    fn saves_for_a_score_take_a_bounded_fraction_of_the_time() {
        let mut policy = create_policy();
        let score = Score {
            value: 0.0,
            basis: "a".into(),
        };
        // An improvement every 6 s for an hour, and 20 s for each save.
        for seconds in (0..3600).step_by(6) {
            policy.score_save_count += u32::from(
                policy
                    .find_reason(1, Some(&score), seconds.into(), 20.0)
                    .is_some(),
            );
        }
        assert_eq!(policy.score_save_count, 19);
    }

    #[test]
    fn the_needed_space_follows_the_schedule() {
        let cases = [
            (3, 100, 0, 2),
            (3, 10_000, 0, 4),
            (3, 10_000, 3, 1),
            (3, 10_000, 9, 1),
            (-1, 10_000, 0, 3),
        ];
        for (keep_count, remaining_steps, existing_count, expected) in cases {
            let text =
                format!("GENERAL: {{CHECKPOINT_STEPS: 1000, CHECKPOINT_SAVE_TOP_K: {keep_count}}}");
            let config = Config::from_yaml(&text, &[]).unwrap();
            assert_eq!(
                count_needed_checkpoints(&config.general, remaining_steps, existing_count),
                expected
            );
        }
    }
}
