//! The run that a log directory belongs to, since opening the logs purges their later entries.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::StoredPath;
use crate::checkpoint::{self, Checkpoint};
use crate::disk;
use crate::logging::SummaryWriter;

const FILE_NAME: &str = ".owner.json";

#[derive(PartialEq, Serialize, Deserialize)]
struct Owner {
    run_id: u32,
    checkpoint_directory: StoredPath,
}

fn read_owner(log_directory: &Path) -> Option<Owner> {
    serde_json::from_slice(&fs::read(log_directory.join(FILE_NAME)).ok()?).ok()
}

/// Fails if the logs belong to a run in another directory, unless `run_directory` is an up-to-date copy of it.
pub fn check_log_owner(log_directory: &Path, run_directory: &Path) -> Result<()> {
    let read_newest_state = |directory: &Path| {
        let newest = checkpoint::find_newest(directory).ok()??;
        Some(Checkpoint::load_only(&newest, |_| false).ok()?.state)
    };
    if let Some(Owner {
        checkpoint_directory: owner,
        ..
    }) = read_owner(log_directory)
        && !owner.matches(&StoredPath::new(run_directory, log_directory))
        && let Some(state) = read_newest_state(Path::new(&owner.absolute))
        && Some(state) != read_newest_state(run_directory)
    {
        bail!(
            "the logs in {} belong to the run in {}; set another GENERAL.SUMMARY_DIR or GENERAL.RUN_NAME",
            log_directory.display(),
            owner.absolute
        );
    }
    Ok(())
}

/// Records the run `run_id` as the owner. The logs of any other run move to `<name>.old`.
pub fn take_over_logs(
    log_directory: &Path,
    run_directory: &Path,
    run_id: u32,
    is_resumed: bool,
) -> Result<()> {
    let (directory, previous) = (log_directory.canonicalize()?, read_owner(log_directory));
    let is_same_run = is_resumed && previous.as_ref().is_none_or(|owner| owner.run_id == run_id);
    if !is_same_run && SummaryWriter::has_training_entries(&directory)? {
        let name = format!(
            "{}.old",
            directory.file_name().unwrap_or_default().display()
        );
        let destination =
            checkpoint::find_unused_path(directory.parent().unwrap_or(&directory), &name)?;
        disk::move_files(
            &directory,
            &SummaryWriter::list_files(&directory)?,
            &destination,
        )?;
        log::info!(
            "the logs of an earlier run are now in {}",
            destination.display()
        );
    }
    let owner = Owner {
        run_id,
        checkpoint_directory: StoredPath::new(run_directory, log_directory),
    };
    if previous.as_ref() != Some(&owner) {
        disk::write_synced(&directory.join(FILE_NAME), &serde_json::to_vec(&owner)?)?;
    }
    Ok(())
}
