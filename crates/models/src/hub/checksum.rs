//! Verifies a file against its ETag, which is a hash of its content.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};

use anyhow::{Result, ensure};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::is_hexadecimal;

const BUFFER_BYTES: usize = 1 << 20;

/// A downloaded file differs from the hub's file.
#[derive(Debug)]
pub struct ChecksumError(String);

impl fmt::Display for ChecksumError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the download is corrupt: {}", self.0)
    }
}

impl std::error::Error for ChecksumError {}

fn compute_hash(mut hasher: impl Digest, mut file: &File) -> io::Result<String> {
    file.rewind()?;
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hasher.update(bytes);
        let byte_count = bytes.len();
        reader.consume(byte_count);
    }
    let hash = hasher.finalize();
    Ok(hash.iter().map(|byte| format!("{byte:02x}")).collect())
}

/// `etag` is the SHA-256 of a large file, and Git's object id of a small one. A mirror may use other
/// ETags, which leaves `expected_size` as the only check.
pub fn verify_file(file: &File, etag: &str, expected_size: Option<u64>) -> Result<()> {
    let size = file.metadata()?.len();
    let expected_size = expected_size.unwrap_or(size);
    ensure!(
        size == expected_size,
        ChecksumError(format!("it has {size} bytes, expected {expected_size}"))
    );
    let hash = if is_hexadecimal(etag, 64) {
        compute_hash(Sha256::new(), file)?
    } else if is_hexadecimal(etag, 40) {
        compute_hash(Sha1::new_with_prefix(format!("blob {size}\0")), file)?
    } else {
        return Ok(());
    };
    ensure!(
        hash == etag,
        ChecksumError(format!("its checksum is {hash}, expected {etag}"))
    );
    Ok(())
}
