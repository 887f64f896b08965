//! The host's side of a step: its batch, its submission to the device, and its metrics.

use std::ops::{ControlFlow, Range};

use anyhow::{Context, Result, ensure};
use baton_data::{Batch, Loader, SampleId};
use baton_kernels::{DeviceInputs, HostInputs, StepFuture, StepOutputs, catch_device_error};
use burn::tensor::DType;

use super::{Trainer, is_due};
use crate::checkpoint_manager::SaveReason;
use crate::datasets::create_loader;
use crate::diagnostics::NonFiniteReport;
use crate::step_io::{StepInputs, StepMetrics};
use crate::step_timer::StepTimer;
use crate::stop::StopReason;
use crate::validation::Evaluator;

/// The metrics of a step that may still be running.
pub struct PendingStepMetrics(StepFuture);

impl PendingStepMetrics {
    pub fn wait(self) -> Result<StepMetrics> {
        catch_device_error(self.0).map(StepMetrics::unflatten)
    }
}

/// The last step. It is awaited only once the next is queued, so that a GPU always has work.
pub struct InFlightStep {
    metrics: PendingStepMetrics,
    /// The number of steps that are done with it.
    step: u64,
    ids: Vec<SampleId>,
}

impl<'a> Trainer<'a> {
    pub fn create_loader(&self, steps: Range<u64>) -> Loader {
        create_loader(
            &self.model.config.general,
            &self.train_data,
            self.sampler.create_requests(steps),
        )
    }

    /// Collective.
    pub fn create_evaluator(&self) -> Result<Evaluator<'a>> {
        self.device_state.create_evaluator(self.model)
    }

    /// This rank's part of the next batch, if every rank has its own and none has a reason to stop.
    pub(super) fn next_batch(
        &mut self,
        loader: &mut Loader,
        timer: &mut StepTimer,
    ) -> Result<ControlFlow<StopReason, Batch>> {
        let (general, group) = (&self.model.config.general, self.model.group());
        let was_saved = self.state.is_saved();
        let loaded = timer.time_data_wait(|| {
            self.stop_conditions.clone().wait_for_batch(loader, || {
                self.save_if_interval_has_elapsed()?;
                Ok(self.stop_conditions.reserved_save_seconds)
            })
        })?;
        let has_failed_samples = matches!(&loaded, ControlFlow::Continue(Some(batch)) if !batch.sample_errors.is_empty());
        let (batch, have_any_failed) = match self.stop_conditions.clone().synchronize(
            group,
            loaded,
            has_failed_samples,
            || {
                self.save(Some(SaveReason::ElapsedTime))?;
                Ok(self.stop_conditions.reserved_save_seconds)
            },
        )? {
            ControlFlow::Continue((batch, have_any_failed)) => {
                (batch.context("the loader ended early")?, have_any_failed)
            }
            ControlFlow::Break(reason) => return Ok(ControlFlow::Break(reason)),
        };
        if self.state.is_saved() && !was_saved {
            // The save is not part of the step.
            timer.restart();
        }
        if have_any_failed {
            let drawn_count =
                (self.state.step as usize + 1).saturating_mul(self.state.global_batch_size);
            if let Some(reason) = self.state.failed_samples.record(
                general,
                group,
                self.train_data.parts(),
                &batch,
                drawn_count,
            )? {
                return Ok(ControlFlow::Break(reason));
            }
        }
        Ok(ControlFlow::Continue(batch))
    }

    /// Submits [`train_step`](Self::train_step) on this rank's `batch` of `step`, which counts from 0.
    pub fn enqueue_step(&mut self, step: u64, batch: &Batch) -> Result<PendingStepMetrics> {
        let (backend, layout) = (&self.model.backend, &self.model.layout);
        // A device that captures or tunes its kernels needs the same shapes in every step.
        let has_static_shapes = backend.is_asynchronous();
        let inputs = StepInputs {
            learning_rate: vec![self.lr_schedule.get_learning_rate(step) as f32],
            is_backbone_frozen: step < self.model.config.model.backbone.freeze_steps,
            loss_weights: self.dataset_loss_weights.gather_rows(&batch.ids),
            labels: batch.labels.clone(),
            noise: (layout.noise_len() > 0)
                .then(|| self.sampler.draw_noise(step, layout.noise_len())),
            drop_path_masks: self.sampler.draw_drop_path_masks(
                step,
                layout.drop_path_rates(),
                has_static_shapes,
            ),
        };
        let (arrays, input_structure) = inputs.flatten();
        let inputs = HostInputs {
            pixels: &batch.images,
            dims: [batch.ids.len(), batch.size.height, batch.size.width, 3],
            arrays,
            is_backbone_frozen: input_structure.is_backbone_frozen,
        };
        let buffers = std::mem::take(&mut self.device_state.buffers);
        let run_step = |buffers, inputs: DeviceInputs| {
            let state = self.device_state.structure.unflatten(buffers);
            let (state, metrics) = self.train_step(
                state,
                inputs.pixels,
                input_structure.unflatten(inputs.arrays),
            );
            StepOutputs {
                state: state.flatten().0,
                metrics: metrics.flatten(),
            }
        };
        let (buffers, future) = self
            .model
            .catch_device_error(|| backend.run_step(buffers, &inputs, &run_step))?;
        self.device_state.buffers = buffers;
        Ok(PendingStepMetrics(future))
    }

    /// Counts the step that was just queued, and logs. `timer` started before `batch` was loaded.
    pub(super) fn complete_step(
        &mut self,
        metrics: PendingStepMetrics,
        batch: &Batch,
        timer: &StepTimer,
    ) -> Result<()> {
        self.wait_for_step_metrics()?;
        let step = self.state.advance();
        self.in_flight_step = Some(InFlightStep {
            metrics,
            step,
            ids: batch.ids.clone(),
        });
        if let Some(outputs) = &mut self.outputs {
            outputs.logger.add_step_times(timer.get_times());
        }
        let config = &self.model.config;
        let is_logged = is_due(step, config.general.log_steps);
        let is_visualized = is_logged && config.extra.num_log_images > 0;
        if (is_logged && self.outputs.is_some())
            || is_visualized
            || !self.model.backend.is_asynchronous()
        {
            self.wait_for_step_metrics()?;
        }
        // All ranks gather the weights.
        if let Some(evaluator) = is_visualized.then(|| self.create_evaluator()).transpose()?
            && let Some(outputs) = &mut self.outputs
            && let Some(image) = evaluator.draw_predictions(batch)?
        {
            outputs.logger.log_image(step, "train/predictions", &image);
        }
        self.stop_conditions
            .deadline
            .record_step_duration(timer.elapsed());
        Ok(())
    }

    /// Waits for the last step, logs it, and fails if too many in a row were not finite.
    pub(super) fn wait_for_step_metrics(&mut self) -> Result<()> {
        let Some(InFlightStep { metrics, step, ids }) = self.in_flight_step.take() else {
            return Ok(());
        };
        let (metrics, model) = (metrics.wait()?, self.model);
        self.log_step(step, &metrics);
        let is_skipped = !metrics.get_grad_norm().is_finite();
        // In fp16, an overflow of the gradient alone is how the loss scale adapts.
        let is_overflow = model.backend.dtype() == DType::F16
            && metrics.terms.iter().all(|term| term.is_finite());
        let skipped_count = self
            .state
            .record_step_result(is_skipped, is_skipped && !is_overflow);
        if !is_skipped {
            return Ok(());
        }
        let report = NonFiniteReport {
            loss_terms: &model.loss_terms,
            dataset: &*self.train_data,
            metrics: &metrics,
            ids: &ids,
            has_other_ranks: model.group().world_size() > 1,
        };
        if !is_overflow
            && (model.group().rank() == 0 || !report.list_non_finite_samples().is_empty())
        {
            log::warn!("skipped step {step}: {report}");
        }
        ensure!(
            skipped_count < model.config.general.max_bad_steps,
            "{skipped_count} steps in a row were not finite (GENERAL.MAX_BAD_STEPS); in step {step}, {report}"
        );
        Ok(())
    }

    fn log_step(&mut self, step: u64, metrics: &StepMetrics) {
        let Some(outputs) = &mut self.outputs else {
            return;
        };
        let loss = self.model.compute_total_loss(&metrics.terms);
        outputs.logger.show_progress(step, loss);
        if !is_due(step, self.model.config.general.log_steps)
            && step != self.lr_schedule.total_steps
        {
            return;
        }
        let mut values = vec![
            ("loss", loss),
            ("grad_norm", metrics.get_grad_norm().into()),
            ("lr", self.lr_schedule.get_learning_rate(step - 1)),
        ];
        values.extend(
            (self.model.loss_terms.iter().zip(&metrics.terms))
                .map(|(term, &value)| (term.name, value.into())),
        );
        let failed_count = self.state.failed_samples.len();
        values.extend((failed_count > 0).then_some(("unreadable", failed_count as f64)));
        outputs.logger.log_step(step, &values);
    }
}
