//! Reads an entire file, up to a size limit.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Reads a file or a pipe of at most `max_bytes`, a multiple of 1 GiB. Errors include `path`.
pub fn read_file(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let read_bytes = || {
        let file = File::open(path)?;
        let (file_len, mut bytes) = (file.metadata()?.len(), Vec::new());
        if file_len <= max_bytes {
            bytes.reserve_exact(file_len as usize);
            // The metadata of a pipe has no length.
            file.take(max_bytes + 1).read_to_end(&mut bytes)?;
        }
        ensure!(
            file_len.max(bytes.len() as u64) <= max_bytes,
            "it is over the limit of {} GiB",
            max_bytes >> 30
        );
        Ok(bytes)
    };
    read_bytes().with_context(|| format!("cannot read {path:?}"))
}
