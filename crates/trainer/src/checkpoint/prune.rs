//! Which checkpoints are retained, and which one is the best.
//!
//! Both follow from the manifests alone, so they survive a resume and any kind of copy.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::directories::{self, BEST_LINK};
use super::manifest::{CorruptCheckpointError, Manifest};
use crate::disk::{self, TEMPORARY_PREFIX};

/// The manifests of a run, oldest first. A corrupt one is omitted, so that its checkpoint neither
/// displaces a valid one nor is deleted.
fn read_manifests(run_directory: &Path) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for step in directories::list_steps(run_directory)? {
        match Manifest::read(&directories::get_step_directory(run_directory, step)) {
            Ok(manifest) if manifest.step == step => manifests.push(manifest),
            Err(error) if !error.is::<CorruptCheckpointError>() => return Err(error),
            _ => {}
        }
    }
    Ok(manifests)
}

/// For each score basis, the lowest score and the earliest step that has it.
fn select_best_per_basis(manifests: &[Manifest]) -> BTreeMap<&str, (f64, u64)> {
    let mut best = BTreeMap::new();
    for manifest in manifests {
        let Some(score) = manifest.score else {
            continue;
        };
        let entry = best
            .entry(&*manifest.score_basis)
            .or_insert((score, manifest.step));
        if score < entry.0 {
            *entry = (score, manifest.step);
        }
    }
    best
}

/// The best step among those whose score has the same basis as the newest score.
fn select_best(manifests: &[Manifest]) -> Option<u64> {
    let newest = manifests
        .iter()
        .rfind(|manifest| manifest.score.is_some())?;
    Some(select_best_per_basis(manifests)[&*newest.score_basis].1)
}

/// The step of the best checkpoint in `run_directory`. It does not depend on the `best` link.
pub fn find_best(run_directory: &Path) -> Result<Option<u64>> {
    Ok(select_best(&read_manifests(run_directory)?))
}

/// The lowest saved score of each basis.
pub fn read_best_scores(run_directory: &Path) -> Result<BTreeMap<String, f64>> {
    let manifests = read_manifests(run_directory)?;
    let best = select_best_per_basis(&manifests).into_iter();
    Ok(best
        .map(|(basis, (score, _))| (basis.into(), score))
        .collect())
}

fn select_retained(
    manifests: &[Manifest],
    keep_count: Option<usize>,
    is_training: bool,
) -> BTreeSet<u64> {
    let newest_first = || manifests.iter().rev();
    let iter_finite = || newest_first().filter(|manifest| !manifest.retention_flags.is_diverged);
    let requested = newest_first().filter(|manifest| {
        !manifest.retention_flags.is_automatic
            && (keep_count.is_none() || !manifest.retention_flags.is_diverged)
    });
    // Only a later step shows that a checkpoint's weights are usable, so its predecessor is retained.
    let has_diverged = manifests
        .last()
        .is_some_and(|newest| newest.retention_flags.is_diverged);
    let fallback_count = if is_training || has_diverged { 2 } else { 1 };
    (requested.take(keep_count.unwrap_or(usize::MAX)))
        .chain(iter_finite().take(fallback_count))
        .chain(manifests.last())
        .map(|manifest| manifest.step)
        .chain(
            select_best_per_basis(manifests)
                .values()
                .map(|&(_, step)| step),
        )
        .collect()
}

/// Deletes all checkpoints except the newest, the best of each basis, the last finite ones, and
/// the `keep_count` newest that are not automatic (all of those for `None`). Updates `best`.
pub(super) fn prune(
    run_directory: &Path,
    keep_count: Option<usize>,
    is_training: bool,
) -> Result<()> {
    let manifests = read_manifests(run_directory)?;
    // Some file systems have no symbolic links, and pruning must still run on them.
    if let Err(error) = link_best(run_directory, select_best(&manifests)) {
        log::warn!("{error:#}");
    }
    let retained = select_retained(&manifests, keep_count, is_training);
    (manifests
        .iter()
        .filter(|manifest| !retained.contains(&manifest.step)))
    .try_for_each(|manifest| {
        directories::mark_for_deletion(run_directory, &directories::format_step_name(manifest.step))
    })
}

/// Points the `best` link at `best_step`, or removes it.
pub(super) fn link_best(run_directory: &Path, best_step: Option<u64>) -> Result<()> {
    let link = run_directory.join(BEST_LINK);
    let current = fs::read_link(&link).ok();
    // A relative target lets the run's directory be moved.
    match best_step.map(directories::format_step_name) {
        None if current.is_some() => disk::remove(&link),
        Some(target) if current.as_deref() != Some(Path::new(&target)) => {
            ensure!(
                current.is_some() || !disk::exists(&link)?,
                "{} is not a link, so it is not updated; `--weights best` does not need it",
                link.display()
            );
            let staged = run_directory.join(format!("{TEMPORARY_PREFIX}{BEST_LINK}-link"));
            disk::remove(&staged)?;
            symlink(target, &staged)
                .with_context(|| format!("cannot create the link {}", link.display()))?;
            disk::rename(&staged, &link)?;
            disk::sync_directory(run_directory)
        }
        _ => Ok(()),
    }
}
