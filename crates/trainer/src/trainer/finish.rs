//! The end of a launch: the last checkpoint, and the exit message.

use anyhow::{Result, bail};

use super::{RunOutputs, Trainer};
use crate::Outcome;
use crate::run::CONFIG_FILE;
use crate::stop::StopReason;

impl Trainer<'_> {
    /// Saves, and waits until that is durable. Without a `stop_reason`, the run is finished.
    pub fn finish(mut self, stop_reason: Option<StopReason>) -> Result<Outcome> {
        self.save_before_exit()?;
        let group = self.model.group();
        let has_local_data_error = matches!(stop_reason, Some(StopReason::DataError(_)));
        let has_data_error = group
            .all_gather(&[has_local_data_error.into()])?
            .contains(&1);
        if let Some(mut outputs) = self.outputs.take() {
            outputs.logger.finish();
            outputs.checkpoints.finish()?;
            let message = self.format_exit_message(stop_reason.as_ref(), has_data_error, &outputs);
            log::info!(
                "{message} Checkpoints are in {}",
                outputs.run.checkpoint_directory().display()
            );
        }
        // No rank exits before the checkpoint is durable: srun may end the others when one does.
        group.all_gather(&[0])?;
        match stop_reason {
            None => Ok(Outcome::Finished),
            Some(StopReason::DataError(error)) => Err(error),
            Some(StopReason::Diverged(error)) => Err(error.context("training has diverged")),
            Some(_) if has_data_error => {
                // This fails when that rank has exited, which makes its error the first cause.
                group.all_gather(&[0])?;
                bail!("another rank could not load a sample")
            }
            Some(_) => Ok(Outcome::Stopped),
        }
    }

    /// `has_data_error` is whether any rank could not load a sample.
    fn format_exit_message(
        &self,
        stop_reason: Option<&StopReason>,
        has_data_error: bool,
        outputs: &RunOutputs,
    ) -> String {
        let (step, total_steps, general) = (
            self.state.step,
            self.lr_schedule.total_steps,
            &self.model.config.general,
        );
        let cause = match stop_reason {
            None => {
                let mut message = format!("Finished {step} steps");
                if step < total_steps {
                    let count = general.early_stop_validations;
                    message += &format!(
                        " of {total_steps}, since {count} validations brought no improvement"
                    );
                }
                if let count @ 1.. = self.state.failed_samples.len() {
                    message += &format!("; unreadable training samples: {count}");
                }
                return message + ".";
            }
            Some(StopReason::Diverged(_)) => {
                return format!("Ended at step {step} with non-finite outputs.");
            }
            Some(_) if has_data_error => "a sample that cannot be loaded",
            Some(StopReason::TimeLimit) => "the time limit",
            Some(StopReason::Signal(name)) => name,
            Some(_) => "another rank",
        };
        let directory = outputs.run.checkpoint_directory();
        let is_from_checkpoint = self.model.config.source().contains("step-")
            && self.model.config.source().ends_with(CONFIG_FILE);
        let advice = if matches!(stop_reason, Some(StopReason::TimeLimit))
            && !has_data_error
            && step == self.first_step
        {
            ", with no time for a step; raise GENERAL.TIME_TO_RUN or the job's limit".into()
        } else if is_from_checkpoint {
            format!("; to resume, use --config {}", directory.display())
        } else if general.resume && !self.process.run_name_was_generated {
            "; run the same command to resume".into()
        } else {
            format!(
                "; to resume, add GENERAL.RESUME=true GENERAL.RUN_NAME={} to the command",
                outputs.run.name()
            )
        };
        format!("Stopped by {cause} at step {step} of {total_steps}{advice}.")
    }
}
