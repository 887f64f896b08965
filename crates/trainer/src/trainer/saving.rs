//! The trainer's saves. All ranks write a checkpoint's tensors; rank 0 decides on it and commits it.

use std::time::Instant;

use anyhow::Result;

use super::{Trainer, is_due};
use crate::checkpoint_manager::SaveReason;
use crate::gather::broadcast_value;
use crate::run::CONFIG_FILE;
use crate::save_timer::estimate_save_seconds;
use crate::stop_conditions::request_save;
use crate::tensor_files::{count_checkpoint_bytes, write_tensor_files};

/// Enough to keep a rank's writer threads busy.
const MIN_QUEUED_BYTES: usize = 128 << 20;

impl Trainer<'_> {
    /// Collective. Call it before each step.
    pub(super) fn save_if_due(&mut self) -> Result<()> {
        let step = self.state.step;
        if is_due(step, self.model.config.general.checkpoint_steps)
            || self.state.last_validation_step == Some(step)
        {
            let reason = (self.outputs.as_ref()).and_then(|outputs| {
                outputs
                    .checkpoints
                    .find_save_reason(step, self.state.score())
            });
            self.save(reason)?;
        }
        self.save_if_interval_has_elapsed()
    }

    /// Any rank may call it while the others wait for their batch or for it. They join the save from
    /// [`StopConditions::synchronize`](crate::stop_conditions::StopConditions::synchronize).
    pub(super) fn save_if_interval_has_elapsed(&mut self) -> Result<()> {
        // A failure is reported now, since the next save may be far off.
        if (self.outputs.as_ref()).is_some_and(|outputs| outputs.checkpoints.has_result()) {
            self.wait_for_commit();
        }
        self.update_save_reserve();
        if self.state.is_saved() || !self.save_timer.is_save_due() {
            return Ok(());
        }
        self.wait_for_step_metrics()?;
        request_save(self.model.group())?;
        self.save(Some(SaveReason::ElapsedTime))
    }

    /// Collective. Takes the duration of a save from the last launch, or else estimates it.
    pub(super) fn initialize_save_timer(&mut self) -> Result<()> {
        if let Some(outputs) = &self.outputs {
            let (directory, byte_count) = (
                outputs.run.checkpoint_directory(),
                count_checkpoint_bytes(self.model),
            );
            let seconds = (self.state.save_seconds)
                .unwrap_or_else(|| estimate_save_seconds(directory, byte_count));
            self.set_save_seconds(seconds);
        }
        self.broadcast_save_seconds()
    }

    /// Collective. Starts a checkpoint if rank 0 has a `reason`, unless the newest one holds the current state.
    pub(super) fn save(&mut self, reason: Option<SaveReason>) -> Result<()> {
        // The queue holds more than a rank's shard, so training does not wait for the disk.
        let shard_bytes = count_checkpoint_bytes(self.model) / self.model.group().world_size();
        self.start_save(reason, MIN_QUEUED_BYTES + shard_bytes * 3 / 2)?;
        self.update_save_reserve();
        Ok(())
    }

    /// Collective. Saves the current state, and waits until only rank 0's commit remains.
    pub(super) fn save_before_exit(&mut self) -> Result<()> {
        self.wait_for_step_metrics()?;
        // A periodic save of this step may have failed, and then it is retried.
        self.wait_for_blocks()?;
        self.wait_for_commit();
        // A short queue reuses its memory, which is faster than faulting in more.
        self.start_save(Some(SaveReason::Requested), MIN_QUEUED_BYTES)?;
        self.wait_for_blocks()
    }

    fn start_save(&mut self, reason: Option<SaveReason>, max_queued_bytes: usize) -> Result<()> {
        self.wait_for_step_metrics()?;
        let (model, reason) = (self.model, reason.filter(|_| !self.state.is_saved()));
        let Some(reason) = broadcast_value(model.group(), reason)? else {
            return Ok(());
        };
        self.wait_for_blocks()?;
        self.wait_for_commit();
        self.save_timer.record_save_start();
        self.broadcast_save_seconds()?;
        if let Some(outputs) = &mut self.outputs {
            outputs.logger.sync();
        }
        let (start_time, tensors) = (Instant::now(), self.device_state.get_tensors());
        let run_directory =
            (self.outputs.as_ref()).map(|outputs| outputs.run.checkpoint_directory());
        let write = write_tensor_files(model, tensors.clone(), run_directory, max_queued_bytes)?;
        let counters = tensors.download_counters(model)?;
        self.state.set_saved(true);
        let Some(outputs) = &mut self.outputs else {
            self.pending_write = Some(write);
            return Ok(());
        };
        let mut snapshot = (self.state).create_snapshot(
            reason,
            counters,
            outputs.checkpoints.get_save_seconds(),
        )?;
        let config_text = outputs.config.to_yaml();
        snapshot
            .files
            .push((CONFIG_FILE.into(), Box::new(move || Ok(config_text.into()))));
        outputs
            .checkpoints
            .commit(snapshot, write, start_time, reason)
    }

    /// Collective. Waits until the other ranks have reported their blocks of the last save to rank 0.
    fn wait_for_blocks(&mut self) -> Result<()> {
        drop(self.pending_write.take());
        self.model.group().all_gather(&[0]).map(drop)
    }

    /// On rank 0, waits until the last save is durable or has failed.
    fn wait_for_commit(&mut self) {
        let Some(outputs) = &mut self.outputs else {
            return;
        };
        if !outputs.checkpoints.wait_for_save() {
            self.state.set_saved(false);
        }
        if let Some(seconds) = outputs.checkpoints.get_save_seconds() {
            self.set_save_seconds(seconds);
        }
    }

    fn set_save_seconds(&mut self, seconds: f64) {
        if let Some(note) = self.save_timer.set_save_seconds(seconds)
            && self.outputs.is_some()
        {
            log::info!("{note}");
        }
        self.update_save_reserve();
    }

    /// Collective. Only rank 0 times saves.
    fn broadcast_save_seconds(&mut self) -> Result<()> {
        let seconds = broadcast_value(self.model.group(), self.save_timer.save_seconds())?;
        self.set_save_seconds(seconds);
        Ok(())
    }

    fn update_save_reserve(&mut self) {
        self.stop_conditions.reserved_save_seconds = self.save_timer.get_reserved_seconds();
    }
}
