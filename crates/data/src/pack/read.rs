//! A pack as a source of samples.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use baton_config::Size;
use memmap2::Mmap;
use rayon::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::index::{Entry, Index, is_pack_file, map_pack_file};
use super::{PackKey, Provenance, REPACK_HINT, Record};
use crate::{Image, Source};

pub(crate) struct Pack {
    index: Index,
    files: Vec<(PathBuf, Mmap)>,
}

impl Pack {
    /// Reads only the index's header, so the time does not grow with the number of samples.
    pub fn open(directory: &Path, pack_key: &PackKey) -> Result<Self> {
        let index = Index::open(directory, &pack_key.stem)?;
        pack_key
            .check(&index.header.settings)
            .with_context(|| format!("cannot use {:?}", index.path))?;
        Self::from_index(directory, index)
    }

    /// The valid pack, if any, that a new one of `pack_key` and `provenance` would replace. Fails if it
    /// would replace a pack of other data, or a file that is not a pack.
    pub fn open_replaceable(
        directory: &Path,
        pack_key: &PackKey,
        provenance: &Provenance,
    ) -> Result<Option<Self>> {
        let (path, hint) = (
            Index::build_path(directory, &pack_key.stem),
            pack_key.format_replace_hint(directory),
        );
        if !path.try_exists()? {
            return Ok(None);
        }
        ensure!(
            is_pack_file(&path)?,
            "an existing file is not a pack of this version; {hint}"
        );
        let Ok(index) = Index::open(directory, &pack_key.stem) else {
            return Ok(None);
        };
        let (old_settings, old_provenance) = (&index.header.settings, &index.header.provenance);
        let has_same_digest = provenance.has_same_digest(old_provenance);
        let has_same_location = match (&provenance.location, &old_provenance.location) {
            (Some(location), Some(old_location)) => location == old_location,
            _ => pack_key.has_same_data_paths(old_settings),
        };
        ensure!(
            pack_key.has_same_task(old_settings) && (has_same_digest || has_same_location),
            "the existing pack holds another dataset of the same name{}; {hint}",
            (old_provenance.location.as_ref())
                .map_or(String::new(), |path| format!(", from {path:?}"))
        );
        Ok(Self::from_index(directory, index).ok())
    }

    fn from_index(directory: &Path, index: Index) -> Result<Self> {
        let open = |(name, len): &(String, u64)| {
            let path = directory.join(name);
            let bytes = map_pack_file(&path)?;
            ensure!(
                bytes.len() as u64 == *len,
                "{path:?} has {} bytes, and {len} were written; copy it again, or {REPACK_HINT}",
                bytes.len()
            );
            Ok((path, bytes))
        };
        let files = index.header.files.iter().map(open).collect::<Result<_>>()?;
        Ok(Self { index, files })
    }

    pub fn get_index_path(&self) -> &Path {
        &self.index.path
    }

    pub fn get_provenance(&self) -> &Provenance {
        &self.index.header.provenance
    }

    /// Fails if the pack was made from files under other paths than those of `pack_key`.
    pub fn check_paths(&self, pack_key: &PackKey) -> Result<()> {
        (pack_key.check_paths(&self.index.header.settings))
            .with_context(|| format!("cannot use {:?}", self.index.path))
    }

    pub fn has_same_sample_limit(&self, pack_key: &PackKey) -> bool {
        pack_key.has_same_sample_limit(&self.index.header.settings)
    }

    /// Reads all records, whose labels have the type `L`.
    pub fn count_readable_samples<L: Serialize + DeserializeOwned>(&self) -> usize {
        let is_readable = |&row: &usize| self.read_record(row).and_then(Record::<L>::read).is_ok();
        (0..self.index.header.sample_count)
            .into_par_iter()
            .filter(is_readable)
            .count()
    }

    fn read_record(&self, row: usize) -> Result<&[u8]> {
        let Entry {
            file,
            offset,
            len,
            checksum,
        } = self.index.get_entry(row);
        let (offset, len) = (offset as usize, len as usize);
        let location = self
            .files
            .get(file as usize)
            .filter(|(_, bytes)| offset + len <= bytes.len());
        let (path, bytes) = location
            .with_context(|| format!("{:?} is corrupt at sample {row}", self.index.path))?;
        // Requests one read for the entire record instead of one per page. The kernel may ignore it.
        #[cfg(unix)]
        let _ = bytes.advise_range(memmap2::Advice::WillNeed, offset, len);
        let record = &bytes[offset..][..len];
        ensure!(
            Entry::compute_checksum(row, record) == checksum,
            "{path:?} or its index is corrupt: sample {row} fails its checksum"
        );
        Ok(record)
    }
}

impl<L: Serialize + DeserializeOwned> Source<L> for Pack {
    fn len(&self) -> usize {
        self.index.header.sample_count
    }

    fn load(&self, index: usize, _size: Size) -> Result<(Image<'_>, L)> {
        Record::read(self.read_record(index)?)
    }

    fn describe(&self, index: usize) -> String {
        let description = self
            .read_record(index)
            .and_then(Record::<L>::read_description);
        description.unwrap_or_else(|_| format!("sample {index} of its pack"))
    }

    fn compute_digest(&self) -> Option<String> {
        self.get_provenance().digest.clone()
    }

    fn summarize_labels(&self) -> Option<serde_json::Value> {
        self.get_provenance().label_summary.clone()
    }
}
