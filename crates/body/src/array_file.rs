//! The file formats of body models: Python pickles, npz archives and npy arrays.

use std::path::Path;

use anyhow::{Context, Result, bail};
use baton_data::npz::{Array, Npz, read_npy};
use baton_pickle::{Pickle, Value};

/// Four times the size of SMPL with 300 shape directions.
const MAX_PICKLE_BYTES: u64 = 1 << 30;

/// An open file of arrays. Reads reject non-finite values, and errors name the file and the array.
pub(crate) struct ArrayFile<'a> {
    pub path: &'a Path,
    content: Content<'a>,
}

enum Content<'a> {
    Npy,
    Npz(Npz),
    Pickle(Value<'a>),
}

/// Opens `path` as `npz` or `npy` by its extension, otherwise as a pickle, and passes it to `read`.
pub(crate) fn with_file<T>(path: &Path, read: impl FnOnce(&ArrayFile) -> Result<T>) -> Result<T> {
    let read_content = |content: Content<'_>| read(&ArrayFile { path, content });
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if extension == "npy" {
        return read_content(Content::Npy);
    }
    if extension == "npz" {
        return read_content(Content::Npz(Npz::open(path)?));
    }
    let bytes = baton_data::read_file(path, MAX_PICKLE_BYTES)?;
    let pickle = Pickle::parse(&bytes)
        .with_context(|| format!("{} is not a readable pickle", path.display()))?;
    read_content(Content::Pickle(pickle.root()))
}

impl ArrayFile<'_> {
    pub fn describe_array(&self, name: &str) -> String {
        format!("{}: array `{name}`", self.path.display())
    }

    pub fn contains_array(&self, name: &str) -> bool {
        match &self.content {
            Content::Npy => false,
            Content::Npz(npz) => npz.contains(name),
            Content::Pickle(root) => root.get(name).is_some(),
        }
    }

    /// The array `name`, which must have `shape`, where `None` is any length.
    pub fn read_array(&self, name: &str, shape: &[Option<usize>]) -> Result<Array> {
        let array = match &self.content {
            Content::Npy => bail!(
                "{} is a single unnamed array, expected an archive with `{name}`",
                self.path.display()
            ),
            Content::Npz(npz) => Ok(npz.read_floats(name, shape)?),
            Content::Pickle(root) => root
                .get_required(name)
                .and_then(|value| Array::from_pickle(value, shape)),
        };
        array
            .and_then(check_finite)
            .with_context(|| self.describe_array(name))
    }

    /// The array `name`, or else the file's single unnamed array.
    pub fn read_named_or_only_array(&self, name: &str, shape: &[Option<usize>]) -> Result<Array> {
        let array = match &self.content {
            _ if self.contains_array(name) => return self.read_array(name, shape),
            // numpy.savez gives this name to an array that is passed without one.
            Content::Npz(_) => return self.read_array("arr_0", shape),
            Content::Npy => Ok(read_npy(self.path, shape)?),
            Content::Pickle(root) => Array::from_pickle(*root, shape),
        };
        array
            .and_then(check_finite)
            .with_context(|| self.path.display().to_string())
    }
}

fn check_finite(array: Array) -> Result<Array> {
    match array.values.iter().position(|value| !value.is_finite()) {
        Some(index) => bail!(
            "element {index} is {}, expected a finite number",
            array.values[index]
        ),
        None => Ok(array),
    }
}
