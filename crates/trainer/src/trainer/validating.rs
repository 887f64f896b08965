//! The trainer's calls to the validator: when a validation is due, and what its result changes.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use baton_config::Split;
use baton_data::select_evenly_spaced_samples;

use super::{Trainer, is_due};
use crate::stop::StopReason;
use crate::validation::{OversizedValidation, Validation, Validator};

impl Trainer<'_> {
    /// Validates at step 0, every `VAL_STEPS`, and in full at the end. If a stop comes first, the
    /// next launch starts with that validation.
    pub(super) fn validate_if_due(&mut self) -> Result<ControlFlow<StopReason>> {
        let step = self.state.step;
        let is_periodic = (step == 0 || is_due(step, self.model.config.general.val_steps))
            && self.state.last_validation_step != Some(step)
            && !self.is_known_oversized();
        let mut is_full = self.is_at_end();
        if !is_full && !is_periodic {
            return Ok(ControlFlow::Continue(()));
        }
        self.wait_for_step_metrics()?;
        let validation = loop {
            let validation = match self.validate(is_full)? {
                ControlFlow::Continue(validation) => validation,
                ControlFlow::Break(reason) => {
                    return self.interrupt_validation(reason).map(ControlFlow::Break);
                }
            };
            self.state.record_validation(&validation);
            // Early stopping ends the run here, and the last validation is always full.
            if is_full
                || !self.is_at_end()
                || self
                    .validator
                    .as_ref()
                    .is_none_or(Validator::is_periodic_full)
            {
                break validation;
            }
            is_full = true;
        };
        if let Some(outputs) = &mut self.outputs {
            outputs.logger.log_validation(step, &validation);
        }
        match (validation.non_finite_error, self.is_at_end()) {
            (Some(error), true) => return Ok(ControlFlow::Break(StopReason::Diverged(error))),
            // In fp16, batch norm's initial statistics can make a sound model overflow.
            (Some(error), false) if self.outputs.is_some() => {
                log::warn!("in the validation at step {step}, {error}")
            }
            (None, true) => self.state.record_final_validation(),
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    }

    fn validate(&self, is_full: bool) -> Result<ControlFlow<StopReason, Validation>> {
        match &self.validator {
            Some(validator) => {
                validator.validate(self.create_evaluator()?, is_full, &self.stop_conditions)
            }
            None if is_full => self.check_final_weights(),
            None => Ok(ControlFlow::Continue(Validation::default())),
        }
    }

    /// Without a validation set, one batch of training samples shows whether the model has diverged.
    /// A minority of non-finite losses is due to those samples' labels.
    fn check_final_weights(&self) -> Result<ControlFlow<StopReason, Validation>> {
        let dataset = &self.train_data;
        let ids =
            select_evenly_spaced_samples(dataset.parts(), self.sampler.micro_batch_sizes().global);
        let measurements = self.create_evaluator()?.measure_samples(
            dataset,
            Split::Train,
            &ids,
            &self.stop_conditions,
        )?;
        Ok(measurements.map_continue(|measurements| Validation {
            non_finite_error: (measurements.check_finite(&**dataset).err())
                .filter(|_| 2 * measurements.count_non_finite() > ids.len()),
            ..Validation::default()
        }))
    }

    fn describe_periodic_validation(&self) -> Option<OversizedValidation> {
        Some(OversizedValidation {
            sample_count: self.validator.as_ref()?.get_periodic_count(),
            time_limit_seconds: self.process.get_time_limit_seconds(&self.model.config)?,
        })
    }

    fn is_known_oversized(&self) -> bool {
        (self
            .state
            .oversized_validation
            .zip(self.describe_periodic_validation()))
        .is_some_and(|(known, current)| known.implies(&current))
    }

    /// A validation that had this launch's entire time would never complete, so it is not retried.
    fn interrupt_validation(&mut self, reason: StopReason) -> Result<StopReason> {
        let step = self.state.step;
        let is_resumed = self
            .outputs
            .as_ref()
            .is_some_and(|outputs| outputs.is_resumed);
        if matches!(reason, StopReason::TimeLimit) && is_resumed && step == self.first_step {
            let problem = format!("the validation at step {step} does not fit in the time limit");
            ensure!(
                !self.is_at_end(),
                "{problem}; raise GENERAL.TIME_TO_RUN or the job's limit"
            );
            log::warn!(
                "{problem} and is skipped, as are later periodic ones; set GENERAL.VAL_BATCHES or raise the limit"
            );
            self.state
                .record_skipped_validation(self.describe_periodic_validation());
        }
        Ok(reason)
    }
}
