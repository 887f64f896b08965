//! `metrics.jsonl`: one flat JSON object per line.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, Value};

use super::append::AppendFile;
use crate::disk::{self, TEMPORARY_PREFIX};

pub(super) const FILE_NAME: &str = "metrics.jsonl";
pub(super) const STEP_KEY: &str = "step";

pub(super) struct MetricsFile {
    file: AppendFile,
    resumed_step: Option<u64>,
    /// The tags that earlier launches logged at `resumed_step`.
    resumed_tags: HashSet<String>,
}

impl MetricsFile {
    /// Opens the file, keeping only its complete lines up to `resumed_step`.
    pub fn open(directory: &Path, resumed_step: Option<u64>) -> Result<Self> {
        let path = directory.join(FILE_NAME);
        let previous = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            result => result.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let mut retained = Vec::new();
        let mut resumed_tags = HashSet::new();
        for line in previous.split_inclusive(|&byte| byte == b'\n') {
            let Some((step, object)) = parse_line(line) else {
                continue;
            };
            if resumed_step.is_some_and(|resumed| step <= resumed) {
                retained.extend_from_slice(line);
            }
            if resumed_step == Some(step) {
                resumed_tags.extend(object.into_iter().map(|(tag, _)| tag));
            }
        }
        if retained.len() != previous.len() {
            let staged = directory.join(format!("{TEMPORARY_PREFIX}{FILE_NAME}"));
            disk::write_synced(&staged, &retained)?;
            disk::rename(&staged, &path)?;
        }
        Ok(Self {
            file: AppendFile::open(path)?,
            resumed_step,
            resumed_tags,
        })
    }

    /// Whether an earlier launch's value for this step and tag is still in the file.
    pub fn is_already_logged(&self, step: u64, tag: &str) -> bool {
        self.resumed_step == Some(step) && self.resumed_tags.contains(tag)
    }

    pub fn append(&mut self, step: u64, values: &[(&str, f64)]) -> Result<()> {
        let mut object = Map::new();
        object.insert(STEP_KEY.into(), step.into());
        // JSON has no NaN or infinity, and the conversion makes them null.
        object.extend(
            values
                .iter()
                .map(|&(tag, value)| (tag.into(), value.into())),
        );
        let line = format!("{}\n", Value::Object(object));
        self.file.append(line.as_bytes())
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync()
    }
}

pub(super) fn parse_line(line: &[u8]) -> Option<(u64, Map<String, Value>)> {
    let object: Map<_, _> = serde_json::from_slice(line.strip_suffix(b"\n")?).ok()?;
    Some((object.get(STEP_KEY)?.as_u64()?, object))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncated_file_keeps_complete_lines_up_to_the_resumed_step() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(FILE_NAME);
        let lines = ["{\"step\":0}\n", "{\"step\":1}\n", "{\"step\":2}\n"];
        let content = lines.concat();
        for length in 0..=content.len() {
            for (resumed_step, max_line_count) in [(None, 0), (Some(1), 2), (Some(5), 3)] {
                fs::write(&path, &content[..length]).unwrap();
                let mut metrics = MetricsFile::open(directory.path(), resumed_step).unwrap();
                metrics.append(9, &[]).unwrap();
                let retained = lines[..max_line_count.min(length / lines[0].len())].concat();
                assert_eq!(
                    fs::read_to_string(&path).unwrap(),
                    retained + "{\"step\":9}\n"
                );
            }
        }
        assert_eq!(disk::list_names(directory.path()).unwrap(), [FILE_NAME]);
    }
}
