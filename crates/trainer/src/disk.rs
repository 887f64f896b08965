//! File operations that survive a crash, on local disks, NFS and Lustre.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result};

/// The prefix of partly written or partly deleted entries. The next launch removes them.
pub(crate) const TEMPORARY_PREFIX: &str = ".tmp-";

/// Writes and syncs a file, since NFS may report an exceeded quota only on sync.
pub(crate) fn write_synced(path: &Path, bytes: &[u8]) -> Result<()> {
    File::create(path)
        .and_then(|mut file| {
            file.write_all(bytes)?;
            file.sync_all()
        })
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a directory's entries durable, which syncing the files in it does not.
pub(crate) fn sync_directory(directory: &Path) -> Result<()> {
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        // EINVAL: this file system has no such operation.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
        result => result.with_context(|| format!("cannot sync {}", directory.display())),
    }
}

/// Renames atomically.
pub(crate) fn rename(from: &Path, to: &Path) -> Result<()> {
    match fs::rename(from, to) {
        // NFS can report the failure of a repeated request whose first copy took effect.
        Err(_) if matches!((exists(from), exists(to)), (Ok(false), Ok(true))) => Ok(()),
        result => {
            result.with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
        }
    }
}

/// Moves the entries `names` of `source` into the new directory `destination`.
pub(crate) fn move_files(source: &Path, names: &[String], destination: &Path) -> Result<()> {
    fs::create_dir(destination)
        .with_context(|| format!("cannot create the directory {}", destination.display()))?;
    (names.iter()).try_for_each(|name| rename(&source.join(name), &destination.join(name)))
}

/// Whether `path` exists. A dangling symbolic link counts.
pub(crate) fn exists(path: &Path) -> Result<bool> {
    match path.symlink_metadata() {
        Ok(_) => Ok(true),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => {
            Err(error).with_context(|| format!("cannot read the metadata of {}", path.display()))
        }
    }
}

/// Removes the file, link or directory tree at `path`, if it exists.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let removed = path.symlink_metadata().and_then(|metadata| {
        if metadata.is_dir() {
            fs::remove_dir_all(path)
        } else {
            fs::remove_file(path)
        }
    });
    match removed {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// The sorted entry names of `directory`, or none if it does not exist.
pub(crate) fn list_names(directory: &Path) -> Result<Vec<String>> {
    let listed = fs::read_dir(directory).and_then(|entries| {
        entries
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect::<std::io::Result<Vec<_>>>()
    });
    let mut names = match listed {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        result => result.with_context(|| format!("cannot list {}", directory.display()))?,
    };
    names.sort();
    Ok(names)
}
