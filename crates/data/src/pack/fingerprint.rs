//! Digests of a few image files, which distinguish datasets that have the same labels and file names.

use baton_config::{DatasetEntry, Size};
use serde::{Deserialize, Serialize};

use crate::sample_error::catch_panic;
use crate::{Image, Source, list_evenly_spaced_indices, tar};

const FINGERPRINT_IMAGE_COUNT: usize = 16;

/// Evenly spaced image files of a dataset.
#[derive(Serialize, Deserialize)]
pub(crate) struct ImageFingerprint {
    /// The canonical path of `IMG_DIR`, or of the first shard.
    pub location: String,
    images: Vec<ImageDigest>,
}

#[derive(Serialize, Deserialize)]
struct ImageDigest {
    sample_index: usize,
    /// Relative to `IMG_DIR`. An image in a shard has none.
    path: Option<String>,
    digest: String,
}

impl ImageFingerprint {
    /// Returns `None` if `entry` has no image files. Unreadable samples are skipped.
    pub fn compute<L>(entry: &DatasetEntry, source: &dyn Source<L>, size: Size) -> Option<Self> {
        let location = locate_images(entry)?;
        let digest_image = |sample_index| {
            let image = load_image(source, sample_index, size)?;
            let path = (image.path().zip(entry.img_dir.as_deref()))
                .and_then(|(path, directory)| path.strip_prefix(directory).ok()?.to_str());
            Some(ImageDigest {
                sample_index,
                path: path.map(String::from),
                digest: image.compute_file_digest()?,
            })
        };
        let indices = list_evenly_spaced_indices(source.len(), FINGERPRINT_IMAGE_COUNT);
        Some(Self {
            location,
            images: indices.filter_map(digest_image).collect(),
        })
    }

    /// Whether `entry` has its images at another location, and one of them is readable and differs.
    /// `source` is given if it has the same samples in the same order as the fingerprinted one.
    pub fn has_different_images<L>(
        &self,
        entry: &DatasetEntry,
        source: Option<&dyn Source<L>>,
        size: Size,
    ) -> bool {
        let is_different = |expected: &ImageDigest| {
            let image = match (&expected.path, &entry.img_dir) {
                (Some(path), Some(directory)) => Image::open(&directory.join(path)).ok(),
                _ => source.and_then(|source| load_image(source, expected.sample_index, size)),
            };
            (image.and_then(|image| image.compute_file_digest()))
                .is_some_and(|digest| digest != expected.digest)
        };
        locate_images(entry).is_some_and(|location| location != self.location)
            && self.images.iter().any(is_different)
    }
}

fn load_image<L>(source: &dyn Source<L>, index: usize, size: Size) -> Option<Image<'_>> {
    let result = catch_panic(|| (index < source.len()).then(|| source.load(index, size)));
    Some(result.ok()??.ok()?.0)
}

/// [`ImageFingerprint::location`], if it exists.
fn locate_images(entry: &DatasetEntry) -> Option<String> {
    let path = match &entry.urls {
        Some(urls) => tar::expand_pattern(urls.0.first()?)
            .ok()?
            .into_iter()
            .next()?,
        None => entry.img_dir.clone()?,
    };
    Some(path.canonicalize().ok()?.to_string_lossy().into_owned())
}
