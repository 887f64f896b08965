//! The length of a run, and its learning-rate scheduler.

use std::f64::consts::PI;

use baton_config::{Config, Schedule, Train};

/// The learning rate as a function of the step, which counts from 0.
pub struct LrSchedule {
    train: Train,
    pub total_steps: u64,
}

impl LrSchedule {
    pub fn new(config: &Config, steps_per_epoch: u64) -> Self {
        let epoch_steps = steps_per_epoch.saturating_mul(config.train.num_epochs);
        Self {
            train: config.train.clone(),
            total_steps: config.general.total_steps.unwrap_or(epoch_steps),
        }
    }

    /// The rate of `step`'s update. A skipped step advances the schedule like any other.
    pub fn get_learning_rate(&self, step: u64) -> f64 {
        let train = &self.train;
        let warmup_factor = match train.warmup {
            true => ((step + 1) as f64 / train.warmup_steps as f64).min(1.0),
            false => 1.0,
        };
        let min_factor = match train.min_lr > 0.0 {
            true => train.min_lr / train.lr,
            false => 0.0,
        };
        let decay_factor = match train.schedule {
            Schedule::Constant => 1.0,
            Schedule::Cosine => {
                let cosine = (PI * step as f64 / self.total_steps as f64).cos();
                min_factor + (1.0 - min_factor) * 0.5 * (1.0 + cosine)
            }
            Schedule::Step => train
                .lr_gamma
                .powi(
                    train
                        .lr_steps
                        .partition_point(|&milestone| milestone <= step) as i32,
                )
                .max(min_factor),
        };
        train.lr * warmup_factor * decay_factor
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected rates are those of PyTorch's `CosineAnnealingLR(T_max=4)`, also with `eta_min=0.2`,
    /// `MultiStepLR([1, 3], 0.1)` and `LinearLR(0.25, 1, 3)`.
    #[test]
    fn the_rates_are_pytorchs() {
        let cases = [
            ("SCHEDULE: cosine", [1.0, 0.853_553, 0.5, 0.146_447]),
            (
                "SCHEDULE: step, LR_STEPS: [1, 3], LR_GAMMA: 0.1",
                [1.0, 0.1, 0.1, 0.01],
            ),
            (
                "SCHEDULE: cosine, MIN_LR: 0.2",
                [1.0, 0.882_843, 0.6, 0.317_157],
            ),
            (
                "SCHEDULE: step, LR_STEPS: [1, 3], MIN_LR: 0.05",
                [1.0, 0.1, 0.1, 0.05],
            ),
            ("WARMUP: true, WARMUP_STEPS: 4", [0.25, 0.5, 0.75, 1.0]),
        ];
        for (keys, expected_rates) in cases {
            let config =
                Config::from_yaml(&format!("TRAIN: {{LR: 1, NUM_EPOCHS: 2, {keys}}}"), &[])
                    .unwrap();
            let schedule = LrSchedule::new(&config, 2);
            assert_eq!(schedule.total_steps, 4);
            for (step, expected) in (0..).zip(expected_rates) {
                assert!(
                    (schedule.get_learning_rate(step) - expected).abs() < 1e-6,
                    "{keys}, step {step}"
                );
            }
        }
    }
}
