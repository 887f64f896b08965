//! Selects, locks and prepares a run's checkpoint and summary directories.

use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::lock::{self, Lock, LockBusy};
use super::{Checkpoint, directories, load, prune};
use crate::disk::{self, TEMPORARY_PREFIX};

/// A run's checkpoint and summary directories, locked for as long as this value lives.
#[derive(Debug)]
pub struct Run {
    name: String,
    checkpoint_directory: PathBuf,
    summary_directory: PathBuf,
    _locks: Vec<Lock>,
}

impl Run {
    /// Opens `<checkpoint_directory>/<name>` and `<summary_directory>/<name>`, removes the temporary
    /// files of a killed launch, and verifies that both are writable.
    ///
    /// With `resume`, it is an error if another process has the run open. Without it, an existing run is
    /// left unchanged and the first unused name of `name-2`, `name-3`, ... is used.
    pub fn open(
        checkpoint_directory: impl AsRef<Path>,
        summary_directory: impl AsRef<Path>,
        name: &str,
        resume: bool,
    ) -> Result<Self> {
        let mut components = Path::new(name).components();
        ensure!(
            !name.is_empty()
                && components.all(|component| matches!(component, Component::Normal(_))),
            "the run name {name:?} must be a relative path inside GENERAL.CHECKPOINT_DIR and GENERAL.SUMMARY_DIR"
        );
        let mut number = 0;
        loop {
            number += 1;
            let name = directories::format_numbered_name(name.trim_end_matches('/'), number);
            let checkpoint_directory = checkpoint_directory.as_ref().join(&name);
            let summary_directory = summary_directory.as_ref().join(&name);
            if !resume
                && (contains_run(&checkpoint_directory)? || contains_run(&summary_directory)?)
            {
                continue;
            }
            match lock_directories([&checkpoint_directory, &summary_directory])? {
                Ok(locks) => {
                    return Ok(Self {
                        name,
                        checkpoint_directory,
                        summary_directory,
                        _locks: locks,
                    });
                }
                Err(LockBusy { holder }) if resume => bail!(
                    "the run {name:?} is in use by {holder}: \
                     stop that process, or set another GENERAL.RUN_NAME"
                ),
                Err(_) => {}
            }
        }
    }

    /// The run's name, including any numeric suffix.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The directory that contains this run's `step-*` directories.
    pub fn checkpoint_directory(&self) -> &Path {
        &self.checkpoint_directory
    }

    /// The directory that contains this run's logs.
    pub fn summary_directory(&self) -> &Path {
        &self.summary_directory
    }

    /// The newest valid checkpoint, or `None` if the run has none yet. Call it before saving.
    ///
    /// Newer, corrupt ones are quarantined and listed in [`Checkpoint::skipped`]. It is an error, and
    /// nothing is renamed, if all are corrupt, or if one cannot be read or has a newer format.
    pub fn load_latest(&self) -> Result<Option<Checkpoint>> {
        self.load_latest_with(|directory| Checkpoint::load(directory))
    }

    /// [`load_latest`](Self::load_latest), with `load` in place of [`Checkpoint::load`].
    pub(crate) fn load_latest_with(
        &self,
        load: impl FnMut(&Path) -> Result<Checkpoint>,
    ) -> Result<Option<Checkpoint>> {
        let checkpoint = load::load_latest(&self.checkpoint_directory, load)?;
        // The best checkpoint may just have been quarantined, or a kill may have preceded the link's
        // update.
        let best_step = prune::find_best(&self.checkpoint_directory);
        if let Err(error) =
            best_step.and_then(|step| prune::link_best(&self.checkpoint_directory, step))
        {
            log::warn!("cannot find the best checkpoint: {error:#}");
        }
        Ok(checkpoint)
    }
}

fn contains_run(directory: &Path) -> Result<bool> {
    Ok(disk::list_names(directory)?
        .iter()
        .any(|name| !lock::is_lock_file(name)))
}

/// Locks both directories, since runs with different checkpoint directories may share a summary directory.
fn lock_directories(
    [checkpoint_directory, summary_directory]: [&Path; 2],
) -> Result<Result<Vec<Lock>, LockBusy>> {
    let mut locks = match lock_directory(checkpoint_directory)? {
        Ok(lock) => vec![lock],
        Err(busy) => return Ok(Err(busy)),
    };
    if summary_directory.canonicalize().ok() != Some(checkpoint_directory.canonicalize()?) {
        match lock_directory(summary_directory) {
            Ok(Ok(lock)) => locks.push(lock),
            Ok(Err(busy)) => return Ok(Err(busy)),
            // A full log disk must not end a run that has begun. The logger reports it.
            Err(_) if load::find_newest(checkpoint_directory)?.is_some() => {}
            Err(error) => return Err(error),
        }
    }
    Ok(Ok(locks))
}

/// Creates and locks `directory`, cleans up after a kill or a copy, and verifies that it is writable.
fn lock_directory(directory: &Path) -> Result<Result<Lock, LockBusy>> {
    let canonical_path = fs::create_dir_all(directory)
        .and_then(|()| directory.canonicalize())
        .with_context(|| format!("cannot create the directory {}", directory.display()))?;
    let lock = match Lock::try_acquire(directory)? {
        Ok(lock) => lock,
        Err(LockBusy { holder }) => {
            let holder = format!("{holder}, which has locked {}", directory.display());
            return Ok(Err(LockBusy { holder }));
        }
    };
    directories::remove_copied_best_link(&canonical_path)?;
    directories::clean_up(&canonical_path)?;
    let probe = canonical_path.join(format!("{TEMPORARY_PREFIX}probe"));
    disk::write_synced(&probe, b"writable")?;
    disk::remove(&probe)?;
    if let Some(parent) = canonical_path.parent() {
        // Makes a new directory durable. A shared parent may not be readable.
        let _ = disk::sync_directory(parent);
    }
    Ok(Ok(lock))
}
