//! Checkpoint directory names, and the renames between them.
//!
//! A directory is named `step-N` only while it is complete: it gains and loses that name by atomic
//! renames, so a kill at any point leaves no partial checkpoint. `.tmp-*` and `.replaced-*` belong to a
//! save in progress, and the next launch cleans them up after a kill.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::lock;
use super::manifest::{self, Manifest};
use crate::disk::{self, TEMPORARY_PREFIX};

/// The link to the checkpoint with the best score.
pub(super) const BEST_LINK: &str = "best";
/// The prefix of a step's previous checkpoint while a new one replaces it.
const REPLACED_PREFIX: &str = ".replaced-";

pub(super) fn format_step_name(step: u64) -> String {
    format!("step-{step:08}")
}

pub(super) fn parse_step_name(directory_name: &str) -> Option<u64> {
    let step = directory_name.strip_prefix("step-")?.parse().ok()?;
    (format_step_name(step) == directory_name).then_some(step)
}

/// The directory of the checkpoint of `step` in `run_directory`.
pub fn get_step_directory(run_directory: &Path, step: u64) -> PathBuf {
    run_directory.join(format_step_name(step))
}

/// Whether `directory` is that of the run `run_name` or a copy of a run directory, unlike one into which
/// checkpoints were merely copied.
pub fn is_run_directory(directory: &Path, run_name: &str) -> Result<bool> {
    Ok(directory.ends_with(run_name) || disk::exists(&directory.join(lock::FILE_NAME))?)
}

/// The steps that have a directory, oldest first.
pub fn list_steps(run_directory: &Path) -> Result<Vec<u64>> {
    let mut steps: Vec<u64> = disk::list_names(run_directory)?
        .iter()
        .filter_map(|name| parse_step_name(name))
        .collect();
    steps.sort_unstable();
    Ok(steps)
}

/// Renames the complete `staging_directory` to the checkpoint of `step`. Tests inject a failing
/// `rename`.
pub(super) fn publish(
    run_directory: &Path,
    staging_directory: &Path,
    step: u64,
    mut rename: impl FnMut(&Path, &Path) -> Result<()>,
) -> Result<()> {
    let target = run_directory.join(format_step_name(step));
    if disk::exists(&target)? {
        // A rename cannot replace a non-empty directory, and NFS has no atomic exchange. `clean_up`
        // restores the previous checkpoint if the second rename never happens.
        let replaced = run_directory.join(format!("{REPLACED_PREFIX}{}", format_step_name(step)));
        rename(&target, &replaced)?;
    }
    rename(staging_directory, &target)?;
    disk::sync_directory(run_directory)
}

/// Moves the files that a user has put into a checkpoint to `files-of-step-N`.
fn preserve_user_files(run_directory: &Path, checkpoint: &Path) -> Result<()> {
    let Ok(manifest) = Manifest::read(checkpoint) else {
        return Ok(());
    };
    let mut user_files = disk::list_names(checkpoint)?;
    // NFS renames a deleted file that is still open to `.nfs*`.
    user_files.retain(|file| {
        file != manifest::FILE_NAME
            && !manifest.files.contains_key(file)
            && !file.starts_with(".nfs")
    });
    if user_files.is_empty() {
        return Ok(());
    }
    let destination = find_unused_path(
        run_directory,
        &format!("files-of-{}", format_step_name(manifest.step)),
    )?;
    disk::move_files(checkpoint, &user_files, &destination)
}

/// A copy that followed links has a directory in place of the `best` link, which would go stale.
pub(super) fn remove_copied_best_link(run_directory: &Path) -> Result<()> {
    let best = run_directory.join(BEST_LINK);
    match Manifest::read(&best) {
        Ok(manifest) if !best.is_symlink() => {
            let original = get_step_directory(run_directory, manifest.step);
            match disk::exists(&original)? {
                true => mark_for_deletion(run_directory, BEST_LINK),
                false => disk::rename(&best, &original),
            }
        }
        _ => Ok(()),
    }
}

/// Atomically gives `directory_name` a temporary name, so that [`clean_up`] deletes it.
pub(super) fn mark_for_deletion(run_directory: &Path, directory_name: &str) -> Result<()> {
    preserve_user_files(run_directory, &run_directory.join(directory_name))?;
    let temporary_path = find_unused_path(
        run_directory,
        &format!("{TEMPORARY_PREFIX}{directory_name}"),
    )?;
    disk::rename(&run_directory.join(directory_name), &temporary_path)
}

/// Renames a corrupt checkpoint to `damaged-step-N`, which resuming and pruning ignore.
pub(super) fn quarantine(run_directory: &Path, step: u64) -> Result<PathBuf> {
    let destination = find_unused_path(
        run_directory,
        &format!("damaged-{}", format_step_name(step)),
    )?;
    disk::rename(&run_directory.join(format_step_name(step)), &destination)?;
    Ok(destination)
}

/// Completes or rolls back an interrupted replacement, and deletes temporary directories. No save may be
/// running.
pub(super) fn clean_up(run_directory: &Path) -> Result<()> {
    for entry in disk::list_names(run_directory)? {
        if let Some(original) = entry.strip_prefix(REPLACED_PREFIX) {
            if disk::exists(&run_directory.join(original))? {
                mark_for_deletion(run_directory, &entry)?;
            } else {
                disk::rename(&run_directory.join(&entry), &run_directory.join(original))?;
            }
        }
    }
    let mut temporary_names = disk::list_names(run_directory)?;
    temporary_names.retain(|entry| entry.starts_with(TEMPORARY_PREFIX));
    // The renames must be durable before the deletions that rely on them.
    if !temporary_names.is_empty() {
        disk::sync_directory(run_directory)?;
    }
    for entry in temporary_names {
        // This fails on NFS while a reader has one of the files open; the next call retries.
        if let Err(error) = disk::remove(&run_directory.join(entry)) {
            log::warn!("{error:#}");
        }
    }
    Ok(())
}

/// `base`, `base-2`, `base-3`, ... for `number` 1, 2, 3, ...
pub(super) fn format_numbered_name(base: &str, number: u64) -> String {
    match number {
        1 => base.to_owned(),
        _ => format!("{base}-{number}"),
    }
}

pub(crate) fn find_unused_path(run_directory: &Path, base: &str) -> Result<PathBuf> {
    let mut number = 1;
    while disk::exists(&run_directory.join(format_numbered_name(base, number)))? {
        number += 1;
    }
    Ok(run_directory.join(format_numbered_name(base, number)))
}
