//! Maps a run's global sample index to a sample.

use anyhow::{Context, Result, ensure};

use crate::random::{Rng, mix};
use crate::{Part, SampleId};

/// Normalized weights are integer multiples of 2^-40, so that the interleaving is exact.
const WEIGHT_SCALE: f64 = (1u64 << 40) as f64;
const FEISTEL_ROUNDS: usize = 8;

/// The sample order of a run, as a pure function of the seed and the global sample index.
///
/// Without weights, each epoch visits every sample of every subset once. With weights, the subsets are
/// interleaved in proportion, and each visits all of its samples before it repeats any.
#[derive(Clone, Debug)]
pub struct Sampler {
    seed: u64,
    shuffle: bool,
    /// The prefix sums of the subsets' lengths, from 0.
    offsets: Vec<usize>,
    /// The prefix sums of the subsets' fixed-point weights, from 0, if they have weights.
    cumulative_weights: Option<Vec<u64>>,
}

impl Sampler {
    /// Fails if `parts` have no samples, or if only some of them have a weight.
    pub fn new(parts: &[Part], seed: u64, shuffle: bool) -> Result<Self> {
        let mut offsets = vec![0];
        for (index, part) in parts.iter().enumerate() {
            let end = part.len.checked_add(offsets[index]);
            offsets.push(end.context("the total sample count overflows usize")?);
        }
        ensure!(offsets[parts.len()] > 0, "the datasets have no samples");
        let is_weighted = parts.iter().any(|part| part.weight.is_some());
        let cumulative_weights = is_weighted
            .then(|| compute_cumulative_weights(parts))
            .transpose()?;
        Ok(Self {
            seed,
            shuffle,
            offsets,
            cumulative_weights,
        })
    }

    /// The sum of the parts' lengths.
    pub fn epoch_len(&self) -> usize {
        self.offsets[self.offsets.len() - 1]
    }

    /// The sample at `global_index = step * global_batch_size + position`.
    pub fn get_sample(&self, global_index: u64) -> SampleId {
        if let Some(cumulative_weights) = &self.cumulative_weights {
            let (part, subset_draw_index) = select_subset(cumulative_weights, global_index);
            let len = self.offsets[part + 1] - self.offsets[part];
            SampleId {
                part,
                index: self.get_permuted_index(part, len, subset_draw_index),
            }
        } else {
            let concatenated_index = self.get_permuted_index(0, self.epoch_len(), global_index);
            let part = self
                .offsets
                .partition_point(|&start| start <= concatenated_index)
                - 1;
            SampleId {
                part,
                index: concatenated_index - self.offsets[part],
            }
        }
    }

    /// Element `sequence_index` of an infinite sequence of permutations of `0..len`, one per epoch.
    fn get_permuted_index(&self, stream_id: usize, len: usize, sequence_index: u64) -> usize {
        let (epoch, index) = (sequence_index / len as u64, sequence_index % len as u64);
        if !self.shuffle {
            return index as usize;
        }
        permute_index(
            Rng::new(self.seed, "order", stream_id as u64, epoch),
            len as u64,
            index,
        ) as usize
    }
}

fn compute_cumulative_weights(parts: &[Part]) -> Result<Vec<u64>> {
    let mut weights = Vec::new();
    for Part { name, len, weight } in parts {
        let weight = weight.with_context(|| {
            format!(
                "dataset {name} has no WEIGHT, but others do: set WEIGHT on all datasets or on none"
            )
        })?;
        ensure!(
            weight.is_finite() && weight >= 0.0,
            "dataset {name}: WEIGHT is {weight}, expected a number of at least 0"
        );
        ensure!(
            weight == 0.0 || *len > 0,
            "dataset {name} has a WEIGHT but no samples"
        );
        weights.push(weight);
    }
    let total: f64 = weights.iter().sum();
    ensure!(
        total > 0.0 && total.is_finite(),
        "the datasets' WEIGHTs sum to {total}, expected a positive number"
    );
    let mut cumulative_weights = vec![0];
    for (index, weight) in weights.iter().enumerate() {
        cumulative_weights
            .push(cumulative_weights[index] + (weight / total * WEIGHT_SCALE).ceil() as u64);
    }
    Ok(cumulative_weights)
}

/// The subset of draw `draw_index`, and the number of its earlier draws.
///
/// The subsets are bisected recursively. At each split, the first half has had its exact fraction of the
/// earlier draws, rounded to the nearest integer as in Bresenham's line algorithm.
fn select_subset(cumulative_weights: &[u64], mut draw_index: u64) -> (usize, u64) {
    let (mut first, mut end) = (0, cumulative_weights.len() - 1);
    while end - first > 1 {
        let middle = first.midpoint(end);
        let first_half_weight = u128::from(cumulative_weights[middle] - cumulative_weights[first]);
        let total = u128::from(cumulative_weights[end] - cumulative_weights[first]);
        let count_first_half_draws =
            |draw_count: u128| (draw_count * first_half_weight + total / 2) / total;
        let earlier_count = count_first_half_draws(draw_index.into());
        if count_first_half_draws(u128::from(draw_index) + 1) > earlier_count {
            (end, draw_index) = (middle, earlier_count as u64);
        } else {
            (first, draw_index) = (middle, draw_index - earlier_count as u64);
        }
    }
    (first, draw_index)
}

/// A keyed permutation of `0..len`: a Feistel network over the next power of four, applied until
/// the result is in range.
fn permute_index(mut key: Rng, len: u64, mut index: u64) -> u64 {
    let keys: [u64; FEISTEL_ROUNDS] = std::array::from_fn(|_| key.next_u64());
    // Narrower halves would make some permutations of a tiny dataset much likelier than others.
    let half_bits = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(3);
    let mask = (1 << half_bits) - 1;
    loop {
        let (mut left, mut right) = (index >> half_bits, index & mask);
        for key in keys {
            (left, right) = (right, left ^ (mix(right ^ key) & mask));
        }
        index = left << half_bits | right;
        if index < len {
            return index;
        }
    }
}
