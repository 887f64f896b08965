//! Verifies a checkpoint with all ranks, each reading a part of each file.
//!
//! Only rank 0 selects a checkpoint, or finds one corrupt. If another rank does not see the same files,
//! as without a shared file system, rank 0 verifies and reads them alone.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_collective::Collective;
use serde::{Deserialize, Serialize};

use super::Checkpoint;
use super::checksum::Checksum;
use super::load::FileIdentity;
use crate::gather::{all_gather_values, broadcast_value};

/// A message from rank 0.
#[derive(Serialize, Deserialize)]
enum Request {
    Verify(PathBuf),
    /// Whether every rank has opened the checkpoint that the launch starts from.
    Finish {
        is_shared: bool,
    },
}

/// One rank's identity and partial checksum of each file, or `None` if it could not read them.
type PartReport = Option<Vec<(FileIdentity, Checksum)>>;

/// Rank 0's side. The other ranks are in [`serve_load_requests`] until [`finish`](Self::finish).
pub struct ParallelLoader<'a> {
    group: &'a dyn Collective,
    is_shared: bool,
}

impl<'a> ParallelLoader<'a> {
    pub fn new(group: &'a dyn Collective) -> Self {
        Self {
            group,
            is_shared: false,
        }
    }

    /// Like [`Checkpoint::load`].
    pub fn load(&mut self, directory: &Path) -> Result<Checkpoint> {
        self.is_shared = self.group.world_size() == 1;
        if !self.is_shared {
            broadcast_value(self.group, Some(Request::Verify(directory.into())))?;
            let (checkpoint, reports) = read_parts(self.group, directory)?;
            if let Some(checkpoint) = checkpoint.filter(|checkpoint| is_valid(checkpoint, reports))
            {
                self.is_shared = true;
                return Ok(checkpoint);
            }
        }
        Checkpoint::load(directory)
    }

    /// Returns whether every rank has opened the last checkpoint that was loaded.
    pub fn finish(self) -> Result<bool> {
        let is_shared = self.is_shared;
        broadcast_value(self.group, Some(Request::Finish { is_shared }))?;
        Ok(is_shared)
    }
}

/// The side of the other ranks. Returns the checkpoint that rank 0 selected, if every rank has opened it.
pub fn serve_load_requests(group: &dyn Collective) -> Result<Option<Checkpoint>> {
    let mut checkpoint = None;
    loop {
        match broadcast_value(group, None)? {
            Some(Request::Verify(directory)) => checkpoint = read_parts(group, &directory)?.0,
            Some(Request::Finish { is_shared: true }) => return Ok(checkpoint),
            _ => return Ok(None),
        }
    }
}

/// Collective. Returns the unverified checkpoint in `directory`, and every rank's report.
fn read_parts(
    group: &dyn Collective,
    directory: &Path,
) -> Result<(Option<Checkpoint>, Vec<PartReport>)> {
    let checkpoint = Checkpoint::open_unverified(directory).ok();
    let report = checkpoint.as_ref().and_then(|checkpoint| {
        (checkpoint.read_part_checksums(group.rank(), group.world_size())).ok()
    });
    Ok((checkpoint, all_gather_values(group, &report)?))
}

/// Whether all ranks read the same files, and those match the manifest of `checkpoint`.
fn is_valid(checkpoint: &Checkpoint, reports: Vec<PartReport>) -> bool {
    let Some(reports) = reports.into_iter().collect::<Option<Vec<_>>>() else {
        return false;
    };
    let has_same_files = |report: &Vec<(FileIdentity, Checksum)>| {
        (report.iter().map(|part| part.0)).eq(reports[0].iter().map(|part| part.0))
    };
    let concatenate_parts = |file_index: usize| {
        Checksum::concatenate(reports.iter().map(|report| report[file_index].1))
    };
    reports.iter().all(has_same_files)
        && checkpoint.has_checksums((0..reports[0].len()).map(concatenate_parts))
}
