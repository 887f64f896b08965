//! The datasets of one split, concatenated and passed through a task's transform.

mod packing;

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use anyhow::{Context, Error, Result, bail, ensure};
use baton_config::{Config, DatasetEntry, Size, Split};

use crate::cached_region::CachedRegion;
use crate::random::Rng;
use crate::{
    Dataset, Digester, Image, Part, Recipe, RequiredRegion, SampleId, Source,
    list_evenly_spaced_indices,
};

/// The number of samples tried when a source is opened, to detect a wrong `IMG_DIR`.
const SPOT_CHECK_SAMPLE_COUNT: usize = 16;
/// The number of samples for [`Recipe::check_sampled_labels`].
const LABEL_CHECK_SAMPLE_COUNT: usize = 128;

/// One cell for each sample of an `IN_MEMORY` dataset, filled on first use.
type Cache<L> = Vec<OnceLock<Box<(CachedRegion, L)>>>;

/// A concatenation of [`Source`]s, with one transform ([`Recipe`]).
#[doc(alias = "ConcatDataset")]
pub struct Mix<R: Recipe> {
    parts: Vec<Part>,
    sources: Vec<Box<dyn Source<R::Label>>>,
    caches: Vec<Option<Cache<R::Label>>>,
    digests: Vec<Option<String>>,
    transform: R,
    config: Config,
    split: Split,
    /// The largest input size, which packs and caches must support.
    max_input_size: Size,
    /// A time before any source read its labels.
    open_time: SystemTime,
}

/// The source of a training set with `WEIGHT` 0.
struct UnusedSource;

impl<L> Source<L> for UnusedSource {
    fn len(&self) -> usize {
        0
    }

    fn load(&self, _index: usize, _size: Size) -> Result<(Image<'_>, L)> {
        bail!("a dataset with WEIGHT 0 is not opened")
    }

    fn describe(&self, index: usize) -> String {
        format!("sample {index}")
    }
}

impl<R: Recipe> Mix<R> {
    /// Opens each entry of `split` with `open_source`, or from its pack if `DATASETS.PACKS` is set.
    /// Returns `None` if the split has no entries. A training set with `WEIGHT` 0 is not opened, and its
    /// part has no samples.
    pub fn open(
        config: &Config,
        split: Split,
        transform: R,
        mut open_source: impl FnMut(&DatasetEntry) -> Result<Box<dyn Source<R::Label>>>,
    ) -> Result<Option<Arc<dyn Dataset>>> {
        let sizes = match split {
            Split::Train => config.train_sizes(),
            Split::Val => vec![config.model.size()],
        };
        let max_input_size = sizes
            .into_iter()
            .fold(Size::default(), |max_size, size| Size {
                height: max_size.height.max(size.height),
                width: max_size.width.max(size.width),
            });
        let (parts, sources, caches, digests) = Default::default();
        let mut mix = Self {
            parts,
            sources,
            caches,
            digests,
            transform,
            config: config.clone(),
            split,
            max_input_size,
            open_time: SystemTime::now(),
        };
        for entry in config.datasets.of(split) {
            if !entry.is_used(split) {
                // The sample order depends on each part's index.
                mix.push_source(entry, Box::new(UnusedSource));
                continue;
            }
            let source = match &config.datasets.packs {
                Some(directory) => mix.open_pack(directory, entry, &mut open_source),
                None => open_source(entry),
            };
            source
                .and_then(|source| mix.add_checked_source(entry, source))
                .with_context(|| format!("DATASETS.{split}.{}", entry.name))?;
        }
        Ok((!mix.parts.is_empty()).then(|| Arc::new(mix) as _))
    }

    fn push_source(&mut self, entry: &DatasetEntry, source: Box<dyn Source<R::Label>>) {
        let part = Part::of(entry, source.len());
        let create_cache = || (0..part.len).map(|_| OnceLock::new()).collect();
        self.caches.push(entry.in_memory.then(create_cache));
        self.parts.push(part);
        self.digests.push(source.compute_digest());
        self.sources.push(source);
    }

    fn add_checked_source(
        &mut self,
        entry: &DatasetEntry,
        source: Box<dyn Source<R::Label>>,
    ) -> Result<()> {
        ensure!(source.len() > 0, "there are no samples");
        let part = self.parts.len();
        self.push_source(entry, source);
        let labels: Vec<_> = (self.list_evenly_spaced_ids(part, LABEL_CHECK_SAMPLE_COUNT))
            .filter_map(|id| self.sources[part].read_label(id.index))
            .collect();
        self.transform.check_sampled_labels(&labels)?;
        self.check_any_sample_loads(part, entry)?;
        if self.config.datasets.packs.is_some() {
            self.check_pack(part)?;
        }
        Ok(())
    }

    /// Up to `count` evenly spaced samples of `part`.
    fn list_evenly_spaced_ids(&self, part: usize, count: usize) -> impl Iterator<Item = SampleId> {
        list_evenly_spaced_indices(self.parts[part].len, count)
            .map(move |index| SampleId { part, index })
    }

    /// One loadable sample suffices, since training replaces single samples that fail.
    fn check_any_sample_loads(&self, part: usize, entry: &DatasetEntry) -> Result<()> {
        let try_sample = |id| self.inspect_sample(id, self.max_input_size).map(drop);
        if self
            .list_evenly_spaced_ids(part, SPOT_CHECK_SAMPLE_COUNT)
            .any(|id| try_sample(id).is_ok())
        {
            return Ok(());
        }
        let (tried_count, first_description) = (
            self.list_evenly_spaced_ids(part, SPOT_CHECK_SAMPLE_COUNT)
                .count(),
            self.sources[part].describe(0),
        );
        let directory = entry
            .img_dir
            .as_ref()
            .filter(|_| self.config.datasets.packs.is_none());
        let location = directory.map_or(String::new(), |directory| {
            format!(" from IMG_DIR {directory:?}")
        });
        try_sample(SampleId { part, index: 0 }).with_context(|| {
            format!(
                "none of {tried_count} samples tried can be loaded{location}; {first_description}"
            )
        })
    }

    /// Loads a sample before the transform. A pack's images had the config applied when it was written.
    fn load_source_sample(&self, id: SampleId, size: Size) -> Result<(Image<'_>, R::Label)> {
        let (image, label) = self.sources[id.part].load(id.index, size)?;
        match self.config.datasets.packs {
            Some(_) => Ok((image, label)),
            None => Ok((image.apply_config(&self.config)?, label)),
        }
    }

    fn get_required_region(&self, image: &Image, label: &R::Label) -> RequiredRegion {
        self.transform.get_required_region(
            image.size(),
            label,
            self.split == Split::Train,
            self.max_input_size,
        )
    }

    /// Loads a sample and crops it to its required region. Fails if the transform rejects its label.
    fn load_cached_region(&self, id: SampleId) -> Result<(CachedRegion, R::Label)> {
        let (image, label) = self.load_source_sample(id, self.max_input_size)?;
        let cached = CachedRegion::new(&image, self.get_required_region(&image, &label))?;
        self.try_transform(&cached.as_image(), &label, self.max_input_size)?;
        Ok((cached, label))
    }

    fn try_transform(&self, image: &Image, label: &R::Label, size: Size) -> Result<()> {
        let (mut pixels, mut row) = (vec![0; size.byte_count()], vec![0.0; self.label_len()]);
        self.transform
            .make(image, label, None, size, &mut pixels, &mut row)
    }
}

impl<R: Recipe> Dataset for Mix<R> {
    fn parts(&self) -> &[Part] {
        &self.parts
    }

    fn estimate_cache_bytes(&self) -> usize {
        let estimate_part = |part: usize| {
            let sizes: Vec<_> = (self.list_evenly_spaced_ids(part, SPOT_CHECK_SAMPLE_COUNT))
                .filter_map(|id| self.load_cached_region(id).ok())
                .map(|entry| size_of_val(&entry) + entry.0.patch.size.byte_count())
                .collect();
            sizes.iter().sum::<usize>() / sizes.len().max(1) * self.parts[part].len
        };
        let cached_parts = (0..self.parts.len()).filter(|&part| self.caches[part].is_some());
        cached_parts.map(estimate_part).sum()
    }

    fn get_digests(&self) -> Vec<Option<String>> {
        // `NUM_SAMPLES` may select a prefix of the source.
        let digest_part = |(part, digest): (&Part, &Option<String>)| {
            let mut digester = Digester::new("part");
            digester.add_bytes(digest.as_ref()?);
            Some(digester.add_integer(part.len as u64).finish())
        };
        (self.parts.iter().zip(&self.digests))
            .map(digest_part)
            .collect()
    }

    fn summarize_labels(&self, part: usize) -> Option<serde_json::Value> {
        self.sources[part].summarize_labels()
    }

    fn label_len(&self) -> usize {
        self.transform.label_len()
    }

    fn load(
        &self,
        id: SampleId,
        augment: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
        labels: &mut [f32],
    ) -> Result<()> {
        let Some(cache) = &self.caches[id.part] else {
            let (image, label) = self.load_source_sample(id, size)?;
            return self
                .transform
                .make(&image, &label, augment, size, pixels, labels);
        };
        // Threads that race on an empty cell compute the same value, so any of them may win.
        let cell = &cache[id.index];
        let new_entry = cell
            .get()
            .is_none()
            .then(|| self.load_cached_region(id))
            .transpose()?;
        let (cached, label) =
            &**cell.get_or_init(|| Box::new(new_entry.expect("the cell was empty")));
        self.transform
            .make(&cached.as_image(), label, augment, size, pixels, labels)
    }

    fn describe(&self, id: SampleId) -> String {
        format!(
            "{}: {}",
            self.parts[id.part].name,
            self.sources[id.part].describe(id.index)
        )
    }

    fn inspect_sample(&self, id: SampleId, size: Size) -> Result<Vec<String>> {
        let (image, label) = self.load_source_sample(id, size)?;
        self.try_transform(&image.decode_fully()?, &label, size)?;
        Ok(self.transform.list_label_names(&label))
    }

    fn write_pack(
        &self,
        part: usize,
        directory: &Path,
        on_sample: &(dyn Fn(SampleId, Option<Error>) + Sync),
    ) -> Result<u64> {
        ensure!(
            self.config.datasets.packs.is_none(),
            "a pack is made from the original files; unset DATASETS.PACKS"
        );
        self.write_part_pack(part, directory, on_sample)
            .with_context(|| format!("cannot write a pack in {directory:?}"))
    }
}
