//! Tar shards in webdataset's layout: adjacent members with the same key form a record.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::num::NonZeroU32;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bracoxide::{ExpansionError, expand_with, parser::parse, tokenizer::tokenize};
use serde::{Deserialize, Serialize};

/// The maximum number of shards in one pattern.
pub const MAX_SHARDS: usize = 1_000_000;
/// The maximum length of a pattern.
const MAX_PATTERN_BYTES: usize = 4096;
/// The maximum size of a member that is read.
pub const MAX_MEMBER_BYTES: u32 = 1 << 29;
const BLOCK_BYTES: u64 = 512;
/// The maximum zero padding after the last member. Writers usually add up to 11 KiB.
const MAX_PADDING_BYTES: u64 = 4 << 20;
/// The magic number of each compression format, and the command that decompresses it.
const COMPRESSIONS: [(&[u8], &str); 4] = [
    (b"\x1f\x8b", "gunzip"),
    (b"\xfd7zXZ", "unxz"),
    (b"\x28\xb5\x2f\xfd", "unzstd"),
    (b"BZh91AY&SY", "bunzip2"),
];

/// Expands a brace pattern such as `data/{000..312}.tar` or `{a,b}/0.tar` into paths.
pub fn expand_pattern(pattern: &str) -> Result<Vec<PathBuf>> {
    ensure!(
        pattern.len() <= MAX_PATTERN_BYTES,
        "a pattern is longer than {MAX_PATTERN_BYTES} bytes"
    );
    ensure!(
        !pattern.contains("://") && !pattern.starts_with("pipe:"),
        "{pattern:?} is not a file; shards are read with random access, so copy them to a disk or mount them"
    );
    let Some((start, braced)) = pattern.find('{').map(|brace| pattern.split_at(brace)) else {
        return Ok(vec![pattern.into()]);
    };
    let format_hint = || {
        format!("cannot expand {pattern:?}; braces hold a range, {{000..312}}, or a list, {{a,b}}")
    };
    let tree = parse(&tokenize(braced).with_context(format_hint)?).with_context(format_hint)?;
    // Bounds the expansion's work. Each name takes a few steps.
    let mut steps = 0..8 * MAX_SHARDS;
    let names = match expand_with(&tree, &mut || steps.next().is_none()) {
        Err(ExpansionError::Interrupted) => None,
        names => Some(names.with_context(format_hint)?),
    };
    let names = (names.filter(|names| names.len() <= MAX_SHARDS))
        .with_context(|| format!("{pattern:?} names more than {MAX_SHARDS} shards"))?;
    ensure!(
        !names.is_empty(),
        "{pattern:?} names no shard; a range counts upwards"
    );
    Ok(names
        .iter()
        .map(|name| format!("{start}{name}").into())
        .collect())
}

/// The location of a member in its shard. Shard indices store the fields in order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    /// The offset of its content.
    start: u64,
    /// The length of its headers, which directly precede the content.
    header_bytes: NonZeroU32,
    /// The length of its content.
    len: u32,
}

impl Member {
    /// Whether it is within [`MAX_MEMBER_BYTES`].
    pub fn is_within_size_limit(&self) -> bool {
        self.len <= MAX_MEMBER_BYTES
    }

    /// Reads the member's content.
    pub fn read(&self, shard: &File) -> Result<Vec<u8>> {
        ensure!(
            self.is_within_size_limit(),
            "it is over the limit of {} MiB",
            MAX_MEMBER_BYTES >> 20
        );
        read_at(shard, self.start, self.len)
    }

    /// Reads the member's path from its headers.
    pub fn read_name(&self, shard: &File) -> Result<String> {
        let header_bytes = self.header_bytes.get();
        let bytes = read_at(shard, self.start - u64::from(header_bytes), header_bytes)?;
        let mut archive = tar::Archive::new(&bytes[..]);
        let entry = archive.entries()?.next().context("it has no header")??;
        Ok(String::from_utf8_lossy(&entry.path_bytes()).into())
    }
}

fn read_at(file: &File, start: u64, len: u32) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    (file.read_exact_at(&mut bytes, start))
        .with_context(|| format!("cannot read {len} bytes at byte {start}"))?;
    Ok(bytes)
}

/// Opens a shard. An error includes `path`.
pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot open the shard {}", path.display()))
}

/// Reads each record's key and its members for `fields`, from the headers only. A field is a list of
/// lowercase extensions. A record that has none of the fields is skipped.
pub fn read_records<const FIELDS: usize>(
    shard: &File,
    fields: [&[&str]; FIELDS],
) -> Result<Vec<(String, [Option<Member>; FIELDS])>> {
    let (shard_bytes, mut reader) = (shard.metadata()?.len(), BufReader::new(shard));
    let first = reader.fill_buf()?;
    if let Some((_, tool)) = COMPRESSIONS
        .iter()
        .find(|(magic, _)| first.starts_with(magic))
    {
        bail!("it is compressed, and so cannot be read with random access; run {tool} on it");
    }
    let mut archive = tar::Archive::new(reader);
    let (mut records, mut end) = (Vec::new(), 0);
    let (mut last_key, mut extensions) = (String::new(), Vec::new());
    for entry in archive.entries_with_seek()? {
        let entry = entry
            .with_context(|| format!("it is truncated, corrupt or no tar file, at byte {end}"))?;
        let (start, len) = (entry.raw_file_position(), entry.size());
        let member = Member {
            start,
            header_bytes: (u32::try_from(start.saturating_sub(end))
                .ok()
                .and_then(|bytes| bytes.try_into().ok()))
            .with_context(|| format!("the headers at byte {end} are too long"))?,
            len: len.try_into().unwrap_or(u32::MAX),
        };
        // A sparse member occupies fewer bytes than its size.
        let stored_bytes = if entry.header().entry_type().is_gnu_sparse() {
            entry.header().entry_size()?
        } else {
            len
        };
        end = start.saturating_add(stored_bytes.min(shard_bytes).next_multiple_of(BLOCK_BYTES));

        let path = entry.path_bytes();
        let path = String::from_utf8_lossy(&path);
        let Some((key, extension)) =
            split_member_path(&path).filter(|_| entry.header().entry_type().is_file())
        else {
            continue;
        };
        let matches_extension = |known: &&str| known.eq_ignore_ascii_case(extension);
        let Some(field) = fields
            .iter()
            .position(|extensions| extensions.iter().any(matches_extension))
        else {
            continue;
        };
        // A repeated member name starts a new record.
        if key != last_key || extensions.iter().any(|seen| seen == extension) {
            extensions.clear();
            key.clone_into(&mut last_key);
            records.push((key.to_owned(), [None; FIELDS]));
        }
        extensions.push(extension.to_owned());
        if let Some((_, record)) = records.last_mut() {
            record[field].get_or_insert(member);
        }
    }
    check_padding(shard, end, shard_bytes)?;
    Ok(records)
}

/// A block of zeros ends a tar file, so records after it would be dropped silently.
fn check_padding(shard: &File, end: u64, shard_bytes: u64) -> Result<()> {
    ensure!(
        end + BLOCK_BYTES <= shard_bytes,
        "it is truncated: it has {shard_bytes} bytes, and needs at least {}",
        end + BLOCK_BYTES
    );
    let padding = shard_bytes - end;
    ensure!(
        padding <= MAX_PADDING_BYTES
            && (read_at(shard, end, padding as u32)?.iter()).all(|&byte| byte == 0),
        "its members stop at byte {end} of {shard_bytes}: it was not copied completely, or is tar files \
         joined by `cat`, which must be given one by one"
    );
    Ok(())
}

/// Splits a member's path into key and extension, at the first dot of the file name. Returns `None` for
/// hidden files and webdataset's `__name__` directories.
fn split_member_path(path: &str) -> Option<(&str, &str)> {
    let top_directory = path.split('/').next()?;
    let name = path.rsplit('/').next()?;
    let (stem, extension) = name.split_once('.')?;
    let is_skipped =
        stem.is_empty() || (top_directory.starts_with("__") && top_directory.ends_with("__"));
    (!is_skipped).then(|| (&path[..path.len() - extension.len() - 1], extension))
}
