//! The two traits that a [`Mix`](crate::Mix) combines: a source of labeled images, and their transform.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use baton_config::{DatasetEntry, Size};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::random::Rng;
use crate::{Image, Region};

/// An indexed collection of images, each with a label of type `L` in the coordinates of the full image.
#[expect(clippy::len_without_is_empty, reason = "an empty source is rejected")]
#[doc(alias = "SampleSource")]
pub trait Source<L>: Send + Sync {
    /// The number of samples.
    fn len(&self) -> usize;

    /// Sample `index`. `size` is that of the network's input, from which a renderer picks its resolution.
    ///
    /// The label must not depend on [`Image::size`], which the EXIF orientation may still change. If the
    /// labels state an image size, pass it to [`Image::with_expected_size`].
    fn load(&self, index: usize, size: Size) -> Result<(Image<'_>, L)>;

    /// A description that locates sample `index` in error messages, such as its file name.
    fn describe(&self, index: usize) -> String;

    /// A [digest](crate::Digester) of the labels and of the samples' order and relative names. With
    /// one, a resume and a pack detect changed data, and accept the same data under another path.
    fn compute_digest(&self) -> Option<String> {
        None
    }

    /// Files and directories of which at least one is modified whenever the digest changes. While
    /// none is, a pack is known to be current without opening the source.
    fn list_label_paths(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// The label of sample `index`, for [`Recipe::check_sampled_labels`], if it can be read without the image.
    fn read_label(&self, _index: usize) -> Option<L> {
        None
    }

    /// The properties of the labels that the source checked against the config when it was opened.
    /// A pack stores them for [`Recipe::check_label_summary`].
    fn summarize_labels(&self) -> Option<serde_json::Value> {
        None
    }
}

/// Lets several datasets share one source.
impl<L> Source<L> for Arc<dyn Source<L>> {
    fn len(&self) -> usize {
        (**self).len()
    }

    fn load(&self, index: usize, size: Size) -> Result<(Image<'_>, L)> {
        (**self).load(index, size)
    }

    fn describe(&self, index: usize) -> String {
        (**self).describe(index)
    }

    fn compute_digest(&self) -> Option<String> {
        (**self).compute_digest()
    }

    fn list_label_paths(&self) -> Vec<PathBuf> {
        (**self).list_label_paths()
    }

    fn read_label(&self, index: usize) -> Option<L> {
        (**self).read_label(index)
    }

    fn summarize_labels(&self) -> Option<serde_json::Value> {
        (**self).summarize_labels()
    }
}

/// The largest region and the highest resolution that a [`Recipe`] reads from an image. A pack stores them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RequiredRegion {
    /// The union of all possible crops. It may extend beyond the image.
    pub region: Region,
    /// Image pixels per network input pixel, at the highest resolution to store.
    pub downscale_factor: f32,
}

/// A transform from a labeled image to the network's input and a row of label values.
#[doc(alias = "Transform")]
pub trait Recipe: Send + Sync + 'static {
    /// The label of a [`Source`]. Packs store it, so its fields are part of their format.
    type Label: Clone + Serialize + DeserializeOwned + Send + Sync;

    /// The number of values in a row of labels.
    fn label_len(&self) -> usize;

    /// Overwrites all of `pixels` (`[height, width, 3]`) and `row`. `augment` is `None` for evaluation.
    #[doc(alias = "apply")]
    fn make(
        &self,
        image: &Image,
        label: &Self::Label,
        augment: Option<&mut Rng>,
        size: Size,
        pixels: &mut [u8],
        row: &mut [f32],
    ) -> Result<()>;

    /// The region that [`make`](Self::make) can read from an image of `image_size`, for inputs of up to
    /// `size`.
    fn get_required_region(
        &self,
        image_size: Size,
        _label: &Self::Label,
        _augment: bool,
        _size: Size,
    ) -> RequiredRegion {
        RequiredRegion {
            region: Region::from_size(image_size),
            downscale_factor: 1.0,
        }
    }

    /// The names of the annotations in `label`, such as its classes, for `baton check` to count.
    fn list_label_names(&self, _label: &Self::Label) -> Vec<String> {
        Vec::new()
    }

    /// Fails if `labels`, from evenly spaced samples of one source, are implausible as a set. There may be none.
    fn check_sampled_labels(&self, _labels: &[Self::Label]) -> Result<()> {
        Ok(())
    }

    /// Fails if the source would reject this config. `summary` is its [`Source::summarize_labels`], from a pack.
    fn check_label_summary(
        &self,
        _entry: &DatasetEntry,
        _summary: &serde_json::Value,
    ) -> Result<()> {
        Ok(())
    }
}
