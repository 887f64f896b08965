//! Writes a pack atomically.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use super::index::{Entry, Header, Index, build_preamble, is_pack_file};
use super::{PackKey, Provenance};

/// A file of samples is closed once it is this large.
const MAX_FILE_BYTES: u64 = 2 << 30;
const BUFFER_BYTES: usize = 4 << 20;

/// Temporary files, which are deleted unless [`finish`](Self::finish) succeeds. Their names are new, so a
/// running job can continue to read the pack that they replace.
pub(crate) struct PackWriter<'a> {
    directory: &'a Path,
    pack_key: &'a PackKey,
    index: BufWriter<NamedTempFile>,
    open_file: Option<(BufWriter<NamedTempFile>, u64)>,
    closed_files: Vec<(NamedTempFile, u64)>,
    sample_count: usize,
    max_file_bytes: u64,
}

impl<'a> PackWriter<'a> {
    pub fn new(directory: &'a Path, pack_key: &'a PackKey) -> Result<Self> {
        let index = create_temporary_file(directory, pack_key, ".partial")?;
        Ok(Self {
            directory,
            pack_key,
            index,
            open_file: None,
            closed_files: Vec::new(),
            sample_count: 0,
            max_file_bytes: MAX_FILE_BYTES,
        })
    }

    /// Adds the next sample.
    pub fn push(&mut self, record: &[u8]) -> Result<()> {
        let (file, len) = match &mut self.open_file {
            Some(open_file) => open_file,
            none => none.insert((
                create_temporary_file(self.directory, self.pack_key, ".samples")?,
                build_preamble().len() as u64,
            )),
        };
        let entry = Entry {
            file: self.closed_files.len().try_into()?,
            offset: (*len).try_into()?,
            len: record.len().try_into()?,
            checksum: Entry::compute_checksum(self.sample_count, record),
        };
        file.write_all(record)?;
        self.index.write_all(&entry.to_bytes())?;
        self.sample_count += 1;
        *len += record.len() as u64;
        if *len >= self.max_file_bytes {
            self.close_file()?;
        }
        Ok(())
    }

    /// Renames the index into place, deletes the files of replaced or interrupted packs, and returns the
    /// pack's size in bytes.
    pub fn finish(mut self, provenance: Provenance) -> Result<u64> {
        self.close_file()?;
        let format_name = |file: &NamedTempFile| {
            file.path()
                .file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        let header = Header {
            sample_count: self.sample_count,
            files: self
                .closed_files
                .iter()
                .map(|(file, len)| (format_name(file), *len))
                .collect(),
            settings: self.pack_key.settings.clone(),
            provenance,
        };
        self.index.write_all(&header.to_bytes()?)?;
        let index = flush_and_sync(self.index)?
            .persist(Index::build_path(self.directory, &self.pack_key.stem))?;
        for (file, _) in self.closed_files {
            file.keep()?;
        }
        #[cfg(unix)]
        File::open(self.directory)?.sync_all()?;

        let prefix = format!("{}.", self.pack_key.stem);
        for entry in fs::read_dir(self.directory)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let belongs_to_dataset = name.starts_with(&prefix)
                && (name.ends_with(".samples") || name.ends_with(".partial"));
            if belongs_to_dataset
                && header
                    .files
                    .iter()
                    .all(|(current_name, _)| *current_name != name)
                && is_pack_file(&entry.path()).unwrap_or(false)
            {
                fs::remove_file(entry.path())
                    .with_context(|| format!("cannot delete the old {name}"))?;
            }
        }
        Ok(index.metadata()?.len() + header.files.iter().map(|(_, len)| len).sum::<u64>())
    }

    fn close_file(&mut self) -> Result<()> {
        if let Some((file, len)) = self.open_file.take() {
            self.closed_files.push((flush_and_sync(file)?, len));
        }
        Ok(())
    }
}

fn create_temporary_file(
    directory: &Path,
    pack_key: &PackKey,
    suffix: &str,
) -> Result<BufWriter<NamedTempFile>> {
    // Opened here, because tempfile's default permissions allow only the owner to read.
    let file = tempfile::Builder::new()
        .prefix(&format!("{}.", pack_key.stem))
        .suffix(suffix)
        .make_in(directory, |path| File::create_new(path))?;
    let mut file = BufWriter::with_capacity(BUFFER_BYTES, file);
    file.write_all(&build_preamble())?;
    Ok(file)
}

fn flush_and_sync(file: BufWriter<NamedTempFile>) -> Result<NamedTempFile> {
    let file = file.into_inner().map_err(|error| error.into_error())?;
    file.as_file().sync_all()?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use baton_config::Size;

    use super::*;
    use crate::Source;
    use crate::pack::{Pack, Record};

    #[test]
    fn a_full_file_is_closed_and_a_new_one_is_opened() -> Result<()> {
        let directory = tempfile::tempdir()?;
        let pack_key = PackKey {
            stem: "TRAIN-T".into(),
            settings: Default::default(),
        };
        // Two records fill a file. Each iteration replaces the previous pack.
        for (sample_count, files) in [(7, 4), (4, 2), (5, 3)] {
            let mut writer = PackWriter::new(directory.path(), &pack_key)?;
            writer.max_file_bytes = 200;
            let format_name = |row: usize| format!("{row:100}");
            for row in 0..sample_count {
                writer.push(&Record::<u8>::write(
                    format_name(row),
                    Err(format!("cause {row}")),
                )?)?;
            }
            writer.finish(Provenance::default())?;
            assert_eq!(fs::read_dir(&directory)?.count(), 1 + files);

            let pack: &dyn Source<u8> = &Pack::open(directory.path(), &pack_key)?;
            assert_eq!(pack.len(), sample_count);
            for row in 0..sample_count {
                assert_eq!(pack.describe(row), format_name(row));
                let error = pack.load(row, Size::square(1)).err().unwrap();
                assert!(error.to_string().ends_with(&format!("cause {row}")));
            }
        }
        Ok(())
    }
}
