//! Opens, verifies and writes the packs of a [`Mix`].

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Error, Result, ensure};
use baton_config::{DatasetEntry, DatasetKind};
use rayon::prelude::*;

use super::Mix;
use crate::lazy_image::AmbiguousOrientationError;
use crate::pack::{ImageFingerprint, Pack, PackKey, PackWriter, Provenance, REPACK_HINT, Record};
use crate::sample_error::catch_panic;
use crate::walk::list_names;
use crate::{Image, Recipe, SampleId, Source, tar};

/// The number of a pack's samples that are compared with the transform's required region.
const PACK_CHECK_SAMPLE_COUNT: usize = 64;
/// The number of samples that each thread encodes between two writes. This bounds memory.
const SAMPLES_PER_THREAD: usize = 32;
/// A pack's sizes are rounded to integer pixels, so resolutions within this factor count as equal.
const RESOLUTION_TOLERANCE: f64 = 1.05;

/// A new pack replaces an existing one if it meets either limit.
#[derive(Default)]
struct ReplacementLimits {
    min_readable_count: usize,
    /// Set if the labels have changed, in which case samples may have been removed on purpose.
    max_unreadable_count: Option<usize>,
}

impl<R: Recipe> Mix<R> {
    /// Opens the pack of `entry`, and compares it with the original labels if they exist.
    pub(super) fn open_pack(
        &self,
        directory: &Path,
        entry: &DatasetEntry,
        open_source: impl FnOnce(&DatasetEntry) -> Result<Box<dyn Source<R::Label>>>,
    ) -> Result<Box<dyn Source<R::Label>>> {
        let pack_key = PackKey::new(&self.config, self.split, entry)?;
        let pack = Pack::open(directory, &pack_key)?;
        let source = Self::check_original_labels(directory, entry, &pack_key, &pack, open_source)?;
        let (provenance, index_path) = (pack.get_provenance(), pack.get_index_path());
        ensure!(
            !provenance.has_orientation_errors || self.config.datasets.exif_orientation.is_none(),
            "{index_path:?} is stale: it was packed with DATASETS.EXIF_ORIENTATION unset, and lacks the images \
             that have an EXIF orientation; {REPACK_HINT}"
        );
        if let Some(fingerprint) = &provenance.image_fingerprint {
            ensure!(
                !fingerprint.has_different_images(entry, source.as_deref(), self.max_input_size),
                "{index_path:?} has the images of {:?}, and this entry's images differ; set IMG_DIR or URLS to \
                 the packed images, run `baton pack` with another --out, or unset DATASETS.PACKS",
                fingerprint.location
            );
        }
        if let Some(summary) = &provenance.label_summary {
            (self.transform.check_label_summary(entry, summary))
                .with_context(|| format!("the labels of {index_path:?}"))?;
        }
        Ok(Box::new(pack))
    }

    /// Fails if the original labels exist and differ from those of `pack`. Returns their source if it had to be opened.
    fn check_original_labels(
        directory: &Path,
        entry: &DatasetEntry,
        pack_key: &PackKey,
        pack: &Pack,
        open_source: impl FnOnce(&DatasetEntry) -> Result<Box<dyn Source<R::Label>>>,
    ) -> Result<Option<Box<dyn Source<R::Label>>>> {
        let (provenance, path_check) = (pack.get_provenance(), pack.check_paths(pack_key));
        let is_unmodified = path_check.is_ok() && provenance.is_unmodified();
        if is_unmodified || provenance.digest.is_none() || !has_original_labels(entry) {
            path_check?;
            return Ok(None);
        }

        // A label file can be read without its images, which a pack makes unnecessary.
        let mut entry = entry.clone();
        if entry.img_dir.as_deref().is_some_and(|path| !path.is_dir()) {
            entry.img_dir = Some(directory.into());
        }
        let index_path = pack.get_index_path();
        let source = open_source(&entry).with_context(|| {
            format!("cannot compare {index_path:?} with the original labels, which may have changed; {REPACK_HINT}")
        })?;
        ensure!(
            source.compute_digest() == provenance.digest,
            "{index_path:?} is stale: the original labels or file names differ from the packed ones; {REPACK_HINT}"
        );
        Ok(Some(source))
    }

    pub(super) fn check_pack(&self, part: usize) -> Result<()> {
        for id in self.list_evenly_spaced_ids(part, PACK_CHECK_SAMPLE_COUNT) {
            let Ok((image, label)) = self.load_source_sample(id, self.max_input_size) else {
                continue;
            };
            let (required, sample_index) = (self.get_required_region(&image, &label), id.index);
            let (stored_factor, max_factor) = (
                image.downscale_factor(),
                f64::from(required.downscale_factor).max(1.0),
            );
            ensure!(
                stored_factor <= max_factor * 1.001,
                "the pack's resolution is too low for inputs of {} with this augmentation: sample {sample_index} is downscaled by {stored_factor:.2}, expected at most {max_factor:.2}; {REPACK_HINT}",
                self.max_input_size
            );
            ensure!(
                image.contains_region(required.region),
                "the pack's stored region is too small for this augmentation: sample {sample_index} needs {:?}, but the pack stores {:?}; {REPACK_HINT}",
                required.region,
                image.get_stored_region()
            );
        }
        Ok(())
    }

    pub(super) fn write_part_pack(
        &self,
        part: usize,
        directory: &Path,
        on_sample: &(dyn Fn(SampleId, Option<Error>) + Sync),
    ) -> Result<u64> {
        let entry = &self.config.datasets.of(self.split)[part];
        let pack_key = PackKey::new(&self.config, self.split, entry)?;
        let (source, sample_count) = (&self.sources[part], self.parts[part].len);
        let mut provenance = Provenance::new(
            self.digests[part].clone(),
            &source.list_label_paths(),
            self.open_time,
        );
        provenance.image_fingerprint =
            ImageFingerprint::compute(entry, &**source, self.max_input_size);
        provenance.label_summary = source.summarize_labels();
        let old_pack = Pack::open_replaceable(directory, &pack_key, &provenance)?;
        let ReplacementLimits {
            min_readable_count,
            max_unreadable_count,
        } = (old_pack.as_ref())
            .map(|old_pack| {
                self.check_replacement(part, old_pack, &pack_key, &provenance, directory)
            })
            .transpose()?
            .unwrap_or_default();
        let bad_sample_limit = self.config.general.get_bad_sample_limit(sample_count);
        let check_unreadable_count = |unreadable_count: usize| {
            ensure!(
                unreadable_count <= bad_sample_limit,
                "at least {unreadable_count} of {sample_count} samples are unreadable, and GENERAL.MAX_BAD_SAMPLES \
                 and GENERAL.MAX_BAD_FRACTION allow {bad_sample_limit}"
            );
            let readable_count = sample_count - unreadable_count;
            ensure!(
                readable_count >= min_readable_count
                    || max_unreadable_count.is_some_and(|limit| unreadable_count <= limit),
                "the existing pack has {min_readable_count} readable samples, and the new one would have \
                 at most {readable_count}; {}",
                pack_key.format_replace_hint(directory)
            );
            Ok(())
        };
        check_unreadable_count(0)?;

        let has_orientation_errors = AtomicBool::new(false);
        // Returns the record, and whether its sample is unreadable.
        let encode_sample = |index| {
            let id = SampleId { part, index };
            let (sample, error) = match catch_panic(|| self.load_cached_region(id)).flatten() {
                Ok(sample) => (Ok(sample), None),
                Err(error) => (Err(format!("{error:#}")), Some(error)),
            };
            let is_unreadable = error.is_some();
            if error
                .as_ref()
                .is_some_and(Error::is::<AmbiguousOrientationError>)
            {
                has_orientation_errors.store(true, Ordering::Relaxed);
            }
            on_sample(id, error);
            Ok((
                Record::write(source.describe(index), sample)?,
                is_unreadable,
            ))
        };
        let mut writer = PackWriter::new(directory, &pack_key)?;
        let chunk_len = rayon::current_num_threads() * SAMPLES_PER_THREAD;
        let mut unreadable_count = 0;
        for start in (0..sample_count).step_by(chunk_len) {
            let indices = start..sample_count.min(start + chunk_len);
            let records: Result<Vec<_>> = indices.into_par_iter().map(encode_sample).collect();
            for (record, is_unreadable) in records? {
                writer.push(&record)?;
                unreadable_count += usize::from(is_unreadable);
            }
            check_unreadable_count(unreadable_count)?;
        }
        provenance.has_orientation_errors = has_orientation_errors.into_inner();
        writer.finish(provenance)
    }

    /// Fails if a new pack of `part` would have other images than `old_pack`, or less of the same images.
    fn check_replacement(
        &self,
        part: usize,
        old_pack: &Pack,
        pack_key: &PackKey,
        provenance: &Provenance,
        directory: &Path,
    ) -> Result<ReplacementLimits> {
        let entry = &self.config.datasets.of(self.split)[part];
        let old_provenance = old_pack.get_provenance();
        let has_same_digest = provenance.has_same_digest(old_provenance);
        if let Some(fingerprint) = &old_provenance.image_fingerprint {
            let comparable_source = has_same_digest.then_some(&*self.sources[part]);
            ensure!(
                !fingerprint.has_different_images(entry, comparable_source, self.max_input_size),
                "the existing pack has the images of {:?}, and this entry's images differ; {}",
                fingerprint.location,
                pack_key.format_replace_hint(directory)
            );
        }
        if has_same_digest {
            self.check_no_detail_is_lost(part, old_pack)?;
        }
        // `NUM_SAMPLES` changes the digest of some formats, although their labels are the same.
        let has_changed_labels = old_provenance.digest.is_some()
            && !has_same_digest
            && old_pack.has_same_sample_limit(pack_key);
        let readable_count = old_pack.count_readable_samples::<R::Label>();
        Ok(ReplacementLimits {
            min_readable_count: readable_count,
            max_unreadable_count: has_changed_labels
                .then(|| Source::<R::Label>::len(old_pack) - readable_count),
        })
    }

    /// Fails if `old_pack`, a pack of the same samples, stores more of their images than a new one would.
    fn check_no_detail_is_lost(&self, part: usize, old_pack: &Pack) -> Result<()> {
        let old_source: &dyn Source<R::Label> = old_pack;
        let ids = self.list_evenly_spaced_ids(part, PACK_CHECK_SAMPLE_COUNT);
        for id in ids.filter(|id| id.index < old_source.len()) {
            if let Ok((old_image, _)) = old_source.load(id.index, self.max_input_size)
                && let Ok(Ok((cached, _))) = catch_panic(|| self.load_cached_region(id))
            {
                ensure!(
                    !stores_more_detail(&old_image, &cached.as_image()),
                    "the existing pack stores sample {} at a higher resolution or with a wider margin than \
                     this config would; use it as it is, choose another --out, or delete {:?}",
                    id.index,
                    old_pack.get_index_path()
                );
            }
        }
        Ok(())
    }
}

/// Whether `old_image` has a higher resolution or a larger region than `new_image`.
fn stores_more_detail(old_image: &Image, new_image: &Image) -> bool {
    // The margin for filters grows with the downscale factor.
    let margin = 8.0 * old_image.downscale_factor();
    let new_region = new_image.get_stored_region().expand_by(margin);
    // Another EXIF_ORIENTATION may swap the sides, and then the regions are not comparable.
    let [old_size, new_size] = [old_image, new_image].map(Image::size);
    let is_smaller = new_size.byte_count() < old_size.byte_count();
    is_smaller
        || (old_size == new_size
            && (old_image.downscale_factor() * RESOLUTION_TOLERANCE < new_image.downscale_factor()
                || !new_region.contains(old_image.get_stored_region())))
}

/// Whether the files exist that the digest of `entry` is computed from.
fn has_original_labels(entry: &DatasetEntry) -> bool {
    if let Some(urls) = &entry.urls {
        let has_shards = |pattern: &String| {
            tar::expand_pattern(pattern).is_ok_and(|paths| paths.iter().all(|path| path.exists()))
        };
        return urls.0.iter().all(has_shards);
    }
    let needs_images = entry.dataset_file.is_none() || entry.kind == DatasetKind::Voc;
    let mut directories =
        (entry.img_dir.iter().filter(|_| needs_images)).chain(&entry.annotation_dir);
    entry.dataset_file.iter().all(|path| path.exists())
        && directories.all(|path| list_names(path).is_ok_and(|names| !names.is_empty()))
}
