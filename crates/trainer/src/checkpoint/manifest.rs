//! `state.json`: the trainer's state, and the checksums that detect a corrupt checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::{fmt, fs};

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::checksum::Checksum;

pub(super) const FILE_NAME: &str = "state.json";
pub(super) const FORMAT_VERSION: u64 = 1;

/// The file starts with this, then eight hex digits: the checksum of every byte after them.
/// All format versions must keep that, so that a flipped bit is never mistaken for a newer version.
const CHECKSUM_PREFIX: &str = "{\n  \"crc32c\": \"";
const CHECKSUM_DIGIT_COUNT: usize = 8;

/// A checkpoint file is missing or fails verification. Only this error justifies falling back to an
/// older checkpoint: any other may be transient, and a fallback would then discard valid progress.
#[derive(Debug)]
pub(super) struct CorruptCheckpointError(pub String);

impl CorruptCheckpointError {
    pub fn new(path: &Path, problem: impl fmt::Display) -> Self {
        Self(format!("{} {problem}", path.display()))
    }
}

impl fmt::Display for CorruptCheckpointError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for CorruptCheckpointError {}

/// A validation score. Lower is better.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Score {
    /// The metric's value, negated if higher is better.
    pub value: f64,
    /// Identifies the metric and the samples. Only scores with the same basis are comparable.
    pub basis: String,
}

/// The flags that determine, besides its score and its step, whether a checkpoint is pruned.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RetentionFlags {
    /// It was saved only for its score or for the elapsed time.
    pub is_automatic: bool,
    /// The last step or the validation of these weights was not finite.
    pub is_diverged: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub format_version: u64,
    pub step: u64,
    pub score: Option<f64>,
    #[serde(default)]
    pub score_basis: String,
    #[serde(flatten)]
    pub retention_flags: RetentionFlags,
    pub files: BTreeMap<String, FileChecksum>,
    pub state: Value,
}

impl Manifest {
    pub fn get_score(&self) -> Option<Score> {
        self.score.map(|value| Score {
            value,
            basis: self.score_basis.clone(),
        })
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let object = serde_json::to_string_pretty(self)?;
        let rest = format!("\",{}\n", &object[1..]);
        Ok(format!(
            "{CHECKSUM_PREFIX}{}{rest}",
            compute_checksum(rest.as_bytes())
        )
        .into_bytes())
    }

    /// Reads the manifest of the checkpoint in `directory`.
    pub fn read(directory: &Path) -> Result<Self> {
        let path = directory.join(FILE_NAME);
        Self::decode(&classify_read_error(&path, fs::read(&path))?, &path)
    }

    pub fn decode(bytes: &[u8], path: &Path) -> Result<Self> {
        let checksum_and_body = bytes
            .strip_prefix(CHECKSUM_PREFIX.as_bytes())
            .and_then(|rest| rest.split_at_checked(CHECKSUM_DIGIT_COUNT));
        if checksum_and_body
            .is_some_and(|(digits, rest)| digits != compute_checksum(rest).as_bytes())
        {
            bail!(CorruptCheckpointError::new(
                path,
                "does not match its checksum"
            ));
        }
        let object: Value = serde_json::from_slice(bytes).map_err(|error| {
            CorruptCheckpointError::new(path, format!("is not valid JSON ({error})"))
        })?;
        if let Some(version) = object["format_version"].as_u64()
            && version > FORMAT_VERSION
        {
            bail!(
                "{} has format version {version}, and this Baton reads up to version \
                 {FORMAT_VERSION}: use the newer Baton that wrote it",
                path.display()
            );
        }
        if checksum_and_body.is_none() {
            bail!(CorruptCheckpointError::new(
                path,
                "does not start with its checksum"
            ));
        }
        serde_json::from_value(object).with_context(|| format!("cannot read {}", path.display()))
    }
}

/// The size and checksum of one file.
#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct FileChecksum {
    bytes: u64,
    crc32c: String,
}

impl From<Checksum> for FileChecksum {
    fn from(checksum: Checksum) -> Self {
        Self {
            bytes: checksum.byte_count,
            crc32c: format_checksum(checksum.crc32c),
        }
    }
}

impl FileChecksum {
    /// Fails unless `file`, which was opened at `path`, has this size and checksum.
    pub fn verify(&self, file: &File, path: &Path) -> Result<()> {
        let actual = Self::from(classify_read_error(path, Checksum::read_part(file, 0, 1))?);
        if actual.bytes != self.bytes {
            bail!(CorruptCheckpointError::new(
                path,
                format!("has {} bytes instead of {}", actual.bytes, self.bytes)
            ));
        }
        if actual != *self {
            bail!(CorruptCheckpointError::new(
                path,
                "does not match its checksum"
            ));
        }
        Ok(())
    }
}

fn compute_checksum(bytes: &[u8]) -> String {
    format_checksum(crc32c::crc32c(bytes))
}

fn format_checksum(checksum: u32) -> String {
    format!("{checksum:0CHECKSUM_DIGIT_COUNT$x}")
}

/// Adds `path` to the error in `result`. Only a missing file counts as corruption.
pub(super) fn classify_read_error<T>(path: &Path, result: io::Result<T>) -> Result<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!(CorruptCheckpointError::new(path, "is missing"))
        }
        result => result.with_context(|| format!("cannot read {}", path.display())),
    }
}
