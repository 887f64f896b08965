//! Reading a checkpoint, and finding the newest valid one.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use baton_models::files::{Mmap, map_file};
use serde::{Deserialize, Serialize};

use super::checksum::Checksum;
use super::directories;
use super::manifest::{CorruptCheckpointError, FileChecksum, Manifest, classify_read_error};

/// A verified checkpoint. Its files are mapped into memory, so drop it once they are restored.
pub struct Checkpoint {
    /// The number of completed optimizer steps.
    pub step: u64,
    /// The trainer's state, as it was saved.
    pub state: serde_json::Value,
    /// The checkpoint's directory.
    pub path: PathBuf,
    /// A warning for each newer checkpoint that was corrupt and has been quarantined.
    pub skipped: Vec<String>,
    files: BTreeMap<String, CheckpointFile>,
}

struct CheckpointFile {
    file: File,
    map: Mmap,
    expected_checksum: FileChecksum,
}

/// Equal on all nodes that share a file, and different for a copy of it.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct FileIdentity {
    inode: u64,
    byte_count: u64,
    modification_time: i64,
}

impl Checkpoint {
    /// Reads and verifies the checkpoint in `directory`. It takes no lock and changes nothing.
    pub fn load(directory: impl AsRef<Path>) -> Result<Self> {
        Self::load_only(directory.as_ref(), |_| true)
    }

    /// [`load`](Self::load), restricted to the files whose names pass `filter`.
    pub fn load_only(directory: &Path, filter: impl Fn(&str) -> bool) -> Result<Self> {
        Self::open(directory, filter, true)
    }

    /// The caller verifies it, with [`has_checksums`](Self::has_checksums).
    pub(super) fn open_unverified(directory: &Path) -> Result<Self> {
        Self::open(directory, |_| true, false)
    }

    fn open(directory: &Path, filter: impl Fn(&str) -> bool, should_verify: bool) -> Result<Self> {
        let manifest = Manifest::read(directory)?;
        let mut files = BTreeMap::new();
        for (name, expected_checksum) in manifest.files.into_iter().filter(|(name, _)| filter(name))
        {
            let path = directory.join(&name);
            let file = classify_read_error(&path, File::open(&path))?;
            if should_verify {
                expected_checksum.verify(&file, &path)?;
            }
            let map = classify_read_error(&path, map_file(&file))?;
            files.insert(
                name,
                CheckpointFile {
                    file,
                    map,
                    expected_checksum,
                },
            );
        }
        Ok(Self {
            step: manifest.step,
            state: manifest.state,
            path: directory.to_owned(),
            skipped: Vec::new(),
            files,
        })
    }

    /// The bytes of the file that was saved under `name`.
    pub fn file(&self, name: &str) -> Result<&[u8]> {
        Ok(&self.get_file(name)?.map)
    }

    /// Fills `bytes` from `offset` of the file `name`. Unlike the pages of its memory map, they do not stay
    /// in the process's resident memory.
    pub(crate) fn read_at(&self, name: &str, offset: u64, bytes: &mut [u8]) -> Result<()> {
        (self.get_file(name)?.file.read_exact_at(bytes, offset))
            .with_context(|| format!("cannot read {}", self.path.join(name).display()))
    }

    fn get_file(&self, name: &str) -> Result<&CheckpointFile> {
        (self.files.get(name))
            .with_context(|| format!("the checkpoint {} has no {name}", self.path.display()))
    }

    /// For each file, its identity and the checksum of its part `index` of `part_count`.
    pub(super) fn read_part_checksums(
        &self,
        index: usize,
        part_count: usize,
    ) -> io::Result<Vec<(FileIdentity, Checksum)>> {
        let read_part = |CheckpointFile { file, .. }: &CheckpointFile| {
            let metadata = file.metadata()?;
            let identity = FileIdentity {
                inode: metadata.ino(),
                byte_count: metadata.len(),
                modification_time: metadata.mtime(),
            };
            Ok((identity, Checksum::read_part(file, index, part_count)?))
        };
        self.files.values().map(read_part).collect()
    }

    /// Whether the manifest has `checksums` for its files, in the order of their names.
    pub(super) fn has_checksums(&self, checksums: impl Iterator<Item = Checksum>) -> bool {
        let checksums: Vec<FileChecksum> = checksums.map(Into::into).collect();
        (self.files.values().map(|file| &file.expected_checksum)).eq(&checksums)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Checkpoint")
            .field("step", &self.step)
            .field("path", &self.path)
            .field("files", &self.files.keys())
            .finish_non_exhaustive()
    }
}

/// Whether `directory` is a checkpoint, valid or corrupt.
pub fn is_checkpoint(directory: &Path) -> bool {
    // Other programs write files of this name too, and a checkpoint can lose its own.
    let has_manifest = directory.join(super::manifest::FILE_NAME).is_file();
    let has_step_name = (directory.file_name().and_then(|name| name.to_str()))
        .and_then(directories::parse_step_name)
        .is_some();
    let has_optimizer = directory.join(crate::tensor_state::OPTIMIZER_FILE).exists();
    (has_manifest && (has_step_name || has_optimizer || Manifest::read(directory).is_ok()))
        || (has_step_name && has_optimizer)
}

/// Verifies the file that `location`, as in `MODEL.WEIGHTS`, names, if a checkpoint contains it.
pub fn verify_weights(location: &Path, default_file_name: &str) -> Result<()> {
    let Ok(path) = location.canonicalize() else {
        return Ok(());
    };
    let path = if path.is_dir() {
        path.join(default_file_name)
    } else {
        path
    };
    match path.parent() {
        Some(directory) if is_checkpoint(directory) => {
            Checkpoint::load_only(directory, |name| path.ends_with(name)).map(drop)
        }
        _ => Ok(()),
    }
}

/// The directory of the last step in `run_directory`, unverified. It takes no lock, so the run may be
/// active.
pub fn find_newest(run_directory: &Path) -> Result<Option<PathBuf>> {
    Ok(directories::list_steps(run_directory)?
        .last()
        .map(|&step| run_directory.join(directories::format_step_name(step))))
}

pub(super) fn load_latest(
    run_directory: &Path,
    mut load: impl FnMut(&Path) -> Result<Checkpoint>,
) -> Result<Option<Checkpoint>> {
    let mut corrupt_steps = Vec::new();
    for step in directories::list_steps(run_directory)?.into_iter().rev() {
        match load(&directories::get_step_directory(run_directory, step))
            .and_then(|checkpoint| check_step(checkpoint, step))
        {
            Ok(mut checkpoint) => {
                // Quarantine only once a valid checkpoint is found: with all of them renamed, the next
                // launch would restart from step 0.
                for (step, cause) in corrupt_steps {
                    let destination = directories::quarantine(run_directory, step)?;
                    checkpoint.skipped.push(format!(
                        "skipped a corrupt checkpoint: {cause}; it is now {}",
                        destination.display()
                    ));
                }
                return Ok(Some(checkpoint));
            }
            Err(error) => corrupt_steps.push((step, error.downcast::<CorruptCheckpointError>()?)),
        }
    }
    if corrupt_steps.is_empty() {
        return Ok(None);
    }
    let causes: String = corrupt_steps
        .iter()
        .map(|(_, cause)| format!("\n  {cause}"))
        .collect();
    bail!(
        "every checkpoint in {} is corrupt:{causes}\n\
         restore one, or start again with GENERAL.RESUME=false or another GENERAL.RUN_NAME",
        run_directory.display()
    )
}

fn check_step(checkpoint: Checkpoint, step: u64) -> Result<Checkpoint> {
    if checkpoint.step != step {
        let problem = format!("contains step {}, expected {step}", checkpoint.step);
        bail!(CorruptCheckpointError::new(&checkpoint.path, problem));
    }
    Ok(checkpoint)
}
