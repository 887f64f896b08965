//! CRC-32C checksums of byte ranges, which threads and ranks compute in parallel and then concatenate.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

/// The bytes that one thread reads sequentially.
const TASK_BYTES: u64 = 64 << 20;
/// Small enough to stay in a core's cache between the read and the checksum.
const READ_BYTES: u64 = 256 << 10;

/// The length and the CRC-32C of consecutive bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checksum {
    pub byte_count: u64,
    pub crc32c: u32,
}

impl Checksum {
    pub fn compute(bytes: &[u8]) -> Self {
        Self::default().append_bytes(bytes)
    }

    fn append_bytes(self, bytes: &[u8]) -> Self {
        Self {
            byte_count: self.byte_count + bytes.len() as u64,
            crc32c: crc32c::crc32c_append(self.crc32c, bytes),
        }
    }

    /// The checksum of the concatenation of `parts`.
    pub fn concatenate(parts: impl IntoIterator<Item = Self>) -> Self {
        let combine_checksums = |first: Self, second: Self| Self {
            byte_count: first.byte_count + second.byte_count,
            crc32c: crc32c::crc32c_combine(first.crc32c, second.crc32c, second.byte_count as usize),
        };
        parts
            .into_iter()
            .reduce(combine_checksums)
            .unwrap_or_default()
    }

    /// The checksum of part `index` of `file`, of `part_count` equal parts. The file is read, not
    /// mapped, so that a failing disk gives an error instead of SIGBUS.
    pub fn read_part(file: &File, index: usize, part_count: usize) -> io::Result<Self> {
        // An empty file is read too, so that one that cannot be read is an error.
        let byte_count = file.metadata()?.len().max(1);
        let [start, end] =
            [index, index + 1].map(|index| byte_count * index as u64 / part_count as u64);
        let task_starts: Vec<_> = (start..end).step_by(TASK_BYTES as usize).collect();
        let parts = (task_starts.into_par_iter())
            .map(|start| Self::read_range(file, start..end.min(start + TASK_BYTES)));
        parts.collect::<io::Result<Vec<_>>>().map(Self::concatenate)
    }

    /// Stops at the end of `file`.
    fn read_range(file: &File, mut range: Range<u64>) -> io::Result<Self> {
        let (mut checksum, mut buffer) = (Self::default(), vec![0; READ_BYTES as usize]);
        while !range.is_empty() {
            let buffer = &mut buffer[..READ_BYTES.min(range.end - range.start) as usize];
            match file.read_at(buffer, range.start) {
                Ok(0) => break,
                Ok(byte_count) => {
                    checksum = checksum.append_bytes(&buffer[..byte_count]);
                    range.start += byte_count as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(checksum)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_concatenate_to_the_checksum_of_the_file() {
        let mut rng = fastrand::Rng::with_seed(3);
        for byte_count in [0, 1, 5, 4096, 3 * READ_BYTES as usize + 7] {
            let (file, mut bytes) = (tempfile::tempfile().unwrap(), vec![0; byte_count]);
            rng.fill(&mut bytes);
            file.write_all_at(&bytes, 0).unwrap();
            let expected = Checksum {
                byte_count: byte_count as u64,
                crc32c: crc32c::crc32c(&bytes),
            };
            for part_count in 1..=7 {
                let read_part = |index| Checksum::read_part(&file, index, part_count).unwrap();
                assert_eq!(
                    Checksum::concatenate((0..part_count).map(read_part)),
                    expected
                );
            }
        }
    }
}
