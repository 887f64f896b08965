//! An append-only log file of complete records.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

/// Unbuffered, so that a kill loses nothing and a reader sees each record at once.
pub(super) struct AppendFile {
    file: File,
    path: PathBuf,
    /// The length up to the end of the last complete record.
    committed_byte_count: u64,
    has_partial_record: bool,
}

impl AppendFile {
    pub fn open(path: PathBuf) -> Result<Self> {
        let format_context = || format!("cannot open {}", path.display());
        let opened = File::options().append(true).create(true).open(&path);
        let file = opened.with_context(format_context)?;
        let committed_byte_count = file.metadata().with_context(format_context)?.len();
        Ok(Self {
            file,
            path,
            committed_byte_count,
            has_partial_record: false,
        })
    }

    pub fn append(&mut self, record: &[u8]) -> Result<()> {
        let format_context = || format!("cannot write {}", self.path.display());
        // A full disk can leave a partial record, which would hide the later ones from a reader.
        if self.has_partial_record {
            self.file
                .set_len(self.committed_byte_count)
                .with_context(format_context)?;
        }
        let written = self.file.write_all(record);
        self.has_partial_record = written.is_err();
        written.with_context(format_context)?;
        self.committed_byte_count += record.len() as u64;
        Ok(())
    }

    pub fn sync(&self) -> Result<()> {
        let synced = self.file.sync_data();
        synced.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_write_is_reported_and_truncated() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("records");
        let mut log = AppendFile::open(path.clone()).unwrap();
        log.append(b"one ").unwrap();
        log.file.write_all(b"tw").unwrap();
        let writable = std::mem::replace(&mut log.file, File::open(&path).unwrap());
        let error = log.append(b"two ").unwrap_err();
        assert!(error.to_string().ends_with("records"));
        log.file = writable;
        log.append(b"three").unwrap();
        assert_eq!(std::fs::read(path).unwrap(), b"one three");
    }
}
