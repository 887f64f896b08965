//! A path that stays recognizable when either end, or a directory that contains both, is moved.

use std::path::Path;

use serde::{Deserialize, Serialize};

/// A path in its absolute form, and relative to the directory that stores it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredPath {
    pub absolute: String,
    relative: Option<String>,
}

impl StoredPath {
    /// A `path` that does not exist, such as the name of a preset, is stored as it is.
    pub fn new(path: &Path, base_directory: &Path) -> Self {
        let absolute = path.canonicalize().ok();
        let relative = (absolute.as_ref().zip(base_directory.canonicalize().ok()))
            .and_then(|(path, base)| pathdiff::diff_paths(path, base));
        Self {
            absolute: absolute.as_deref().unwrap_or(path).to_string_lossy().into(),
            relative: relative.map(|path| path.to_string_lossy().into()),
        }
    }

    /// Whether either form is equal.
    pub fn matches(&self, other: &Self) -> bool {
        self.absolute == other.absolute
            || (self.relative.is_some() && self.relative == other.relative)
    }
}
