//! A pack's index: the location of each record, and the settings that the pack was written with.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use serde::{Deserialize, Serialize};

use super::settings::Settings;
use super::{Provenance, REPACK_HINT};

const MAGIC: [u8; 8] = *b"BATONPAK";
/// Increment it when the file layout or the fields of a task's label change.
const VERSION: u32 = 1;
const PREAMBLE_BYTES: usize = MAGIC.len() + 4;
const ENTRY_BYTES: usize = 16;

/// The first bytes of every file of a pack.
pub(super) fn build_preamble() -> Vec<u8> {
    [&MAGIC[..], &VERSION.to_le_bytes()].concat()
}

/// Whether the file starts with this version's preamble. A killed writer may leave an empty file.
pub(super) fn is_pack_file(path: &Path) -> Result<bool> {
    let mut start = Vec::new();
    File::open(path)
        .and_then(|file| file.take(PREAMBLE_BYTES as u64).read_to_end(&mut start))
        .with_context(|| format!("cannot read {path:?}"))?;
    Ok(build_preamble().starts_with(&start))
}

/// The JSON metadata at the end of the index. The field names are stored.
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    #[serde(rename = "samples")]
    pub sample_count: usize,
    /// The name and length of each file of samples.
    pub files: Vec<(String, u64)>,
    pub settings: Settings,
    #[serde(flatten)]
    pub provenance: Provenance,
}

impl Header {
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        let (len, checksum) = (u32::try_from(json.len())?, crc32c::crc32c(&json));
        Ok([&json[..], &len.to_le_bytes(), &checksum.to_le_bytes()].concat())
    }

    fn read(index: &[u8]) -> Option<Self> {
        let (rest, checksum) = index.split_last_chunk()?;
        let (rest, len) = rest.split_last_chunk()?;
        let (entries, json) =
            rest.split_at(rest.len().checked_sub(u32::from_le_bytes(*len) as usize)?);
        (crc32c::crc32c(json) == u32::from_le_bytes(*checksum)).then_some(())?;
        let header: Self = serde_json::from_slice(json).ok()?;
        (entries.len().checked_sub(PREAMBLE_BYTES) == header.sample_count.checked_mul(ENTRY_BYTES))
            .then_some(header)
    }
}

/// The location of a sample's record.
pub(super) struct Entry {
    pub file: u32,
    pub offset: u32,
    pub len: u32,
    pub checksum: u32,
}

impl Entry {
    /// The checksum covers `row`, so that it also fails for an entry that points to another record.
    pub fn compute_checksum(row: usize, record: &[u8]) -> u32 {
        crc32c::crc32c_append(crc32c::crc32c(&(row as u64).to_le_bytes()), record)
    }

    pub fn to_bytes(&self) -> [u8; ENTRY_BYTES] {
        bytemuck::cast([self.file, self.offset, self.len, self.checksum].map(u32::to_le))
    }
}

pub(super) struct Index {
    pub path: PathBuf,
    pub header: Header,
    bytes: Mmap,
}

impl Index {
    pub fn build_path(directory: &Path, stem: &str) -> PathBuf {
        directory.join(format!("{stem}.index"))
    }

    pub fn open(directory: &Path, stem: &str) -> Result<Self> {
        let path = Self::build_path(directory, stem);
        let bytes = map_pack_file(&path)?;
        let header = Header::read(&bytes)
            .with_context(|| format!("{path:?} is corrupt or truncated; {REPACK_HINT}"))?;
        Ok(Self {
            path,
            header,
            bytes,
        })
    }

    pub fn get_entry(&self, row: usize) -> Entry {
        let bytes = &self.bytes[PREAMBLE_BYTES + row * ENTRY_BYTES..][..ENTRY_BYTES];
        let [file, offset, len, checksum] =
            bytemuck::pod_read_unaligned::<[u32; 4]>(bytes).map(u32::from_le);
        Entry {
            file,
            offset,
            len,
            checksum,
        }
    }
}

/// Memory-maps a file of a pack, and checks its magic number and version.
#[allow(unsafe_code)]
pub(super) fn map_pack_file(path: &Path) -> Result<Mmap> {
    // SAFETY: a pack's files are never changed once they have their names; packing again makes new ones.
    let bytes = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    let bytes =
        bytes.map_err(|error| anyhow::anyhow!("cannot read {path:?}: {error}; {REPACK_HINT}"))?;
    let version = bytes
        .strip_prefix(&MAGIC)
        .and_then(|rest| rest.first_chunk());
    let version = u32::from_le_bytes(
        *version.with_context(|| format!("{path:?} is not part of a pack; {REPACK_HINT}"))?,
    );
    ensure!(
        version == VERSION,
        "{path:?} is a pack of version {version}, and this Baton reads version {VERSION}; {REPACK_HINT}"
    );
    Ok(bytes)
}
