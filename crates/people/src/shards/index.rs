//! The index of a shard's samples, and its cache file.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::filters::Filters;
use super::record;
use crate::label_rules::LabelKinds;
use baton_data::Digester;
use baton_data::tar::{self, Member};
use log::warn;

/// Increment it when the layout or the meaning of [`ShardIndex`] changes.
const FORMAT_VERSION: u32 = 3;

/// One sample.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Entry {
    pub image: Option<Member>,
    pub labels: Option<Member>,
    /// The index in the record's list of people.
    pub person_index: u32,
}

/// The samples of one shard.
#[derive(Serialize, Deserialize)]
pub struct ShardIndex {
    pub entries: Vec<Entry>,
    /// The digest of all records' keys and labels.
    pub digest: String,
    /// The labels of the people that pass the filters, before any label is suppressed.
    pub label_kinds: LabelKinds,
}

/// Reads a shard's headers and labels, and none of its images.
pub fn build(path: &Path, filters: &Filters) -> Result<ShardIndex> {
    let (file, mut entries) = (tar::open(path)?, Vec::new());
    let describe_shard = || format!("the shard {}", path.display());
    let records = tar::read_records(&file, [&["jpg", "jpeg", "png"], &["data.pyd"]])
        .with_context(describe_shard)?;
    let mut label_kinds = LabelKinds::default();
    let mut digester = Digester::new("shard");
    for (key, [image, labels]) in records {
        // An I/O error says nothing about the record, so it must not be cached as the record's error.
        let readable = labels.filter(|labels| labels.is_within_size_limit());
        let bytes = readable
            .map(|labels| labels.read(&file))
            .transpose()
            .with_context(describe_shard)?;
        digester
            .add_bytes(key)
            .add_bytes(bytes.as_deref().unwrap_or_default());
        // A record that cannot be parsed counts as one sample, which reports the error when it is loaded.
        let fitted_people =
            bytes.and_then(|bytes| record::parse_people(&bytes, filters.skeleton).ok());
        let mut passes_filters = |fitted: Option<record::FittedPerson>| {
            let Some(fitted) = fitted else {
                label_kinds.has_keypoints = true;
                return true;
            };
            let kinds = LabelKinds::from_person(&fitted.person);
            filters
                .apply(fitted)
                .inspect(|_| label_kinds.merge(kinds))
                .is_some()
        };
        let is_included = match fitted_people {
            Some(fitted_people) => fitted_people
                .into_iter()
                .map(|fitted| passes_filters(fitted.ok()))
                .collect(),
            None => vec![passes_filters(None)],
        };
        let people = (0..)
            .zip(is_included)
            .filter(|(_, is_included)| *is_included);
        entries.extend(people.map(|(person_index, _)| Entry {
            image,
            labels,
            person_index,
        }));
    }
    Ok(ShardIndex {
        entries,
        digest: digester.finish(),
        label_kinds,
    })
}

/// The cache file of one shard's index, for one set of filters.
pub struct IndexCache {
    file: Option<PathBuf>,
    /// Everything that the index depends on.
    cache_key: String,
}

impl IndexCache {
    /// Fails if `shard` does not exist. `filter_key` identifies the filters.
    pub fn for_shard(shard: &Path, directory: Option<&Path>, filter_key: &str) -> Result<Self> {
        let [path, version] = read_file_identity(shard)
            .with_context(|| format!("cannot open the shard {}", shard.display()))?;
        // The file name omits the shard's version, so a rewritten shard replaces its old cache file.
        let mut hasher = DefaultHasher::new();
        (&path, filter_key).hash(&mut hasher);
        Ok(Self {
            file: directory.map(|directory| directory.join(format!("{:016x}", hasher.finish()))),
            cache_key: format!("{FORMAT_VERSION} {path} {version} {filter_key}"),
        })
    }

    /// Returns the cached index if it is valid and current. Otherwise calls `build` and caches the result.
    pub fn read_or_build(&self, build: impl FnOnce() -> Result<ShardIndex>) -> Result<ShardIndex> {
        let mut index = match self.read() {
            Some(index) => index,
            None => build().inspect(|index| {
                if let Err(error) = self.write(index) {
                    static WARNING: Once = Once::new();
                    WARNING.call_once(|| {
                        warn!(
                            "every run will index the shards again: {error:#}; set \
                             XDG_CACHE_HOME to a directory that can be written"
                        )
                    });
                }
            })?,
        };
        index.entries.shrink_to_fit();
        Ok(index)
    }

    fn read(&self) -> Option<ShardIndex> {
        let bytes = fs::read(self.file.as_ref()?).ok()?;
        let (checksum, content) = bytes.split_first_chunk()?;
        let content = (crc32c::crc32c(content).to_le_bytes() == *checksum).then_some(content)?;
        let (cache_key, index): (&str, _) = postcard::from_bytes(content).ok()?;
        (cache_key == self.cache_key).then_some(index)
    }

    fn write(&self, index: &ShardIndex) -> Result<()> {
        let path = self.file.as_ref().context("there is no cache directory")?;
        let content = postcard::to_vec(&(&self.cache_key, index))?;
        let write = || {
            let directory = path.parent().unwrap_or(path);
            fs::create_dir_all(directory)?;
            let mut file = NamedTempFile::new_in(directory)?;
            file.write_all(&crc32c::crc32c(&content).to_le_bytes())?;
            file.write_all(&content)?;
            file.persist(path)?;
            anyhow::Ok(())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A file's absolute path, and its size and modification time.
pub fn read_file_identity(path: &Path) -> Result<[String; 2]> {
    let metadata = fs::metadata(path)?;
    Ok([
        format!("{:?}", std::path::absolute(path)?),
        format!("{} {:?}", metadata.len(), metadata.modified()?),
    ])
}
