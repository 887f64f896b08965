//! Which scores are comparable, and how many validations have passed since the best one.

use serde::{Deserialize, Serialize};

use crate::checkpoint::Score;

/// The part of a run's validation history that decides early stopping.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ScoreHistory {
    best: Option<Score>,
    /// The validations since the one of `best`.
    stale_count: u64,
    last_step: u64,
    /// The basis of the last validation, counted or not.
    last_basis: String,
    /// The basis that is stored as empty, to compare with the scores of 0.2.0. If it is empty
    /// itself, the next score defines it.
    unnamed_basis: Option<String>,
}

impl ScoreHistory {
    /// Declares that the next score is comparable with those that were stored without a basis.
    pub fn continue_scores_without_basis(&mut self) {
        self.unnamed_basis = Some(String::new());
    }

    /// Reverts [`continue_scores_without_basis`](Self::continue_scores_without_basis), unless a score has followed it.
    pub fn separate_scores_without_basis(&mut self) {
        self.unnamed_basis.take_if(|basis| basis.is_empty());
    }

    /// Adds the `score` of `step`, and returns it if it counts.
    ///
    /// A score with another basis starts a new comparison. If that is because samples `has_failed_samples`
    /// to load, it does so only on the second time in a row, so that a transient fault has no effect.
    pub fn record(
        &mut self,
        step: u64,
        mut score: Score,
        has_failed_samples: bool,
    ) -> Option<Score> {
        if let Some(unnamed) = &mut self.unnamed_basis
            && (*unnamed == score.basis || (unnamed.is_empty() && !has_failed_samples))
        {
            *unnamed = std::mem::take(&mut score.basis);
        }
        let is_repeated =
            std::mem::replace(&mut self.last_basis, score.basis.clone()) == score.basis;
        let is_new_step = std::mem::replace(&mut self.last_step, step) != step;
        match &self.best {
            Some(best) if best.basis != score.basis && has_failed_samples && !is_repeated => {
                return None;
            }
            Some(best) if best.basis == score.basis && best.value <= score.value => {
                self.stale_count += u64::from(is_new_step);
            }
            _ => (self.best, self.stale_count) = (Some(score.clone()), 0),
        }
        Some(score)
    }

    /// Whether `max_stale_count` validations in a row brought no improvement. 0 is no limit.
    pub fn has_plateaued(&self, max_stale_count: u64) -> bool {
        max_stale_count > 0 && self.stale_count >= max_stale_count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_score(value: f64, basis: &str) -> Score {
        Score {
            value,
            basis: basis.into(),
        }
    }

    #[test]
    fn only_a_strictly_better_score_resets_the_count() {
        let mut history = ScoreHistory::default();
        let scores = [
            (1, 3.0, 0),
            (2, 3.0, 1),
            (2, 3.0, 1),
            (3, 2.0, 0),
            (4, 2.5, 1),
            (5, 2.1, 2),
        ];
        for (step, value, expected_count) in scores {
            history.record(step, create_score(value, "a"), false);
            assert_eq!(history.stale_count, expected_count, "step {step}");
        }
        assert_eq!(
            [0, 2, 3].map(|limit| history.has_plateaued(limit)),
            [false, true, false]
        );
        history.record(6, create_score(9.0, "b"), false);
        assert!(!history.has_plateaued(1));
    }

    #[test]
    fn unreadable_samples_change_the_basis_only_if_they_persist() {
        let mut history = ScoreHistory::default();
        let bases = ["all", "most", "all", "most", "most", "most"];
        let counted = (1..).zip(bases).map(|(step, basis)| {
            history
                .record(step, create_score(1.0, basis), basis != "all")
                .is_some()
        });
        assert_eq!(
            counted.collect::<Vec<_>>(),
            [true, false, true, false, true, true]
        );
    }
}
