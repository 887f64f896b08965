//! Reads a run's checkpoints and logs.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

/// Logged values by tag and step. A value that was not finite is NaN.
pub type Metrics = BTreeMap<(String, u64), f64>;

pub struct RunFiles {
    pub checkpoint_directory: PathBuf,
    pub log_directory: PathBuf,
}

/// The sorted entry names of `directory`; empty if it does not exist.
pub fn list_file_names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut file_names: Vec<_> = entries
        .map(|entry| entry.file_name().into_string().unwrap())
        .collect();
    file_names.sort();
    file_names
}

/// The byte ranges in the safetensors `file` of the tensors whose names start with `prefix`,
/// in name order.
pub fn find_tensor_ranges(file: &[u8], prefix: &str) -> Vec<Range<usize>> {
    let data_start = 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let mut header: BTreeMap<String, Value> = serde_json::from_slice(&file[8..data_start]).unwrap();
    header.retain(|name, _| name.starts_with(prefix) && name != "__metadata__");
    assert!(!header.is_empty(), "no tensor name starts with {prefix:?}");
    let read_offset = |entry: &Value, index: usize| {
        data_start + entry["data_offsets"][index].as_u64().unwrap() as usize
    };
    header
        .values()
        .map(|entry| read_offset(entry, 0)..read_offset(entry, 1))
        .collect()
}

#[track_caller]
pub fn assert_close(actual: f64, expected: f64, tolerance: f64) {
    assert!(
        (actual - expected).abs() <= tolerance * expected.abs(),
        "expected {expected} within a relative tolerance of {tolerance}, got {actual}"
    );
}

impl RunFiles {
    /// The steps that have a checkpoint.
    pub fn list_saved_steps(&self) -> Vec<u64> {
        list_file_names(&self.checkpoint_directory)
            .iter()
            .filter_map(|name| name.strip_prefix("step-")?.parse().ok())
            .collect()
    }

    pub fn find_latest_step(&self) -> u64 {
        self.list_saved_steps().pop().unwrap_or(0)
    }

    /// The temporary directories of saves that are in progress or were interrupted.
    pub fn list_staging_directories(&self) -> Vec<String> {
        let is_staging = |name: &String| {
            name.starts_with(".tmp-") && self.checkpoint_directory.join(name).is_dir()
        };
        list_file_names(&self.checkpoint_directory)
            .into_iter()
            .filter(is_staging)
            .collect()
    }

    pub fn get_checkpoint_path(&self, step: u64, name: &str) -> PathBuf {
        self.checkpoint_directory
            .join(format!("step-{step:08}/{name}"))
    }

    #[track_caller]
    pub fn read_checkpoint_file(&self, step: u64, name: &str) -> Vec<u8> {
        fs::read(self.get_checkpoint_path(step, name)).unwrap()
    }

    #[track_caller]
    pub fn read_weights(&self, step: u64) -> Vec<u8> {
        self.read_checkpoint_file(step, "model.safetensors")
    }

    /// The tensors of a safetensors file whose names start with `prefix`, concatenated in name order.
    pub fn read_tensors(&self, step: u64, name: &str, prefix: &str) -> Vec<f64> {
        let bytes = self.read_checkpoint_file(step, name);
        let chunks = find_tensor_ranges(&bytes, prefix)
            .into_iter()
            .flat_map(|range| bytes[range].as_chunks().0);
        chunks
            .map(|&chunk| f32::from_le_bytes(chunk).into())
            .collect()
    }

    /// The L2 distance from `expected`'s optimizer state for the tensors under `prefix`, relative to that
    /// state's norm. With SGD, the state is a sum of gradients.
    pub fn measure_gradient_error(&self, expected: &Self, prefix: &str) -> f64 {
        let [actual, expected] = [self, expected]
            .map(|run| run.read_tensors(run.find_latest_step(), "optimizer.safetensors", prefix));
        let squares = actual
            .iter()
            .zip(&expected)
            .map(|(actual, expected)| (actual - expected).powi(2));
        (squares.sum::<f64>() / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
    }

    /// Parses the complete lines of `metrics.jsonl`, except timings. Panics on a duplicate tag and step.
    pub fn read_metrics(&self) -> Metrics {
        let (text, mut metrics) = (
            fs::read_to_string(self.log_directory.join("metrics.jsonl")).unwrap_or_default(),
            Metrics::new(),
        );
        for line in text
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
        {
            let mut values: Map<String, Value> = serde_json::from_str(line).unwrap();
            let step = values.remove("step").unwrap().as_u64().unwrap();
            for (tag, value) in values {
                let duplicate =
                    metrics.insert((tag.clone(), step), value.as_f64().unwrap_or(f64::NAN));
                assert!(duplicate.is_none(), "{tag} is logged twice at step {step}");
            }
        }
        metrics.retain(|(tag, _), _| !tag.starts_with("time/"));
        metrics
    }

    pub fn list_logged_steps(&self, tag: &str) -> Vec<u64> {
        self.read_metrics()
            .into_keys()
            .filter(|key| key.0 == tag)
            .map(|key| key.1)
            .collect()
    }

    /// A tag's values, in the order of their steps.
    pub fn read_curve(&self, tag: &str) -> Vec<f64> {
        let curve: Vec<_> = self
            .read_metrics()
            .into_iter()
            .filter(|(key, _)| key.0 == tag)
            .map(|(_, value)| value)
            .collect();
        assert!(!curve.is_empty(), "{tag} was never logged");
        curve
    }

    #[track_caller]
    pub fn assert_curve_close(&self, expected_run: &Self, tag: &str, tolerance: f64) {
        assert_eq!(
            self.list_logged_steps(tag),
            expected_run.list_logged_steps(tag)
        );
        for (actual, expected) in self
            .read_curve(tag)
            .into_iter()
            .zip(expected_run.read_curve(tag))
        {
            assert_close(actual, expected, tolerance);
        }
    }

    /// Checks that both runs logged the same values and ended with the same tensor files.
    #[track_caller]
    pub fn assert_identical(&self, expected_run: &Self) {
        assert_eq!(self.read_metrics(), expected_run.read_metrics());
        let step = expected_run.find_latest_step();
        assert_eq!(self.find_latest_step(), step);
        for name in list_file_names(&expected_run.get_checkpoint_path(step, ""))
            .iter()
            .filter(|name| name.ends_with(".safetensors"))
        {
            assert!(
                self.read_checkpoint_file(step, name)
                    == expected_run.read_checkpoint_file(step, name),
                "{name} differs"
            );
        }
    }
}
