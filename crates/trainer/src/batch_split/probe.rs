//! Runs forward and backward passes on blank samples, to see how much memory they need.
//!
//! A pass calls no collective, so one rank can run out of memory without blocking the others.

use anyhow::{Context, Result, ensure};
use baton_config::Size;
use baton_kernels::{
    DropPathSampler, ForwardOptions, OutOfMemory, catch_device_error, create_flat_tensor,
    read_values,
};
use baton_models::{Pass, TrainingInputs};
use burn::tensor::Tensor;

use super::resident_memory::{read_available_bytes, read_peak_bytes, reset_peak_bytes};
use super::search::{search_by_attempts, search_by_measurements};
use crate::device_state::DeviceState;
use crate::gather::all_gather_variable;
use crate::model::Model;
use crate::tensor_files::count_checkpoint_bytes;
use crate::validation::Evaluator;

/// The ratio of the memory that must be free to what a pass needs. The rest is for fragmentation, a
/// graph's pool and the collectives' buffers.
const SAFETY_FACTOR: f64 = 1.25;
/// The buffers of one thread that loads images or writes files. None of them runs yet.
const THREAD_BYTES: usize = 64 << 20;

pub struct MemoryProbe<'a> {
    model: &'a Model,
    /// Has the weights, gathered from all ranks' shards.
    evaluator: Evaluator<'a>,
    label_len: usize,
    /// The largest training size.
    image_size: Size,
}

impl<'a> MemoryProbe<'a> {
    /// Collective.
    pub fn new(model: &'a Model, label_len: usize, device_state: &DeviceState) -> Result<Self> {
        let image_sizes = model.config.train_sizes().into_iter();
        Ok(Self {
            model,
            evaluator: device_state.create_evaluator(model)?,
            label_len,
            image_size: (image_sizes.max_by_key(|size| size.byte_count()))
                .expect("there is a training size"),
        })
    }

    /// Collective. The index of the largest of `sizes`, which ascend, that fits on this rank.
    pub fn find_largest_size(&self, sizes: &[usize], local_rank: usize) -> Result<usize> {
        match self.model.backend.has_separate_memory() {
            true => self.search_device_memory(sizes),
            false => (self.search_host_memory(sizes, local_rank)).context(
                "TRAIN.ACCUMULATE is auto, but the memory use cannot be measured; set a number",
            ),
        }
    }

    fn search_device_memory(&self, sizes: &[usize]) -> Result<usize> {
        ensure!(
            self.model.config.train.max_memory_gb.is_none(),
            "TRAIN.MAX_MEMORY_GB applies only to a CPU, and the device is {}. Remove the key",
            self.model.backend.device_name()
        );
        search_by_attempts(sizes, |size| {
            match self.run_passes((size as f64 * SAFETY_FACTOR).ceil() as usize) {
                Err(error) if error.is::<OutOfMemory>() => Ok(false),
                result => result.map(|()| true),
            }
        })
    }

    fn search_host_memory(&self, sizes: &[usize], local_rank: usize) -> Result<usize> {
        let config = &self.model.config;
        let base_bytes = reset_peak_bytes()?;
        let available_bytes = read_available_bytes()?;
        // No rank allocates until all have read the available memory, which those of a node share.
        let local_ranks = all_gather_variable(self.model.group(), vec![local_rank])?;
        let node_rank_count = 1 + local_ranks.into_iter().fold(0, usize::max);
        let max_bytes = (config.train.max_memory_gb)
            .map_or(u64::MAX, |limit| (limit * f64::from(1 << 30)) as u64);
        let free_bytes =
            (available_bytes / node_rank_count as u64).min(max_bytes.saturating_sub(base_bytes));

        // This rank's shard of the state may not be resident yet, and a save queues a copy.
        let state_bytes = 2 * count_checkpoint_bytes(self.model) / self.model.group().world_size();
        let batch_bytes = sizes[sizes.len() - 1] * self.image_size.byte_count();
        let loader_bytes = (2 * config.general.prefetch_factor + 3) * batch_bytes
            + (config.general.num_workers + 1) * THREAD_BYTES;
        let pass_bytes = free_bytes.saturating_sub((state_bytes + loader_bytes) as u64);
        search_by_measurements(sizes, (pass_bytes as f64 / SAFETY_FACTOR) as u64, |size| {
            reset_peak_bytes()?;
            self.run_passes(size)?;
            Ok(read_peak_bytes()?.saturating_sub(base_bytes))
        })
    }

    /// Runs the forward and the backward pass of `sample_count` samples, and waits for them.
    fn run_passes(&self, sample_count: usize) -> Result<()> {
        let (model, size) = (self.model, self.image_size);
        let (backend, layout, device) = (&model.backend, &model.layout, model.backend.device());
        let create_mask = |&rate: &f64| {
            let mask = DropPathSampler::new(rate, 0.5).build_mask(0..sample_count, true);
            mask.map(|values| create_flat_tensor(values, &device))
        };
        catch_device_error(|| {
            let noise_len = layout.noise_len();
            let training = TrainingInputs {
                noise: (noise_len > 0)
                    .then(|| Tensor::full([sample_count, noise_len], 0.5, &device)),
                drop_path_masks: layout.drop_path_rates().iter().map(create_mask).collect(),
                gradient_buffer: backend.create_gradient_buffer(layout.buffer_lengths().trainable),
                options: ForwardOptions {
                    sync_batch_norm: None,
                    recompute: model.config.train.checkpoint_activations,
                },
            };
            let pass = Pass::with_autocast_weights(
                backend.clone(),
                self.evaluator.weights.clone(),
                self.evaluator.autocast_weights.clone(),
                Some(training),
            );
            let pixels = backend.upload(
                &vec![0; sample_count * size.byte_count()],
                [sample_count, size.height, size.width, 3],
            );
            let labels = Tensor::zeros([sample_count, self.label_len], &device);
            let loss = model
                .forward(&pass, model.standardize_images(pixels), labels)
                .losses
                .sum();
            pass.backward(loss.clone());
            read_values(loss.without_autodiff());
        })
    }
}
