//! The two containers of `torch.save`: a zip file since PyTorch 1.6, and a sequence of pickles before.

use std::collections::BTreeMap;
use std::io::Cursor;

use anyhow::{Context, Result, bail, ensure};
use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use super::{Storage, Storages, parse_element_type};
use crate::graph::Node;
use crate::reader::ByteReader;
use crate::{Pickle, unpickler};

const ZIP_SIGNATURE: &[u8] = b"PK\x03\x04";
/// The value of the legacy container's first pickle.
const MAGIC: u128 = 0x1950_a86a_20f9_469c_fc6c;
/// The maximum length of a storage key. PyTorch's keys are decimal numbers.
const MAX_KEY_BYTES: usize = 64;

/// Whether `bytes` start as a file of `torch.save` does.
pub fn is_checkpoint(bytes: &[u8]) -> bool {
    let is_magic = |first: Pickle| matches!(first.root().node(), &Node::Float(number) if number == MAGIC as f64);
    bytes.starts_with(ZIP_SIGNATURE)
        || is_tar(bytes)
        || Pickle::parse(&bytes[..bytes.len().min(64)]).is_ok_and(is_magic)
}

fn is_tar(bytes: &[u8]) -> bool {
    bytes.get(257..262) == Some(b"ustar")
}

impl<'a> Pickle<'a> {
    /// Parses a file of `torch.save`. A tensor's bytes are not touched until it is converted.
    pub fn parse_checkpoint(bytes: &'a [u8]) -> Result<Self> {
        ensure!(is_checkpoint(bytes), "not a file of torch.save");
        if bytes.starts_with(ZIP_SIGNATURE) {
            parse_zip_checkpoint(bytes)
        } else if is_tar(bytes) {
            bail!(
                "a tar archive; unpack it, or if it is in PyTorch's format of 2016, load and save it once with PyTorch"
            )
        } else {
            parse_legacy_checkpoint(&mut ByteReader::new(bytes))
        }
    }
}

fn parse_zip_checkpoint(bytes: &[u8]) -> Result<Pickle<'_>> {
    // With offset detection, the `zip` crate misreads archives whose name has 21 characters.
    let config = Config {
        archive_offset: ArchiveOffset::Known(0),
    };
    let mut archive = ZipArchive::with_config(config, Cursor::new(bytes))
        .context("invalid zip file; is it truncated?")?;
    let (mut storages, mut pickle) = (Storages::default(), None);
    for index in 0..archive.len() {
        let file = archive.by_index_raw(index)?;
        let read_member = || {
            ensure!(
                file.compression() == CompressionMethod::Stored,
                "its members are compressed, which torch.save never does"
            );
            let data = file
                .data_start()
                .and_then(|start| bytes.get(start as usize..)?.get(..file.size() as usize));
            Ok(Storage::new(
                data.context("a zip member extends past the end of the file")?,
                file.crc32(),
            ))
        };
        // All members are in one directory, named after the file's original name.
        let path: Vec<_> = file.name_raw().split(|&byte| byte == b'/').collect();
        match path[1..] {
            [b"data.pkl"] => pickle = Some(read_member()?.read()?),
            [b"data", key] => _ = storages.by_key.insert(key.into(), read_member()?),
            [b"byteorder"] => storages.big_endian = read_member()?.read()? == b"big",
            [b"constants.pkl"] => bail!("a TorchScript program; save its `state_dict()` instead"),
            _ => {}
        }
    }
    let pickle = pickle.context("a zip file without `data.pkl`, which torch.save always writes")?;
    Ok(Pickle {
        storages,
        ..Pickle::parse(pickle).context("data.pkl")?
    })
}

fn parse_legacy_checkpoint<'a>(reader: &mut ByteReader<'a>) -> Result<Pickle<'a>> {
    // Skip the magic number, the format version and the system information.
    for _ in 0..3 {
        unpickler::read_pickle(reader)?;
    }
    let (pickle, keys) = (
        unpickler::read_pickle(reader)?,
        unpickler::read_pickle(reader)?,
    );
    let values = (0..pickle.nodes.len()).map(|id| pickle.root().with_id(id as _));
    let references = values.filter_map(|value| value.as_storage_reference());
    let classes: BTreeMap<_, _> = references
        .filter(|(key, _)| key.len() <= MAX_KEY_BYTES)
        .collect();
    let mut storages = Storages::default();
    for key in keys.root().items()? {
        let entry = key
            .as_byte_string()
            .and_then(|key| classes.get_key_value(key));
        let (&key, &class) = entry.context("the file lists a storage that no tensor references")?;
        let len = reader
            .read_unsigned::<8>()?
            .saturating_mul(parse_element_type(class)?.size());
        storages
            .by_key
            .insert(key.into(), Storage::new(reader.read_bytes(len)?, 0));
    }
    Ok(Pickle { storages, ..pickle })
}
