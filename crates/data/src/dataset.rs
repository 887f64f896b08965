//! The interface between a task's data and the loader.

use std::path::Path;

use anyhow::{Result, bail};
use baton_config::{DatasetEntry, Size};

use crate::random::Rng;

/// One named subset of a [`Dataset`], from one entry of the config.
#[derive(Clone, Debug, PartialEq)]
#[doc(alias = "SubsetInfo")]
pub struct Part {
    /// The key of its entry.
    pub name: String,
    /// Its number of samples.
    pub len: usize,
    /// Its sampling weight, before normalization.
    pub weight: Option<f64>,
}

impl Part {
    /// The subset that `entry` selects from a source of `len` samples.
    #[doc(alias = "from_entry")]
    pub fn of(entry: &DatasetEntry, len: usize) -> Self {
        Self {
            name: entry.name.clone(),
            len: len.min(entry.num_samples.unwrap_or(usize::MAX)),
            weight: entry.weight,
        }
    }
}

/// Identifies a sample of a [`Dataset`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SampleId {
    /// Index into [`Dataset::parts`].
    #[doc(alias = "subset_index")]
    pub part: usize,
    /// The sample's index within that subset.
    pub index: usize,
}

/// An indexed collection of samples, each an image and a row of labels.
pub trait Dataset: Send + Sync {
    /// The subsets, in the order of the config's entries.
    #[doc(alias = "subsets")]
    fn parts(&self) -> &[Part];

    /// For each of [`parts`](Self::parts), a digest of its labels and of its samples' order and
    /// relative names, or `None` if that is unknown. It does not depend on where the data is stored.
    fn get_digests(&self) -> Vec<Option<String>> {
        vec![None; self.parts().len()]
    }

    /// The [`Source::summarize_labels`](crate::Source::summarize_labels) of subset `part`.
    fn summarize_labels(&self, _part: usize) -> Option<serde_json::Value> {
        None
    }

    /// The bytes that its `IN_MEMORY` subsets occupy once every sample has been loaded.
    fn estimate_cache_bytes(&self) -> usize {
        0
    }

    /// The number of values in one row of labels.
    fn label_len(&self) -> usize;

    /// Overwrites all of `image` (`[height, width, 3]`, RGB) and `labels` (`[label_len]`).
    ///
    /// The result must depend only on the arguments. `augment` is `None` for evaluation.
    fn load(
        &self,
        id: SampleId,
        augment: Option<&mut Rng>,
        size: Size,
        image: &mut [u8],
        labels: &mut [f32],
    ) -> Result<()>;

    /// A description that locates the sample in error messages, such as its file name.
    #[doc(alias = "describe_sample")]
    fn describe(&self, id: SampleId) -> String;

    /// Decodes the entire sample to detect errors, and returns the names of its labels.
    fn inspect_sample(&self, id: SampleId, size: Size) -> Result<Vec<String>> {
        let (mut image, mut labels) = (vec![0; size.byte_count()], vec![0.0; self.label_len()]);
        self.load(id, None, size, &mut image, &mut labels)
            .map(|()| Vec::new())
    }

    /// Writes the pack of subset `part` into `output_directory`, and returns its size in bytes. `on_sample`
    /// is called for each sample, with its error if it failed to load.
    fn write_pack(
        &self,
        _part: usize,
        _output_directory: &Path,
        _on_sample: &(dyn Fn(SampleId, Option<anyhow::Error>) + Sync),
    ) -> Result<u64> {
        bail!("this dataset cannot be packed")
    }
}

/// `min(count, len)` increasing indices, evenly spaced over `0..len` and starting at 0.
pub fn list_evenly_spaced_indices(len: usize, count: usize) -> impl Iterator<Item = usize> {
    let count = count.min(len);
    (0..count).map(move |position| (position as u128 * len as u128 / count as u128) as usize)
}

/// Up to `count` samples, evenly spaced over the concatenation of `parts`.
pub fn select_evenly_spaced_samples(parts: &[Part], count: usize) -> Vec<SampleId> {
    let (mut part, mut part_start) = (0, 0);
    let locate_sample = |index: usize| {
        while index >= part_start + parts[part].len {
            (part, part_start) = (part + 1, part_start + parts[part].len);
        }
        SampleId {
            part,
            index: index - part_start,
        }
    };
    let total_len = parts.iter().map(|part| part.len).sum();
    list_evenly_spaced_indices(total_len, count)
        .map(locate_sample)
        .collect()
}
