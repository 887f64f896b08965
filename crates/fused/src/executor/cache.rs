//! Compiled kernels on disk. A file's name is the hash of everything that determines its content.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// A file in the user's cache directory.
pub struct CacheEntry {
    directory: PathBuf,
    file_name: String,
}

impl CacheEntry {
    /// `key` holds the source text and the compiler's version and options.
    pub fn new(kernel_name: &str, key: &[&str], extension: &str) -> Result<Self> {
        let digest = Sha256::digest(key.join("\0"));
        let hash = u128::from_be_bytes(std::array::from_fn(|index| digest[index]));
        let cache_directory = dirs::cache_dir().context("the user has no cache directory")?;
        Ok(Self {
            directory: cache_directory.join("baton/kernels"),
            file_name: format!("{kernel_name}-{hash:032x}.{extension}"),
        })
    }

    pub fn path(&self) -> PathBuf {
        self.directory.join(&self.file_name)
    }

    /// Writes the file atomically, since other ranks may read or write it at the same time.
    pub fn write(&self, content: &[u8]) -> Result<()> {
        std::fs::create_dir_all(&self.directory)?;
        let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
        file.write_all(content)?;
        file.as_file().sync_data()?;
        file.persist(self.path())?;
        Ok(())
    }
}
