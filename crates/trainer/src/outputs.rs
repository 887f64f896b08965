//! The output files of `eval`, `predict`, `export` and `preview`.
//!
//! A command writes into a staging directory, and renames the files once all are complete. It
//! replaces a file only if a manifest shows that the same command wrote exactly that content. The
//! manifest and the staging directory are in `.baton/COMMAND/FILE/`, beside the primary output file.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use crc32c::Crc32cReader;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::checkpoint::lock::Lock;
use crate::disk;

const STATE_DIRECTORY: &str = ".baton";
const MANIFEST_FILE: &str = "manifest.json";
const STAGING_DIRECTORY: &str = "staging";
/// Leaves room for a suffix within the 255 bytes of a file name.
const MAX_STEM_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Checksum {
    byte_count: u64,
    crc32c: u32,
}

impl Checksum {
    fn compute(path: &Path) -> Result<Self> {
        let read_file = || -> io::Result<Self> {
            let mut reader = Crc32cReader::new(File::open(path)?);
            Ok(Self {
                byte_count: io::copy(&mut reader, &mut io::sink())?,
                crc32c: reader.crc32c(),
            })
        };
        read_file().with_context(|| format!("cannot read {}", path.display()))
    }
}

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    /// By file name, the latest content and the one that it replaced, since a process can be killed
    /// between writing the manifest and renaming the files.
    files: BTreeMap<String, Vec<Checksum>>,
    /// By stem, the input whose output files have names that start with it.
    inputs: BTreeMap<String, String>,
    /// The run whose model made the files.
    run_identity: Option<String>,
}

impl Manifest {
    /// Omits the files that are no longer in `output_directory`.
    fn read(path: &Path, output_directory: &Path) -> Result<Self> {
        let Self {
            mut files,
            mut inputs,
            run_identity,
        } = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Self::default(),
            bytes => serde_json::from_slice(&bytes?)?,
        };
        files.retain(|name, _| output_directory.join(name).exists());
        inputs.retain(|stem, _| {
            let next_file = files.range(format!("{stem}-")..).next();
            next_file.is_some_and(|(name, _)| name.starts_with(stem))
        });
        Ok(Self {
            run_identity: run_identity.filter(|_| !files.is_empty()),
            files,
            inputs,
        })
    }
}

/// A command's primary output file, and the directory that also gets its other files.
pub struct Destination {
    command: &'static str,
    directory: PathBuf,
    primary_name: OsString,
    state_directory: PathBuf,
    manifest: Manifest,
    /// Canonical paths.
    input_paths: HashSet<PathBuf>,
}

impl Destination {
    /// Fails unless `command` may write `primary_path`. It creates nothing.
    pub fn open(command: &'static str, primary_path: &Path) -> Result<Self> {
        let (Some(directory), Some(name), false) = (
            primary_path.parent(),
            primary_path.file_name(),
            primary_path.is_dir(),
        ) else {
            bail!("{} is a directory, expected a file", primary_path.display());
        };
        let directory = match directory.is_empty() {
            true => Path::new("."),
            false => directory,
        };
        ensure!(
            directory.is_dir() || !directory.exists(),
            "{} is a file, expected a directory",
            directory.display()
        );
        let state_directory = directory.join(STATE_DIRECTORY).join(command).join(name);
        let manifest_path = state_directory.join(MANIFEST_FILE);
        let destination = Self {
            command,
            directory: directory.into(),
            primary_name: name.into(),
            manifest: Manifest::read(&manifest_path, directory)
                .with_context(|| format!("cannot read {}", manifest_path.display()))?,
            state_directory,
            input_paths: HashSet::new(),
        };
        destination.verify_existing_file(name.as_ref())?;
        Ok(destination)
    }

    /// Records `run_identity`, and fails if the destination holds the outputs of another run.
    pub(crate) fn set_run_identity(&mut self, run_identity: &str) -> Result<()> {
        ensure!(
            self.manifest
                .run_identity
                .get_or_insert_with(|| run_identity.into())
                == run_identity,
            "cannot replace {}: it is the output of another run; choose another output path, or remove that output",
            self.primary_path().display()
        );
        Ok(())
    }

    pub(crate) fn primary_path(&self) -> PathBuf {
        self.directory.join(&self.primary_name)
    }

    /// Whether `path` is a file that an earlier invocation wrote to this destination.
    pub fn is_earlier_output(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        self.manifest.files.contains_key(&*name.to_string_lossy())
            && path.canonicalize().ok() == self.directory.join(name).canonicalize().ok()
    }

    /// Protects `inputs` from replacement, and returns a stem for each one's output files: its own
    /// stem, with `~` and a number if another input of this or an earlier invocation has that.
    pub(crate) fn register_inputs<'a>(
        &mut self,
        inputs: impl Iterator<Item = &'a Path>,
    ) -> Vec<String> {
        // Some file systems ignore letter case.
        let earlier_inputs: BTreeMap<_, _> = (self.manifest.inputs.iter())
            .map(|(stem, input)| (stem.to_lowercase(), input.clone()))
            .collect();
        let mut assigned_stems = HashSet::new();
        let assign_stem = |(index, path): (usize, &Path)| {
            let canonical_path = path.canonicalize().unwrap_or_else(|_| path.into());
            let input = canonical_path.to_string_lossy().into_owned();
            let base = path.file_stem().unwrap_or_default().to_string_lossy();
            let base = &base[..base.floor_char_boundary(MAX_STEM_BYTES)];
            let stem = std::iter::once(base.to_owned())
                .chain((index.max(1)..).map(|number| format!("{base}~{number}")))
                .find(|stem| {
                    let key = stem.to_lowercase();
                    earlier_inputs.get(&key).is_none_or(|other| *other == input)
                        && assigned_stems.insert(key)
                })
                .expect("the range is unbounded");
            self.manifest.inputs.insert(stem.clone(), input);
            self.input_paths.insert(canonical_path);
            stem
        };
        inputs.enumerate().map(assign_stem).collect()
    }

    /// Fails unless the file `name` is absent or may be replaced. Returns its checksum if it exists.
    fn verify_existing_file(&self, name: &Path) -> Result<Option<Checksum>> {
        let (path, command) = (self.directory.join(name), self.command);
        if !disk::exists(&path)? {
            return Ok(None);
        }
        let cause = match self.manifest.files.get(&*name.to_string_lossy()) {
            Some(checksums) if path.symlink_metadata()?.is_file() => {
                let checksum = Checksum::compute(&path)?;
                if self.input_paths.contains(&path.canonicalize()?) {
                    "it is an input".into()
                } else if checksums.contains(&checksum) {
                    return Ok(Some(checksum));
                } else {
                    format!("it was modified after `{command}` wrote it")
                }
            }
            _ => format!("it is not a recorded output of `{command}`"),
        };
        bail!(
            "cannot replace {}: {cause}; choose another output path, or remove the file",
            path.display()
        )
    }

    /// Locks the destination, and creates an empty staging directory.
    pub fn begin_transaction(self) -> Result<Transaction> {
        let staging_directory = self.state_directory.join(STAGING_DIRECTORY);
        let create_directory = |path: &Path| {
            fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
        };
        create_directory(&self.state_directory)?;
        let lock = Lock::try_acquire(&self.state_directory)?.map_err(|busy| {
            let path = self.primary_path();
            anyhow!("{} is being written by {}", path.display(), busy.holder)
        })?;
        disk::remove(&staging_directory)?;
        create_directory(&staging_directory)?;
        Ok(Transaction {
            destination: self,
            staging_directory,
            _lock: lock,
        })
    }
}

/// Staged output files. Dropping it without [`commit`](Self::commit) leaves the destination unchanged.
pub struct Transaction {
    destination: Destination,
    staging_directory: PathBuf,
    _lock: Lock,
}

impl Transaction {
    /// Where to write the primary file. Other files in its directory are committed with it.
    pub fn staged_primary_path(&self) -> PathBuf {
        self.staging_directory.join(&self.destination.primary_name)
    }

    /// Where to write the file `name`. Fails if [`commit`](Self::commit) would reject that name.
    pub(crate) fn reserve_file(&self, name: &str) -> Result<PathBuf> {
        self.destination.verify_existing_file(name.as_ref())?;
        Ok(self.staging_directory.join(name))
    }

    /// Renames all staged files into the destination, the primary file last.
    pub fn commit(mut self) -> Result<()> {
        let entries = fs::read_dir(&self.staging_directory)?;
        let mut names: Vec<_> =
            (entries.map(|entry| Ok(entry?.file_name()))).collect::<Result<_>>()?;
        names.sort_by_key(|name| *name == self.destination.primary_name);
        let create_entry = |name: &OsString| {
            let staged = Checksum::compute(&self.staging_directory.join(name))?;
            let replaced = self.destination.verify_existing_file(name.as_ref())?;
            let checksums = std::iter::once(staged).chain(replaced).collect();
            Ok((name.to_string_lossy().into_owned(), checksums))
        };
        let entries: Vec<_> = names.par_iter().map(create_entry).collect::<Result<_>>()?;
        // NFS may report a full quota no sooner than this.
        (File::open(self.staged_primary_path()).and_then(|file| file.sync_all())).with_context(
            || format!("cannot write {}", self.destination.primary_path().display()),
        )?;

        let destination = &mut self.destination;
        destination.manifest.files.extend(entries);
        let manifest_path = destination.state_directory.join(MANIFEST_FILE);
        let staged_manifest_path = manifest_path.with_added_extension("partial");
        let manifest = serde_json::to_vec(&destination.manifest)?;
        disk::write_synced(&staged_manifest_path, &manifest)?;
        disk::rename(&staged_manifest_path, &manifest_path)?;
        for name in names {
            let staged_path = self.staging_directory.join(&name);
            disk::rename(&staged_path, &destination.directory.join(name))?;
        }
        disk::sync_directory(&destination.directory)
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        // If this fails, the next transaction removes the directory.
        let _ = disk::remove(&self.staging_directory);
    }
}

/// Writes `image` as the only output of `destination`, in the format of its extension.
pub fn write_image(destination: Destination, image: &image::RgbImage) -> Result<()> {
    let path = destination.primary_path();
    let transaction = destination.begin_transaction()?;
    (image.save(transaction.staged_primary_path()))
        .with_context(|| format!("cannot write {}", path.display()))?;
    transaction.commit()
}
