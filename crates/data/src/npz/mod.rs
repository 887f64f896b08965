//! NumPy's `.npy` arrays and `.npz` archives. Object arrays are parsed without running code.

mod npy;
mod objects;
mod overlay;

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use zip::ZipArchive;
use zip::read::{ArchiveOffset, Config};

use crate::Digester;
use npy::StoredArray;
pub use overlay::MemoryArray;

/// Deflate cannot expand its input by more than this.
const MAX_COMPRESSION_RATIO: u64 = 1032;

/// A numeric array.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The elements in row-major order, whichever order the file has.
    pub values: Vec<f32>,
}

impl Array {
    /// The numbers of a pickled value, which must have `shape` as in [`expect_shape`].
    pub fn from_pickle(value: baton_pickle::Value, shape: &[Option<usize>]) -> Result<Self> {
        let array = value.to_array()?;
        Ok(Self {
            shape: expect_shape(array.shape(), shape)?,
            values: array.to_f32_vec(),
        })
    }
}

/// An open `.npz` archive. Each array is read on demand.
pub struct Npz {
    path: PathBuf,
    file_bytes: u64,
    names: Vec<String>,
    overlay: HashMap<String, MemoryArray>,
    archive: Mutex<ZipArchive<BufReader<File>>>,
}

impl Npz {
    /// Reads the archive's directory.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let (file, file_bytes) = open_file(path)?;
        // NumPy allows nothing before the archive, so its start need not be searched for.
        let config = Config {
            archive_offset: ArchiveOffset::Known(0),
        };
        let archive = ZipArchive::with_config(config, file).with_context(|| {
            format!(
                "{} ({file_bytes} bytes) is truncated, corrupt or not an npz (zip) file",
                path.display()
            )
        })?;
        let names = (archive.file_names_raw())
            .filter_map(|name| Some(String::from_utf8_lossy(name.strip_suffix(b".npy")?).into()))
            .collect();
        Ok(Self {
            path: path.to_owned(),
            file_bytes,
            names,
            overlay: HashMap::new(),
            archive: Mutex::new(archive),
        })
    }

    /// Whether the archive holds an array called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.names.iter().any(|known| known == name) || self.overlay.contains_key(name)
    }

    /// A digest of the name, size and CRC of each array, from the archive's directory alone. It does
    /// not depend on compression or on the arrays' order.
    pub fn compute_digest(&self) -> Result<String> {
        let archive = self.archive.lock().unwrap_or_else(PoisonError::into_inner);
        let mut members = Vec::new();
        for index in 0..archive.len() {
            let member = archive.by_index_data(index)?;
            members.push((member.name_raw().to_owned(), member.size(), member.crc32()));
        }
        members.sort_unstable();
        let mut digester = Digester::new("npz");
        for (name, size, crc) in members {
            digester
                .add_bytes(name)
                .add_integer(size)
                .add_integer(crc.into());
        }
        Ok(digester.finish())
    }

    /// The shape of an array. Unless it holds objects, only its header is read.
    pub fn read_shape(&self, name: &str) -> Result<Vec<usize>> {
        self.read(name, |array| array.read_shape())
    }

    /// A float, integer or boolean array that must have `shape`, where `None` is any length.
    pub fn read_floats(&self, name: &str, shape: &[Option<usize>]) -> Result<Array> {
        self.read(name, |array| array.read_floats(shape))
    }

    /// A one-dimensional array of byte strings (UTF-8) or Unicode strings.
    pub fn read_strings(&self, name: &str) -> Result<Vec<String>> {
        let mut strings = Vec::new();
        self.for_each_string(name, |string| strings.push(string.to_owned()))?;
        Ok(strings)
    }

    /// Like [`Self::read_strings`], without an allocation per element.
    pub fn for_each_string(&self, name: &str, visit: impl FnMut(&str)) -> Result<()> {
        self.read(name, |array| array.read_strings(visit))
    }

    fn read<T>(&self, name: &str, convert: impl FnOnce(StoredArray) -> Result<T>) -> Result<T> {
        let path = self.path.display();
        ensure!(
            self.contains(name),
            "{path}: no array `{name}`; the file has: {}",
            self.names.join(", ")
        );
        let read = || {
            if let Some(array) = self.overlay.get(name) {
                return convert(StoredArray::Memory(array));
            }
            let mut archive = self.archive.lock().unwrap_or_else(PoisonError::into_inner);
            let mut member = archive.by_name(&format!("{name}.npy"))?;
            let stored_bytes = member.compressed_size().min(self.file_bytes);
            let bytes = member
                .size()
                .min(stored_bytes.saturating_mul(MAX_COMPRESSION_RATIO));
            convert(StoredArray::new(&mut member, bytes)?)
        };
        read().with_context(|| format!("{path}: array `{name}`"))
    }
}

/// Reads a numeric `.npy` file that must have `shape`, where `None` is any length.
pub fn read_npy(path: impl AsRef<Path>, shape: &[Option<usize>]) -> Result<Array> {
    let path = path.as_ref();
    let (mut file, bytes) = open_file(path)?;
    StoredArray::new(&mut file, bytes)
        .and_then(|array| array.read_floats(shape))
        .with_context(|| path.display().to_string())
}

/// Fails unless `actual` is `expected`, where `None` is any length, and returns it. If `expected` has
/// no `None`, the two may differ in axes of length 1, and `expected` is returned.
pub fn expect_shape(actual: &[usize], expected: &[Option<usize>]) -> Result<Vec<usize>> {
    let is_not_singleton = |len: &&usize| **len != 1;
    if let Some(expected) = expected.iter().copied().collect::<Option<Vec<_>>>()
        && actual
            .iter()
            .filter(is_not_singleton)
            .eq(expected.iter().filter(is_not_singleton))
    {
        return Ok(expected);
    }
    let matches_axis =
        |(&actual, axis): (&usize, &Option<usize>)| axis.is_none_or(|len| len == actual);
    let axes = expected
        .iter()
        .map(|axis| axis.map_or("any".into(), |len| len.to_string()));
    ensure!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(matches_axis),
        "found shape {actual:?}, expected [{}]",
        axes.collect::<Vec<_>>().join(", ")
    );
    Ok(actual.to_vec())
}

fn open_file(path: &Path) -> Result<(BufReader<File>, u64)> {
    File::open(path)
        .and_then(|file| Ok((file.metadata()?.len(), file)))
        .map(|(bytes, file)| (BufReader::new(file), bytes))
        .with_context(|| format!("cannot open {}", path.display()))
}
