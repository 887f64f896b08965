//! One array in NumPy's format: a header, and then the elements.

use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use baton_pickle::{Array as ArrayView, ElementType};
use npyz::{DType, Endianness, NpyHeader, TypeChar, TypeStr};

use super::objects::ObjectArray;
use super::{Array, expect_shape};

/// NumPy itself rejects headers of more than 10,000 bytes.
const MAX_HEADER_BYTES: usize = 1 << 16;
/// These limits reject a small archive of highly compressible arrays from its headers. An element counts as
/// at least an `f32`.
const MAX_ARRAY_BYTES: usize = 16 << 30;
const MAX_STRING_COUNT: usize = 100_000_000;
const MAX_STRING_BYTES: usize = 1 << 16;
const CHUNK_BYTES: usize = 1 << 16;
const UNSUPPORTED_DTYPE_MESSAGE: &str =
    "its dtype is structured, which is not supported, or its header is corrupt";

/// Returns the header and its length in bytes.
fn read_header(reader: &mut dyn Read) -> Result<(NpyHeader, usize)> {
    const HEADER_ERROR: &str = "cannot read an npy header";
    let mut bytes = vec![0; 12];
    reader.read_exact(&mut bytes).context(HEADER_ERROR)?;
    let (start, len) = match bytes.strip_prefix(b"\x93NUMPY") {
        Some(&[1, _, a, b, ..]) => (10, u16::from_le_bytes([a, b]).into()),
        Some(&[2 | 3, _, a, b, c, d]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => bail!("not an npy array"),
    };
    ensure!(
        (2..=MAX_HEADER_BYTES).contains(&len),
        "the header declares a length of {len} bytes"
    );
    bytes.resize(start + len, 0);
    reader.read_exact(&mut bytes[12..]).context(HEADER_ERROR)?;

    // The header of an unstructured dtype is a dict with one tuple. The parser's time doubles with each level of nesting.
    let text = &mut bytes[start..];
    let brackets = text.iter().filter(|byte| b"{[(".contains(byte));
    ensure!(brackets.count() <= 2, UNSUPPORTED_DTYPE_MESSAGE);
    // Python 2 on Windows writes a shape as `(3L, 4L)`.
    for long_suffix in text.iter_mut().filter(|byte| **byte == b'L') {
        *long_suffix = b' ';
    }
    let header = NpyHeader::from_reader(&bytes[..]).context("not an npy array")?;
    Ok((header, bytes.len()))
}

/// An array whose header has been read.
pub(super) enum StoredArray<'a> {
    Raw(RawArray<'a>),
    Objects(ObjectArray<'a>),
    Memory(&'a super::MemoryArray),
}

impl<'a> StoredArray<'a> {
    /// `bytes` is an upper bound on the length of `reader`.
    pub fn new(reader: &'a mut dyn Read, bytes: u64) -> Result<Self> {
        let (header, header_bytes) = read_header(reader)?;
        if header.uses_pickled_array() {
            let outer_shape = header.shape().iter().map(|&axis| axis as usize).collect();
            return Ok(Self::Objects(ObjectArray {
                reader,
                outer_shape,
            }));
        }
        RawArray::new(reader, &header, bytes.saturating_sub(header_bytes as u64)).map(Self::Raw)
    }

    pub fn read_shape(self) -> Result<Vec<usize>> {
        match self {
            Self::Raw(array) => Ok(array.shape),
            Self::Objects(array) => array.read_shape(),
            Self::Memory(array) => Ok(array.get_shape()),
        }
    }

    pub fn read_floats(self, shape: &[Option<usize>]) -> Result<Array> {
        match self {
            Self::Raw(array) => array.read_floats(shape),
            Self::Objects(array) => array.read_floats(shape),
            Self::Memory(array) => array.read_floats(shape),
        }
    }

    pub fn read_strings(self, visit: impl FnMut(&str)) -> Result<()> {
        match self {
            Self::Raw(array) => array.read_strings(visit),
            Self::Objects(array) => array.read_strings(visit),
            Self::Memory(array) => array.read_strings(visit),
        }
    }
}

/// An array whose header has been checked and whose elements are still to be read.
pub(super) struct RawArray<'a> {
    reader: &'a mut dyn Read,
    dtype: TypeStr,
    shape: Vec<usize>,
    fortran_order: bool,
    len: usize,
    item_bytes: usize,
}

impl<'a> RawArray<'a> {
    /// `data_bytes` is an upper bound on the remaining length of `reader`.
    fn new(reader: &'a mut dyn Read, header: &NpyHeader, data_bytes: u64) -> Result<Self> {
        let DType::Plain(dtype) = header.dtype() else {
            bail!(UNSUPPORTED_DTYPE_MESSAGE);
        };
        let item_bytes = dtype.num_bytes().context("the dtype is too large")?;
        let shape: Vec<usize> = header.shape().iter().map(|&axis| axis as usize).collect();
        let len = shape
            .iter()
            .try_fold(1usize, |len, &axis| len.checked_mul(axis))
            .filter(|len| len.saturating_mul(item_bytes.max(4)) <= MAX_ARRAY_BYTES)
            .with_context(|| {
                format!(
                    "shape {shape:?} of {dtype} is over the limit of {} GiB",
                    MAX_ARRAY_BYTES >> 30
                )
            })?;
        ensure!(
            (len * item_bytes.max(1)) as u64 <= data_bytes,
            "the header declares shape {shape:?} of {dtype}, but only {data_bytes} bytes follow"
        );
        let fortran_order = header.order() == npyz::Order::Fortran;
        Ok(Self {
            reader,
            dtype,
            shape,
            fortran_order,
            len,
            item_bytes,
        })
    }

    /// Reads chunks of complete elements, so that a float64 array is never in memory at its full size.
    fn for_each_chunk(&mut self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut remaining_bytes = self.len * self.item_bytes;
        let mut buffer = vec![
            0;
            CHUNK_BYTES
                .next_multiple_of(self.item_bytes)
                .min(remaining_bytes)
        ];
        while remaining_bytes > 0 {
            buffer.truncate(remaining_bytes);
            self.reader
                .read_exact(&mut buffer)
                .context("the data is corrupt")?;
            remaining_bytes -= buffer.len();
            visit(&buffer)?;
        }
        // A zip member's checksum is verified by the read that finds its end.
        std::io::copy(self.reader, &mut std::io::sink()).context("the data is corrupt")?;
        Ok(())
    }

    fn read_floats(mut self, shape: &[Option<usize>]) -> Result<Array> {
        let shape = expect_shape(&self.shape, shape)?;
        let dtype = self.dtype.to_string();
        // The first character is the byte order.
        let element = ElementType::from_numpy_code(&dtype.as_bytes()[1..]).with_context(|| {
            format!("found dtype {dtype}, expected real numbers of up to 64 bits or booleans")
        })?;
        let mut values = Vec::new();
        values
            .try_reserve_exact(self.len)
            .with_context(|| format!("shape {:?} does not fit in memory", self.shape))?;
        let (big_endian, item_bytes) =
            (self.dtype.endianness() == Endianness::Big, self.item_bytes);
        self.for_each_chunk(|bytes| {
            let chunk = ArrayView::new(element, vec![bytes.len() / item_bytes], bytes)?;
            values.extend(chunk.with_byte_order(big_endian).to_f32_vec());
            Ok(())
        })?;
        if self.fortran_order {
            let bytes: &[u8] = bytemuck::cast_slice(&values);
            values = ArrayView::from_column_major(ElementType::F32, self.shape.clone(), bytes)?
                .to_f32_vec();
        }
        Ok(Array { shape, values })
    }

    fn read_strings(mut self, mut visit: impl FnMut(&str)) -> Result<()> {
        expect_shape(&self.shape, &[self.shape.first().copied()])?;
        let code_point = match (self.dtype.type_char(), self.dtype.endianness()) {
            (TypeChar::ByteStr, _) => None,
            (TypeChar::UnicodeStr, Endianness::Big) => Some(u32::from_be_bytes as fn(_) -> _),
            (TypeChar::UnicodeStr, _) => Some(u32::from_le_bytes as fn(_) -> _),
            _ => bail!("found dtype {}, expected strings", self.dtype),
        };
        let item_bytes = self.item_bytes;
        ensure!(item_bytes > 0, "its strings have no length");
        ensure!(
            self.len <= MAX_STRING_COUNT && item_bytes <= MAX_STRING_BYTES,
            "it has {} strings of {item_bytes} bytes; the limits are {MAX_STRING_COUNT} and {MAX_STRING_BYTES}",
            self.len
        );
        let (mut row, mut text) = (0, String::new());
        self.for_each_chunk(|bytes| {
            for item in bytes.chunks_exact(item_bytes) {
                let invalid = || anyhow!("row {row} is not valid Unicode");
                text.clear();
                if let Some(code_point) = code_point {
                    for &unit in item.as_chunks().0 {
                        text.push(char::from_u32(code_point(unit)).ok_or_else(invalid)?);
                    }
                } else {
                    text.push_str(str::from_utf8(item).map_err(|_| invalid())?);
                }
                visit(text.trim_end_matches('\0'));
                row += 1;
            }
            Ok(())
        })
    }
}
