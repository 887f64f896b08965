//! The training loop and the training step. All ranks enter every method of [`Trainer`].
//!
//! The other modules hold the trainer's calls to one component each. The progress of the run
//! changes only through the methods of [`TrainerState`].

mod finish;
mod saving;
mod setup;
mod step_queue;
mod validating;

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::Result;
use baton_config::Config;
use baton_data::Dataset;
use baton_kernels::ForwardOptions;
use baton_models::{Pass, TrainingInputs};
use burn::tensor::{DType, Int, Tensor};

use crate::checkpoint::{PendingWrite, Run};
use crate::checkpoint_manager::CheckpointManager;
use crate::dataset_loss_weights::DatasetLossWeights;
use crate::device_state::DeviceState;
use crate::lr_schedule::LrSchedule;
use crate::metrics_logger::MetricsLogger;
use crate::model::Model;
use crate::optimizer::{Gradient, Optimizer};
use crate::process_context::ProcessContext;
use crate::running_stats::RunningStatsUpdater;
use crate::sampler::DistributedBatchSampler;
use crate::save_timer::SaveTimer;
use crate::step_io::{StepInputs, StepMetrics};
use crate::step_timer::StepTimer;
use crate::stop::StopReason;
use crate::stop_conditions::StopConditions;
use crate::tensor_state::TensorState;
use crate::trainer_state::TrainerState;
use crate::validation::Validator;
use step_queue::InFlightStep;
pub use step_queue::PendingStepMetrics;

pub struct Trainer<'a> {
    model: &'a Model,
    process: &'a ProcessContext,
    train_data: Arc<dyn Dataset>,
    sampler: DistributedBatchSampler,
    dataset_loss_weights: DatasetLossWeights,
    lr_schedule: LrSchedule,
    optimizer: Optimizer,
    running_stats_updater: RunningStatsUpdater,
    validator: Option<Validator>,
    stop_conditions: StopConditions,
    save_timer: SaveTimer,
    /// This rank's blocks of the last save. Rank 0's are in its `CheckpointManager`.
    pending_write: Option<PendingWrite>,
    /// On rank 0 only.
    outputs: Option<RunOutputs>,
    state: TrainerState,
    device_state: DeviceState,
    /// The step that this launch began at.
    first_step: u64,
    in_flight_step: Option<InFlightStep>,
}

/// Rank 0's logs and checkpoints.
struct RunOutputs {
    logger: MetricsLogger,
    checkpoints: CheckpointManager,
    /// The config to save. It names this run, and resumes it.
    config: Config,
    /// Whether this launch started from one of the run's checkpoints.
    is_resumed: bool,
    /// Holds the directories' locks, so it is dropped last.
    run: Run,
}

impl Trainer<'_> {
    /// Trains until the run is finished, or returns why it stopped early.
    pub fn run(&mut self) -> Result<Option<StopReason>> {
        let mut loader = self.create_loader(self.state.step..self.lr_schedule.total_steps);
        loop {
            if let ControlFlow::Break(reason) = self.validate_if_due()? {
                return Ok(Some(reason));
            }
            if self.is_at_end() {
                return Ok(None);
            }
            self.save_if_due()?;
            let mut timer = StepTimer::start(&*self.model.backend);
            let batch = match self.next_batch(&mut loader, &mut timer)? {
                ControlFlow::Continue(batch) => batch,
                ControlFlow::Break(reason) => return Ok(Some(reason)),
            };
            let metrics = self.enqueue_step(self.state.step, &batch)?;
            self.complete_step(metrics, &batch, &timer)?;
            loader.recycle(batch);
        }
    }

    /// One optimizer step: forward, backward, reduce, clip and update.
    ///
    /// It is a pure function of its arguments, and takes every decision on the device, so a GPU can
    /// replay it as one graph. `pixels` is `[samples, height, width, 3]`, for all micro-batches.
    fn train_step(
        &self,
        state: TensorState<Tensor<1>>,
        pixels: Tensor<4, Int>,
        inputs: StepInputs<Tensor<1>>,
    ) -> (TensorState<Tensor<1>>, StepMetrics<Tensor<1>>) {
        let (model, device_state) = (self.model, &self.device_state);
        let (config, backend, sizes) = (
            &model.config,
            &model.backend,
            self.sampler.micro_batch_sizes(),
        );
        let is_distributed = model.group().world_size() > 1;
        let split_samples = |array: Tensor<1>| array.reshape([pixels.dims()[0] as i32, -1]);
        let (labels, noise) = (
            split_samples(inputs.labels),
            inputs.noise.map(split_samples),
        );
        let loss_weights = inputs.loss_weights.map(split_samples);
        let normalizers =
            model.compute_loss_normalizers(labels.clone(), self.sampler.global_batch_size());
        let loss_scale = (backend.dtype() == DType::F16).then(|| state.counters.loss_scale.clone());
        let mut term_weights = device_state.term_weights.clone() / normalizers.clone().unsqueeze();
        if let Some(scale) = &loss_scale {
            term_weights = term_weights * scale.clone().unsqueeze();
        }

        // On several ranks, `state` has shards. The weights arrive beside the first forward pass, and
        // the gradient is reduced beside the last backward pass.
        let exchange = device_state.shard_exchange.as_ref();
        let gathered_weights = exchange.map(|exchange| {
            exchange.start_weight_gather(
                state.weights.trainable.clone(),
                state.autocast_weights.clone(),
            )
        });
        let reducer = exchange.map(|exchange| {
            exchange.create_gradient_reducer(
                device_state.gradient_buffer.clone(),
                config.train.reduce_bf16,
            )
        });

        // Forward and backward. The gradients of the micro-batches accumulate in `gradient_buffer`.
        let last_index = inputs.drop_path_masks.len() - 1;
        let (mut running_stats, mut losses) = (state.weights.running_stats.clone(), Vec::new());
        for (index, drop_path_masks) in inputs.drop_path_masks.into_iter().enumerate() {
            let rows = index * sizes.local..(index + 1) * sizes.local;
            let training = TrainingInputs {
                noise: noise.clone().map(|noise| noise.slice(rows.clone())),
                drop_path_masks,
                gradient_buffer: device_state.gradient_buffer.clone(),
                options: ForwardOptions {
                    sync_batch_norm: (config.general.use_syncbn && is_distributed).then_some(sizes),
                    recompute: config.train.checkpoint_activations,
                },
            };
            let autocast_weights = device_state.get_autocast_weights(&state);
            let pass = Pass::with_autocast_weights(
                backend.clone(),
                state.weights.clone(),
                autocast_weights,
                Some(training),
            )
            .with_frozen_backbone(inputs.is_backbone_frozen)
            .with_sharding(
                gathered_weights.clone(),
                reducer.clone().filter(|_| index == last_index),
            );
            let images = model.standardize_images(pixels.clone().slice(rows.clone()));
            let mut sample_losses = model
                .forward(&pass, images, labels.clone().slice(rows.clone()))
                .losses;
            if let Some(weights) = &loss_weights {
                sample_losses = sample_losses * weights.clone().slice(rows);
            }
            let updates = pass.backward((sample_losses.clone() * term_weights.clone()).sum());
            running_stats = self
                .running_stats_updater
                .update_running_stats(running_stats, updates);
            losses.push(sample_losses.without_autodiff());
        }
        let losses = Tensor::cat(losses, 0);
        let mut terms = losses.clone().sum_dim(0).flatten(0, 1) / normalizers;
        // A loss or a statistic can be infinite while the gradient is not. This is then NaN, else 0.
        let non_finite_marker =
            ((losses.clone() * term_weights).sum() + running_stats.clone().sum()) * 0.0;

        // Reduce. The norm carries the marker, so that all ranks skip a step alike.
        let mut parts = match reducer {
            Some(reducer) => reducer.wait_for_gradient(),
            None => device_state.gradient_buffer.take_gradient(),
        };
        // The update is in place only if nothing else refers to the shard.
        drop(gathered_weights);
        if !backend.supports_per_tensor_gradients() {
            parts = vec![backend.flatten(parts)];
        }
        let mut norm = self.optimizer.compute_norm(
            &**backend,
            &parts,
            non_finite_marker,
            inputs.is_backbone_frozen,
        );
        if is_distributed {
            let sums = backend.all_reduce(Tensor::cat(vec![norm.square(), terms], 0), false);
            (norm, terms) = (sums.clone().slice(..1).sqrt(), sums.slice(1..));
        }

        // Clip and update.
        let gradient = self.optimizer.clip_gradient(Gradient {
            parts,
            norm,
            loss_scale,
            is_backbone_frozen: inputs.is_backbone_frozen,
        });
        let metrics = StepMetrics {
            grad_norm: gradient.norm.clone(),
            terms,
            losses: losses.flatten(0, 1),
        };
        let state = self.optimizer.update(
            &**backend,
            state,
            gradient,
            running_stats,
            inputs.learning_rate,
        );
        (state, metrics)
    }

    /// Whether all steps are done, or the score has stopped improving.
    fn is_at_end(&self) -> bool {
        self.state.step >= self.lr_schedule.total_steps
            || self
                .state
                .scores
                .has_plateaued(self.model.config.general.early_stop_validations)
    }
}

pub fn is_due(step: u64, interval: u64) -> bool {
    interval > 0 && step.is_multiple_of(interval)
}
