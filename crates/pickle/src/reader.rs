//! Reads the operands of pickle instructions: binary fields, and the text encodings of protocol 0.

use std::borrow::Cow;
use std::str::FromStr;

use anyhow::{Context, Result, bail};

use crate::graph::Node;

const UNEXPECTED_END: &str = "unexpected end of data";

/// A cursor over a byte slice.
pub(crate) struct ByteReader<'a> {
    remaining: &'a [u8],
    len: usize,
}

impl<'a> ByteReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self {
            remaining: bytes,
            len: bytes.len(),
        }
    }

    pub fn offset(&self) -> usize {
        self.len - self.remaining.len()
    }

    pub fn read_bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.remaining.split_off(..len).context(UNEXPECTED_END)
    }

    pub fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, remaining) = self.remaining.split_first_chunk().context(UNEXPECTED_END)?;
        self.remaining = remaining;
        Ok(*first)
    }

    /// An unsigned little-endian number of `N` bytes.
    pub fn read_unsigned<const N: usize>(&mut self) -> Result<usize> {
        let mut padded = [0; 8];
        padded[..N].copy_from_slice(&self.read_array::<N>()?);
        Ok(u64::from_le_bytes(padded).try_into()?)
    }

    /// A byte string with an `N`-byte length prefix.
    pub fn read_length_prefixed<const N: usize>(&mut self) -> Result<&'a [u8]> {
        let len = self.read_unsigned::<N>()?;
        self.read_bytes(len)
    }

    pub fn read_line(&mut self) -> Result<&'a [u8]> {
        let len = self.remaining.iter().position(|&byte| byte == b'\n');
        let len = len.context(UNEXPECTED_END)?;
        Ok(&self.read_bytes(len + 1)?[..len])
    }

    /// A line without trailing whitespace, such as the `\r` of a CRLF line ending.
    pub fn read_trimmed_line(&mut self) -> Result<&'a [u8]> {
        Ok(self.read_line()?.trim_ascii_end())
    }
}

/// A decimal number. Python 2 ends its long integers with `L`.
pub(crate) fn parse_decimal<T: FromStr>(text: &[u8]) -> Result<T> {
    let digits = str::from_utf8(text.strip_suffix(b"L").unwrap_or(text)).ok();
    digits
        .and_then(|digits| digits.parse().ok())
        .context("expected a number")
}

/// An integer of any length, in little-endian two's complement.
pub(crate) fn parse_long(bytes: &[u8]) -> Node<'static> {
    let Some((&high_byte, low_bytes)) = bytes.split_last() else {
        return Node::Int(0);
    };
    let low_bytes = low_bytes.iter().rev();
    if bytes.len() <= 8 {
        Node::Int(low_bytes.fold(i64::from(high_byte as i8), |sum, &byte| {
            sum << 8 | i64::from(byte)
        }))
    } else {
        Node::Float(low_bytes.fold(f64::from(high_byte as i8), |sum, &byte| {
            sum * 256.0 + f64::from(byte)
        }))
    }
}

fn read_hex(reader: &mut ByteReader, digit_count: usize) -> Result<u32> {
    let append_digit = |sum: u32, &byte: &u8| Some(sum << 4 | char::from(byte).to_digit(16)?);
    reader
        .read_bytes(digit_count)?
        .iter()
        .try_fold(0, append_digit)
        .context("invalid escape sequence in a string")
}

/// The bytes of a Python 2 string as `repr` writes it, quotes included.
pub(crate) fn unquote_string(text: &[u8]) -> Result<Cow<'_, [u8]>> {
    let ([b'\'', contents @ .., b'\''] | [b'"', contents @ .., b'"']) = text else {
        bail!("expected a string in quotes");
    };
    if !contents.contains(&b'\\') {
        return Ok(contents.into());
    }
    let (mut reader, mut bytes) = (ByteReader::new(contents), Vec::new());
    while let Some(&byte) = reader.remaining.split_off_first() {
        bytes.push(match byte {
            b'\\' => match reader.read_array()? {
                [b'x'] => read_hex(&mut reader, 2)? as u8,
                [b'n'] => b'\n',
                [b'r'] => b'\r',
                [b't'] => b'\t',
                [literal @ (b'\\' | b'\'' | b'"')] => literal,
                _ => bail!("invalid escape sequence in a string"),
            },
            literal => literal,
        });
    }
    Ok(bytes.into())
}

/// The UTF-8 of text in Python's `raw-unicode-escape`: Latin-1, with `\u` for all else.
pub(crate) fn unescape_unicode(line: &[u8]) -> Result<Vec<u8>> {
    let (mut reader, mut text) = (ByteReader::new(line), String::new());
    while let Some(&byte) = reader.remaining.split_off_first() {
        let code = match (byte, reader.remaining.first()) {
            (b'\\', Some(&letter @ (b'u' | b'U'))) => {
                reader.read_bytes(1)?;
                read_hex(&mut reader, if letter == b'u' { 4 } else { 8 })?
            }
            _ => byte.into(),
        };
        text.push(char::from_u32(code).unwrap_or(char::REPLACEMENT_CHARACTER));
    }
    Ok(text.into())
}
