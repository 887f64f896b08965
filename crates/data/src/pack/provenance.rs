//! The original labels and images that a pack was made from.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::ImageFingerprint;
use crate::Digester;

/// Fields of the index's header. Packs of 0.2.0 have none of them.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Provenance {
    /// [`Source::compute_digest`](crate::Source::compute_digest)
    pub digest: Option<String>,
    /// The canonical form of the first of `label_paths`.
    pub location: Option<String>,
    /// [`Source::list_label_paths`](crate::Source::list_label_paths)
    label_paths: Vec<String>,
    /// A digest of the sizes and modification times of `label_paths`.
    label_stamp: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_fingerprint: Option<ImageFingerprint>,
    /// [`Source::summarize_labels`](crate::Source::summarize_labels)
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label_summary: Option<serde_json::Value>,
    /// Whether a sample failed to load because `DATASETS.EXIF_ORIENTATION` was unset.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_orientation_errors: bool,
}

impl Provenance {
    /// `open_time` is a time before the source read `label_paths`.
    pub fn new(digest: Option<String>, label_paths: &[PathBuf], open_time: SystemTime) -> Self {
        let to_string = |path: &PathBuf| path.to_string_lossy().into_owned();
        let location = label_paths
            .first()
            .and_then(|path| path.canonicalize().ok());
        Self {
            digest,
            location: location.as_ref().map(to_string),
            label_paths: label_paths.iter().map(to_string).collect(),
            // After a later modification, the stamp would not be that of the labels that were read.
            label_stamp: compute_stamp(label_paths)
                .filter(|&(_, modification_time)| modification_time < open_time)
                .map(|(stamp, _)| stamp),
            ..Self::default()
        }
    }

    pub fn has_same_digest(&self, other: &Self) -> bool {
        self.digest.is_some() && self.digest == other.digest
    }

    /// Whether the original labels have the sizes and modification times that they were packed with.
    pub fn is_unmodified(&self) -> bool {
        compute_stamp(&self.label_paths).is_some_and(|(stamp, _)| Some(stamp) == self.label_stamp)
    }
}

/// The stamp and the latest modification time, unless `paths` is empty or one of them is missing.
fn compute_stamp(paths: &[impl AsRef<Path>]) -> Option<(String, SystemTime)> {
    let (mut digester, mut latest_time) = (Digester::new("stamp"), None);
    for path in paths {
        let metadata = path.as_ref().metadata().ok()?;
        let time = metadata.modified().ok()?;
        let nanoseconds = time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_nanos();
        digester
            .add_integer(metadata.len())
            .add_integer(nanoseconds as u64);
        latest_time = latest_time.max(Some(time));
    }
    Some((digester.finish(), latest_time?))
}
