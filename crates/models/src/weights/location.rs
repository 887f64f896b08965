//! Resolves the location of weights to local files, and reads one model's tensors from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_pickle::{Pickle, is_checkpoint};
use serde::Deserialize;

use super::WEIGHTS_FILE;
use crate::files::{Mmap, TensorFile, map_file};
use crate::hub;

/// The weight files of a directory or a hub repository, in the order of preference.
const FILE_NAMES: [&str; 4] = [
    WEIGHTS_FILE,
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
];
const INDEX_SUFFIX: &str = ".index.json";

/// The index of a model that `transformers` has split into several files.
#[derive(Deserialize)]
struct ShardIndex {
    /// The file name of each tensor.
    weight_map: BTreeMap<String, String>,
}

fn read_shard_names(index_path: &Path) -> Result<BTreeSet<String>> {
    let read_index = || anyhow::Ok(serde_json::from_slice(&fs::read(index_path)?)?);
    let index: ShardIndex =
        read_index().with_context(|| format!("cannot read {}", index_path.display()))?;
    ensure!(
        !index.weight_map.is_empty(),
        "the weight_map of {} is empty",
        index_path.display()
    );
    Ok(index.weight_map.into_values().collect())
}

/// The files that hold the tensors at `location`, which is as in
/// [`load_weights`](super::load_weights). Those of an `hf://` location are downloaded.
pub fn fetch_weight_files(location: &str) -> Result<Vec<PathBuf>> {
    let (repository, local_path) = (location.strip_prefix(hub::SCHEME), Path::new(location));
    let path = match repository {
        Some(repository) => hub::fetch_any_file(repository, &FILE_NAMES)?,
        None if local_path.is_dir() => {
            (FILE_NAMES.iter().map(|name| local_path.join(name))).find(|path| path.exists())
        }
        None => Some(local_path.into()),
    };
    let path = path.with_context(|| format!("it has none of {}", FILE_NAMES.join(", ")))?;
    if !path.to_string_lossy().ends_with(INDEX_SUFFIX) {
        return Ok(vec![path]);
    }
    let fetch_shard = |name: &String| match repository {
        Some(repository) => hub::fetch_file(repository, name)?
            .with_context(|| format!("its index names {name}, which the repository lacks")),
        None => Ok(path.with_file_name(name)),
    };
    read_shard_names(&path)?.iter().map(fetch_shard).collect()
}

/// Calls `operation` with the tensors of all files at `location`, and their memory maps.
pub(super) fn with_tensors<T>(
    location: &str,
    operation: impl FnOnce(&TensorFile, &[Mmap]) -> Result<T>,
) -> Result<T> {
    let paths = fetch_weight_files(location)?;
    // The caller's error has `location`, which may be the file.
    let name_file = |path: &Path, error: anyhow::Error| match path == location {
        true => error,
        false => error.context(path.display().to_string()),
    };
    let mut files = Vec::new();
    for path in &paths {
        let bytes = File::open(path).and_then(|file| map_file(&file));
        files.push(bytes.map_err(|error| name_file(path, error.into()))?);
    }
    let mut pickles = Vec::from_iter(paths.iter().map(|_| None));
    let mut tensors = TensorFile::default();
    for ((path, bytes), pickle) in paths.iter().zip(&files).zip(&mut pickles) {
        (parse_tensors(bytes, pickle).and_then(|shard| tensors.append(shard)))
            .map_err(|error| name_file(path, error))?;
    }
    operation(&tensors, &files)
}

/// `pickle` receives the object graph that the tensors of a PyTorch file refer to.
fn parse_tensors<'a, 'file>(
    bytes: &'file [u8],
    pickle: &'a mut Option<Pickle<'file>>,
) -> Result<TensorFile<'a>> {
    match is_checkpoint(bytes) {
        true => TensorFile::from_checkpoint(pickle.insert(Pickle::parse_checkpoint(bytes)?)),
        false => TensorFile::parse(bytes).context("not a file of torch.save"),
    }
}
