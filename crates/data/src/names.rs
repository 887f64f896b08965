//! Stores millions of file names without an allocation for each.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use crate::Digester;

/// A list of names that share one buffer. `names[row]` returns one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Names {
    text: String,
    end_offsets: Vec<u64>,
    /// By row. Their entries in `text` are [escaped](escape_name).
    non_utf8_paths: BTreeMap<usize, PathBuf>,
}

impl Names {
    /// Appends `name`.
    pub fn push(&mut self, name: &str) {
        self.text.push_str(name);
        self.end_offsets.push(self.text.len() as u64);
    }

    /// Appends `path`, which need not be UTF-8.
    pub fn push_path(&mut self, path: &Path) {
        match path.to_str() {
            Some(name) => self.push(name),
            None => {
                self.non_utf8_paths.insert(self.len(), path.into());
                self.push(&escape_name(path));
            }
        }
    }

    /// The name of `row` as it was added.
    pub fn get_path(&self, row: usize) -> &Path {
        (self.non_utf8_paths.get(&row)).map_or(Path::new(&self[row]), PathBuf::as_path)
    }

    /// The number of names.
    pub fn len(&self) -> usize {
        self.end_offsets.len()
    }

    /// Whether the list is empty.
    pub fn is_empty(&self) -> bool {
        self.end_offsets.is_empty()
    }

    /// Adds all names to `digester`, in order.
    pub fn add_to_digest(&self, digester: &mut Digester) {
        digester.add_bytes(&self.text).add_slice(&self.end_offsets);
    }
}

impl std::ops::Index<usize> for Names {
    type Output = str;

    fn index(&self, row: usize) -> &str {
        let start = row
            .checked_sub(1)
            .map_or(0, |previous_row| self.end_offsets[previous_row]);
        &self.text[start as usize..self.end_offsets[row] as usize]
    }
}

/// `name` as text, with `\xNN` for each byte that is not UTF-8, so that different names stay different.
pub fn escape_name(name: impl AsRef<OsStr>) -> String {
    let mut text = String::new();
    for chunk in name.as_ref().as_encoded_bytes().utf8_chunks() {
        let _ = write!(text, "{}{}", chunk.valid(), chunk.invalid().escape_ascii());
    }
    text
}
