//! The samples that could not be loaded, and the limit on their number.

use std::collections::BTreeSet;

use anyhow::{Error, Result, anyhow};
use baton_collective::Collective;
use baton_config::General;
use baton_data::{Batch, Part, SampleId};
use serde::{Deserialize, Serialize};

use crate::gather::all_gather_variable;
use crate::stop::StopReason;

/// The fraction is applied to at least this many samples, since among fewer it is mostly noise.
const MIN_DRAWN_COUNT: usize = 200;

/// The dataset index and the row of each training sample that failed to load.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FailedSampleSet(BTreeSet<[usize; 2]>);

/// The error for `failed_count` unreadable samples among `sample_count` of `dataset`, if that is too many.
pub fn check_failed_count(
    general: &General,
    dataset: &str,
    failed_count: usize,
    sample_count: usize,
) -> Option<Error> {
    let limit = general.get_bad_sample_limit(sample_count);
    (failed_count > limit).then(|| {
        anyhow!(
            "{failed_count} of {sample_count} samples of {dataset} are unreadable, and the limit is {limit} \
             (GENERAL.MAX_BAD_SAMPLES is {}, GENERAL.MAX_BAD_FRACTION is {}). `baton check` lists them all",
            general.max_bad_samples,
            general.max_bad_fraction
        )
    })
}

impl FailedSampleSet {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Collective. Adds the samples that all ranks' batches replaced, and logs each once. If that
    /// would exceed the limit, nothing is added and all ranks stop. `drawn_count` is the number of
    /// samples that the run has drawn from `parts`.
    pub fn record(
        &mut self,
        general: &General,
        group: &dyn Collective,
        parts: &[Part],
        batch: &Batch,
        drawn_count: usize,
    ) -> Result<Option<StopReason>> {
        let to_key = |id: SampleId| [id.part, id.index];
        let mut local: Vec<_> = (batch.sample_errors.iter())
            .filter(|failure| !self.0.contains(&to_key(failure.id)))
            .collect();
        local.sort_by_key(|failure| failure.id);
        local.dedup_by_key(|failure| failure.id);
        let added = all_gather_variable(
            group,
            local.iter().map(|failure| to_key(failure.id)).collect(),
        )?;
        let mut all = self.0.clone();
        all.extend(&added);
        for index in BTreeSet::from_iter(added.iter().map(|&[part, _]| part)) {
            let failed_count = all.range([index, 0]..[index + 1, 0]).count();
            let sample_count = parts[index].len.min(drawn_count.max(MIN_DRAWN_COUNT));
            let dataset = format!("DATASETS.TRAIN.{}", parts[index].name);
            if let Some(error) = check_failed_count(general, &dataset, failed_count, sample_count) {
                let failure = local.iter().find(|failure| failure.id.part == index);
                return Ok(Some(failure.map_or(StopReason::AnotherRank, |failure| {
                    StopReason::DataError(anyhow!("{}\n{error}", failure.message))
                })));
            }
        }
        for failure in local {
            log::warn!("{}; it is replaced by another sample", failure.message);
        }
        self.0 = all;
        Ok(None)
    }
}
