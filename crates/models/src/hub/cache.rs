//! The cache layout of `huggingface_hub`. A repository's directory, `models--OWNER--NAME`, has:
//!
//! - `blobs/ETAG`: the content of a file;
//! - `snapshots/COMMIT/FILE`: a symlink to its blob;
//! - `refs/REVISION`: the commit of a branch or a tag;
//! - `.no_exist/COMMIT/FILE`: a marker for a file that the commit lacks.
//!
//! Files are created with the umask's permissions, so that users can share a cache.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::checksum::ChecksumError;
use super::is_commit_hash;

pub struct RepositoryCache {
    pub directory: PathBuf,
    lock_directory: PathBuf,
}

/// Creates the parent directory of `path`, and then calls `create`. An error includes `path`.
fn create_entry<T>(path: &Path, create: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    let parent = path.parent().expect("a cache entry is in a directory");
    (fs::create_dir_all(parent).and_then(|()| create(parent)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Opens or creates `path`, and keeps its content.
fn open_writable(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false);
    create_entry(path, |_| options.open(path))
}

impl RepositoryCache {
    pub fn new(cache_directory: &Path, repository_id: &str) -> Self {
        let name = format!("models--{}", repository_id.replace('/', "--"));
        Self {
            directory: cache_directory.join(&name),
            lock_directory: cache_directory.join(".locks").join(name),
        }
    }

    pub fn find_commit(&self, revision: &str) -> Option<String> {
        if is_commit_hash(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.directory.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit_hash(commit))
    }

    pub fn write_reference(&self, revision: &str, commit: &str) -> Result<()> {
        if self.find_commit(revision).is_some() {
            return Ok(());
        }
        let path = self.directory.join("refs").join(revision);
        create_entry(&path, |parent| {
            // Unlike `tempfile_in`, this applies the umask.
            let mut file =
                tempfile::Builder::new().make_in(parent, |path| File::create_new(path))?;
            file.write_all(commit.as_bytes())?;
            file.persist(&path)?;
            Ok(())
        })
    }

    fn build_path(&self, section: &str, commit: &str, file_name: &str) -> PathBuf {
        self.directory.join(section).join(commit).join(file_name)
    }

    pub fn find_file(&self, commit: &str, file_name: &str) -> Option<PathBuf> {
        Some(self.build_path("snapshots", commit, file_name)).filter(|path| path.is_file())
    }

    pub fn is_marked_missing(&self, commit: &str, file_name: &str) -> bool {
        self.build_path(".no_exist", commit, file_name).is_file()
    }

    pub fn mark_missing(&self, commit: &str, file_name: &str) -> Result<()> {
        // `hf cache ls` reports a reference without a snapshot as corrupt.
        fs::create_dir_all(self.build_path("snapshots", commit, ""))?;
        open_writable(&self.build_path(".no_exist", commit, file_name)).map(drop)
    }

    /// Adds the blob `etag`, unless it is cached. `download` completes and verifies a file, which has
    /// the bytes that earlier processes received.
    pub fn add_blob(&self, etag: &str, download: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let path = self.directory.join("blobs").join(etag);
        // Python uses the same lock. It only avoids a duplicate download where the file system supports it:
        // concurrent downloads write the same bytes at the same offsets.
        let lock_file = open_writable(&self.lock_directory.join(format!("{etag}.lock")));
        let _lock_file = lock_file.inspect(|file| _ = file.lock());
        if path.is_file() {
            return Ok(());
        }
        let partial_path = path.with_added_extension("incomplete");
        let file = open_writable(&partial_path)?;
        download(&file).inspect_err(|error| {
            if error.is::<ChecksumError>() {
                _ = fs::remove_file(&partial_path);
            }
        })?;
        create_entry(&path, |_| {
            file.sync_all()?;
            fs::rename(&partial_path, &path).or_else(|error| path.is_file().ok_or(error))
        })
    }

    /// Adds the blob `etag` to a snapshot, and returns its path there.
    pub fn link_file(&self, commit: &str, file_name: &str, etag: &str) -> Result<PathBuf> {
        let path = self.build_path("snapshots", commit, file_name);
        let to_repository = "../".repeat(1 + file_name.split('/').count());
        create_entry(&path, |_| {
            match symlink(format!("{to_repository}blobs/{etag}"), &path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && path.is_file() => Ok(()),
                result => result,
            }
        })?;
        Ok(path)
    }
}
