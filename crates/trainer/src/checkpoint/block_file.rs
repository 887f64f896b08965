//! A file that is written in aligned blocks, from any thread or node, bypassing the page cache.
//!
//! Filling the page cache costs more CPU time than everything else in a save, and counts against a
//! job's memory limit.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::disk::TEMPORARY_PREFIX;

/// The largest page size. An NFS client writes back entire pages, so two nodes must not share one.
pub(super) const BLOCK_ALIGNMENT: usize = 64 << 10;
/// A multiple of Lustre's usual stripe sizes and GPFS's usual block sizes, the units of their locks.
pub(super) const MAX_BLOCK_BYTES: usize = 8 << 20;

const MAX_PROBE_DURATION: Duration = Duration::from_secs(1);

#[cfg(target_os = "linux")]
const DIRECT_IO_FLAG: i32 = libc::O_DIRECT;
#[cfg(not(target_os = "linux"))]
const DIRECT_IO_FLAG: i32 = 0;

/// Reusable memory with the alignment that direct I/O requires.
#[derive(Default)]
pub(super) struct BlockBuffer(Vec<u8>);

impl BlockBuffer {
    pub fn get_bytes_mut(&mut self, byte_count: usize) -> &mut [u8] {
        if self.0.len() < byte_count + BLOCK_ALIGNMENT {
            self.0 = vec![0; byte_count + BLOCK_ALIGNMENT];
        }
        let offset = self.0.as_ptr().align_offset(BLOCK_ALIGNMENT);
        &mut self.0[offset..][..byte_count]
    }
}

pub(super) struct BlockFile {
    path: PathBuf,
    buffered_file: File,
    /// `None` on a file system without direct I/O.
    direct_file: Option<File>,
}

impl BlockFile {
    /// Opens the existing file at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let open_file = |flags| File::options().write(true).custom_flags(flags).open(path);
        Ok(Self {
            path: path.into(),
            buffered_file: open_file(0)
                .with_context(|| format!("cannot write {}", path.display()))?,
            direct_file: open_file(DIRECT_IO_FLAG).ok(),
        })
    }

    /// `bytes` is from a [`BlockBuffer`], and `offset` is a multiple of [`BLOCK_ALIGNMENT`].
    pub fn write_block(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let direct_result = (self.direct_file.as_ref())
            .filter(|_| bytes.len().is_multiple_of(BLOCK_ALIGNMENT))
            .map(|file| file.write_all_at(bytes, offset));
        self.add_path(match direct_result {
            // EINVAL: the file system has other conditions for direct I/O.
            Some(Err(error)) if error.kind() != ErrorKind::InvalidInput => Err(error),
            Some(Ok(())) => Ok(()),
            _ => self.buffered_file.write_all_at(bytes, offset),
        })
    }

    /// Makes the blocks that this node wrote durable.
    pub fn sync(&self) -> Result<()> {
        self.add_path(self.buffered_file.sync_all())
    }

    fn add_path(&self, result: io::Result<()>) -> Result<()> {
        result.with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// The bytes per second that one thread writes durably to a temporary file in `directory`. It stops
/// after about `max_bytes`, or a second.
pub fn measure_write_rate(directory: &Path, max_bytes: usize) -> Result<f64> {
    let probe = (tempfile::Builder::new().prefix(TEMPORARY_PREFIX)).tempfile_in(directory)?;
    let (file, mut buffer) = (BlockFile::open(probe.path())?, BlockBuffer::default());
    let bytes = buffer.get_bytes_mut(MAX_BLOCK_BYTES);
    // Like weights, random bytes cannot be compressed.
    fastrand::fill(bytes);
    let (start_time, mut block_count) = (Instant::now(), 0);
    while block_count * MAX_BLOCK_BYTES < max_bytes && start_time.elapsed() < MAX_PROBE_DURATION {
        file.write_block((block_count * MAX_BLOCK_BYTES) as u64, bytes)?;
        block_count += 1;
    }
    file.sync()?;
    Ok((block_count * MAX_BLOCK_BYTES) as f64 / start_time.elapsed().as_secs_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn measuring_the_write_rate_leaves_no_file() {
        let directory = tempfile::tempdir().unwrap();
        assert!(measure_write_rate(directory.path(), 1).unwrap().is_normal());
        assert!(
            crate::disk::list_names(directory.path())
                .unwrap()
                .is_empty()
        );
    }
}
