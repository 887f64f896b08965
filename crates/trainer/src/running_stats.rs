//! Batch norm's running mean and variance.

use std::cell::RefCell;
use std::collections::HashMap;

use baton_kernels::create_flat_tensor;
use baton_models::{BatchNormUpdate, BatchNormUpdates};
use burn::tensor::Tensor;

/// The weight of a batch in the running statistics, as in PyTorch.
const MOMENTUM: f32 = 0.1;

/// The offset of each batch norm in a list of updates, and the bits of its Bessel correction.
type CorrectionKey = Vec<(usize, u32)>;

/// Updates the statistics of all batch norms in one operation on their flat buffer.
#[derive(Default)]
pub struct RunningStatsUpdater {
    /// The factors that make the variances unbiased. A captured step cannot upload them.
    correction_cache: RefCell<HashMap<CorrectionKey, Tensor<1>>>,
}

impl RunningStatsUpdater {
    /// A batch norm that ran several times is updated once for each, in order. One that did not run is unchanged.
    pub fn update_running_stats(
        &self,
        running_stats: Tensor<1>,
        updates: BatchNormUpdates,
    ) -> Tensor<1> {
        updates
            .into_iter()
            .fold(running_stats, |running_stats, updates| {
                let corrections = self.get_corrections(&running_stats, &updates);
                let slice_old =
                    |start: usize, end: usize| running_stats.clone().narrow(0, start, end - start);
                let slice_unchanged =
                    |start: usize, end: usize| (start < end).then(|| slice_old(start, end));
                let (mut targets, mut end) = (Vec::new(), 0);
                for BatchNormUpdate { offset, statistics } in updates {
                    let moments = statistics.moments.flatten::<1>(0, 1);
                    targets.extend(slice_unchanged(end, offset));
                    end = offset + moments.dims()[0];
                    targets.push(match statistics.is_valid {
                        Some(is_valid) => {
                            slice_old(offset, end) + (moments - slice_old(offset, end)) * is_valid
                        }
                        None => moments,
                    });
                }
                targets.extend(slice_unchanged(end, running_stats.dims()[0]));
                running_stats.clone()
                    + (Tensor::cat(targets, 0) * corrections - running_stats) * MOMENTUM
            })
    }

    fn get_corrections(&self, running_stats: &Tensor<1>, updates: &[BatchNormUpdate]) -> Tensor<1> {
        let key = updates
            .iter()
            .map(|update| (update.offset, update.statistics.correction.to_bits()));
        let create_corrections = || {
            let mut factors = vec![1.0; running_stats.dims()[0]];
            for update in updates {
                let channel_count = update.statistics.moments.dims()[1];
                factors[update.offset + channel_count..][..channel_count]
                    .fill(update.statistics.correction);
            }
            create_flat_tensor(factors, &running_stats.device())
        };
        let mut cache = self.correction_cache.borrow_mut();
        cache
            .entry(key.collect())
            .or_insert_with(create_corrections)
            .clone()
    }
}
