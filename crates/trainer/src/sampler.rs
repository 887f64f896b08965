//! The samples and random numbers of each step. They are pure functions of the seed, the step and
//! the position in the global batch, so a resume needs no generator state.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{Config, Size};
use baton_data::random::Rng;
use baton_data::{BatchRequest, Part, SampleRequest, Sampler};
use baton_kernels::{BatchSizes, DropPathMask, DropPathSampler};

/// Gives one rank its part of each global batch. Steps count from 0.
#[derive(Clone)]
pub struct DistributedBatchSampler {
    seed: u64,
    sampler: Arc<Sampler>,
    image_sizes: Vec<Size>,
    global_batch_size: usize,
    micro_batch_count: usize,
    /// This rank's positions in each micro-batch.
    local_range: Range<usize>,
}

/// The part of `0..len` that belongs to `rank`.
pub fn get_rank_range(len: usize, rank: usize, world_size: usize) -> Range<usize> {
    len * rank / world_size..len * (rank + 1) / world_size
}

impl DistributedBatchSampler {
    pub fn new(
        config: &Config,
        parts: &[Part],
        global_batch_size: usize,
        rank: usize,
        world_size: usize,
    ) -> Result<Self> {
        let (seed, micro_batch_count) =
            (config.general.seed, config.train.accumulate.batch_count());
        let sampler = Sampler::new(parts, seed, config.train.shuffle).context("DATASETS.TRAIN")?;
        ensure!(
            global_batch_size.is_multiple_of(micro_batch_count)
                && global_batch_size / micro_batch_count >= world_size,
            "the run's global batch of {global_batch_size} cannot be split into TRAIN.ACCUMULATE = {micro_batch_count} equal \
             batches with a sample for each of {world_size} ranks"
        );
        Ok(Self {
            seed,
            sampler: Arc::new(sampler),
            image_sizes: config.train_sizes(),
            global_batch_size,
            micro_batch_count,
            local_range: get_rank_range(global_batch_size / micro_batch_count, rank, world_size),
        })
    }

    /// The sampler of a single process that loads entire global batches.
    pub fn new_unsplit(config: &Config, parts: &[Part]) -> Result<Self> {
        Self::new(config, parts, config.global_batch_size(), 0, 1)
    }

    /// This sampler with each batch split into `split_count` micro-batches, which divides its size.
    pub fn split_batches(mut self, split_count: usize, rank: usize, world_size: usize) -> Self {
        self.micro_batch_count *= split_count;
        self.local_range = get_rank_range(self.micro_batch_sizes().global, rank, world_size);
        self
    }

    pub fn micro_batch_count(&self) -> usize {
        self.micro_batch_count
    }

    pub fn global_batch_size(&self) -> usize {
        self.global_batch_size
    }

    pub fn steps_per_epoch(&self) -> u64 {
        (self.sampler.epoch_len() / self.global_batch_size).max(1) as u64
    }

    pub fn micro_batch_sizes(&self) -> BatchSizes {
        BatchSizes {
            local: self.local_range.len(),
            global: self.global_batch_size / self.micro_batch_count,
        }
    }

    /// This rank's positions in the global batch, for each micro-batch.
    fn list_micro_batches(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.global_batch_size).step_by(self.micro_batch_sizes().global);
        starts.map(|start| start + self.local_range.start..start + self.local_range.end)
    }

    fn list_positions(&self) -> impl Iterator<Item = u64> {
        self.list_micro_batches()
            .flatten()
            .map(|position| position as u64)
    }

    /// This rank's samples of `step`.
    pub fn create_request(&self, step: u64) -> BatchRequest {
        let request_sample = |position| SampleRequest {
            id: self
                .sampler
                .get_sample(step * self.global_batch_size as u64 + position),
            augment: Some(Rng::new(self.seed, "augment", step, position)),
        };
        BatchRequest {
            size: self.image_sizes
                [Rng::new(self.seed, "size", step, 0).below(self.image_sizes.len())],
            samples: self.list_positions().map(request_sample).collect(),
        }
    }

    pub fn create_requests(
        &self,
        steps: Range<u64>,
    ) -> impl Iterator<Item = BatchRequest> + Send + use<> {
        let sampler = self.clone();
        steps.map(move |step| sampler.create_request(step))
    }

    /// `len` uniform numbers for each of this rank's samples of `step`.
    pub fn draw_noise(&self, step: u64, len: usize) -> Vec<f32> {
        let mut noise = Vec::new();
        for position in self.list_positions() {
            let start = noise.len();
            noise.resize(start + len, 0.0);
            Rng::new(self.seed, "noise", step, position).fill_uniform(&mut noise[start..]);
        }
        noise
    }

    /// For each of this rank's micro-batches of `step`, the mask of each branch of `drop_rates`.
    pub fn draw_drop_path_masks(
        &self,
        step: u64,
        drop_rates: &[f64],
        has_static_shapes: bool,
    ) -> Vec<Vec<DropPathMask<Vec<f32>>>> {
        let draw_masks = |positions: Range<usize>| {
            let masks = drop_rates.iter().zip(0..).map(|(&rate, branch)| {
                let uniform = Rng::new(self.seed, "drop path", step, branch).uniform();
                DropPathSampler::new(rate, uniform).build_mask(positions.clone(), has_static_shapes)
            });
            masks.collect()
        };
        self.list_micro_batches().map(draw_masks).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranks_partition_each_global_batch() {
        let parts = [Part {
            name: "a".into(),
            len: 1000,
            weight: None,
        }];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..30 {
            let (accumulate, world_size) = (random.usize(1..4), random.usize(1..5));
            let (batch_size, step) = (accumulate * random.usize(world_size..12), random.u64(..20));
            let config =
                Config::from_yaml(&format!("TRAIN: {{ACCUMULATE: {accumulate}}}"), &[]).unwrap();
            let list_samples = |rank, world_size| {
                let sampler =
                    DistributedBatchSampler::new(&config, &parts, batch_size, rank, world_size)
                        .unwrap();
                let noise = sampler.draw_noise(step, 1).into_iter().map(f32::to_bits);
                let ids = sampler
                    .create_request(step)
                    .samples
                    .into_iter()
                    .map(|sample| sample.id);
                ids.zip(noise).collect::<Vec<_>>()
            };
            let mut expected = list_samples(0, 1);
            let mut actual: Vec<_> = (0..world_size)
                .flat_map(|rank| list_samples(rank, world_size))
                .collect();
            expected.sort();
            actual.sort();
            assert_eq!((actual.len(), actual), (batch_size, expected));
        }
    }
}
