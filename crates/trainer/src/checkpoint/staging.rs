//! The temporary directory of a save in progress, through which the ranks also report to rank 0.
//!
//! A save ends in the background, where collectives are not available. So rank 0 creates an empty report
//! file for each other rank, and polls it. The rank fills it once its blocks are durable, or deletes it
//! after a failure, which a full disk still allows. The files exist from the start, since NFS revalidates
//! a file whenever it is opened, but caches a file's absence for up to a minute.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::checksum::Checksum;
use crate::disk::{self, TEMPORARY_PREFIX};

/// A block that is durable.
#[derive(Serialize, Deserialize)]
pub(super) struct WrittenBlock {
    pub file_index: usize,
    pub offset: u64,
    pub checksum: Checksum,
}

/// The paths in a staging directory. They are relative if the run's directory is.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StagingPaths(PathBuf);

impl StagingPaths {
    /// The directory that becomes the checkpoint.
    pub fn get_checkpoint_directory(&self) -> PathBuf {
        self.0.join("checkpoint")
    }

    fn get_report_path(&self, rank: usize) -> PathBuf {
        self.0.join(format!("rank-{rank}.json"))
    }

    pub fn write_report(&self, rank: usize, blocks: &[WrittenBlock]) -> Result<()> {
        disk::write_synced(&self.get_report_path(rank), &serde_json::to_vec(blocks)?)
    }

    pub fn report_failure(&self, rank: usize) -> Result<()> {
        disk::remove(&self.get_report_path(rank))
    }

    /// The blocks of `rank`, or `None` while it is writing.
    pub fn read_report(&self, rank: usize) -> Result<Option<Vec<WrittenBlock>>> {
        let path = self.get_report_path(rank);
        match fs::read(&path) {
            Ok(bytes) => Ok(serde_json::from_slice(&bytes).ok()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("rank {rank} could not write its blocks, for the cause in its warning")
            }
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        }
    }
}

/// Dropping it deletes the directory.
pub(super) struct StagingDirectory {
    pub paths: StagingPaths,
    _directory: TempDir,
}

impl StagingDirectory {
    /// Creates it with the sparse `files`, given by name and size, and the report files of a group of
    /// `world_size`.
    pub fn create(
        run_directory: &Path,
        files: &[(String, u64)],
        world_size: usize,
    ) -> Result<Self> {
        let directory =
            (tempfile::Builder::new().prefix(TEMPORARY_PREFIX)).tempdir_in(run_directory)?;
        let paths =
            StagingPaths(run_directory.join(directory.path().file_name().unwrap_or_default()));
        let checkpoint_directory = paths.get_checkpoint_directory();
        fs::create_dir(&checkpoint_directory).with_context(|| {
            format!(
                "cannot create the directory {}",
                checkpoint_directory.display()
            )
        })?;
        let files = (files.iter()).map(|(name, size)| (checkpoint_directory.join(name), *size));
        let reports = (1..world_size).map(|rank| (paths.get_report_path(rank), 0));
        for (path, size) in files.chain(reports) {
            File::create(&path)
                .and_then(|file| file.set_len(size))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(Self {
            paths,
            _directory: directory,
        })
    }
}
