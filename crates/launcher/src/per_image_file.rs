//! The JSON files of `baton predict` that map image paths to a value each.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_trainer::tools::JsonPath;
use serde::de::{DeserializeOwned, Deserializer, Error, MapAccess, Visitor};

/// A file that stores an `S` for each image, which converts to a `T`.
pub struct PerImageFormat<S, T> {
    /// The file's syntax, for error messages.
    pub example: &'static str,
    /// The advice for an image without an entry.
    pub missing_hint: &'static str,
    /// The advice for an image with two entries.
    pub duplicate_hint: &'static str,
    pub convert: fn(S) -> Result<T>,
}

type Entries<T> = HashMap<PathBuf, T>;

impl<S: DeserializeOwned, T: Clone> PerImageFormat<S, T> {
    /// The value of each of `image_paths` in `file`.
    pub fn read_values(&self, file: &Path, image_paths: &[PathBuf]) -> Result<Vec<T>> {
        (baton_data::text::read(file))
            .and_then(|text| self.parse_values(&text, image_paths))
            .with_context(|| file.display().to_string())
    }

    /// [`read_values`](Self::read_values) for the `text` of a file.
    pub fn parse_values(&self, text: &str, image_paths: &[PathBuf]) -> Result<Vec<T>> {
        let mut json = serde_json::Deserializer::from_str(text);
        let entries = (json.deserialize_map(self))
            .and_then(|entries| json.end().map(|()| entries))
            .with_context(|| format!("expected {}", self.example))?;
        get_required_entries(&entries, image_paths, self.missing_hint)
    }
}

/// For each image, the value of the entry that is the longest suffix of its path, if there is one.
pub fn find_entries<'a, T>(
    entries: &'a Entries<T>,
    image_paths: &[PathBuf],
) -> Result<Vec<Option<&'a T>>> {
    let mut matched_paths = HashMap::new();
    let find_value = |path: &PathBuf| {
        let absolute_path = normalize_path(&std::path::absolute(path)?);
        let components: Vec<_> = absolute_path.iter().collect();
        let Some((key, value)) = (0..components.len())
            .find_map(|first| entries.get_key_value(&PathBuf::from_iter(&components[first..])))
        else {
            return Ok(None);
        };
        if let Some(other_path) = matched_paths.insert(key, absolute_path.clone()) {
            ensure!(
                other_path == absolute_path,
                "the entry {key:?} matches both {other_path:?} and {absolute_path:?}; \
                 give each image an entry that includes its directory"
            );
        }
        Ok(Some(value))
    };
    image_paths.iter().map(find_value).collect()
}

/// Like [`find_entries`], but an image without an entry is an error that ends in `missing_hint`.
pub fn get_required_entries<T: Clone>(
    entries: &Entries<T>,
    image_paths: &[PathBuf],
    missing_hint: &str,
) -> Result<Vec<T>> {
    let require_entry = |(value, path): (Option<&T>, &PathBuf)| {
        (value.cloned())
            .with_context(|| format!("the file has no entry for {path:?}; {missing_hint}"))
    };
    let values = find_entries(entries, image_paths)?.into_iter();
    values.zip(image_paths).map(require_entry).collect()
}

/// Unlike `HashMap`'s visitor, this rejects duplicate keys.
impl<'de, S: DeserializeOwned, T> Visitor<'de> for &PerImageFormat<S, T> {
    type Value = Entries<T>;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut entries = HashMap::new();
        while let Some((JsonPath(name), stored)) = map.next_entry()? {
            let create_error = |cause: String| Error::custom(format!("{name:?}: {cause}"));
            let value = (self.convert)(stored).map_err(|error| create_error(error.to_string()))?;
            if entries.insert(normalize_path(&name), value).is_some() {
                return Err(create_error(format!(
                    "duplicate key; {}",
                    self.duplicate_hint
                )));
            }
        }
        Ok(entries)
    }
}

/// `path` with `/` for each backslash, for files written on Windows, and without `.` components.
pub fn normalize_path(path: &Path) -> PathBuf {
    let bytes: Vec<_> = (path.as_os_str().as_bytes().iter())
        .map(|&byte| if byte == b'\\' { b'/' } else { byte })
        .collect();
    let components = Path::new(OsStr::from_bytes(&bytes)).components();
    components
        .filter(|component| *component != Component::CurDir)
        .collect()
}
