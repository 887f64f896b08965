//! Reads text files in the encodings that editors and shells write.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use baton_config::{InvalidTextError, decode_text};

/// The maximum size of a text file, which allows a list of 50 million lines.
pub const MAX_BYTES: u64 = 4 << 30;

/// Reads the file at `path`, and decodes it with [`decode_text`].
pub fn read(path: &Path) -> Result<String> {
    let describe_error = |InvalidTextError {
                              line_number,
                              encoding_name,
                          }| match encoding_name {
        Some(name) => anyhow!("line {line_number} is not valid {name}; save the file as UTF-8"),
        None => anyhow!(
            "line {line_number} contains a zero byte: it is not text, or is UTF-16 with no byte order mark; save it as UTF-8"
        ),
    };
    decode_text(&crate::read_file(path, MAX_BYTES)?)
        .map_err(describe_error)
        .with_context(|| format!("cannot read {path:?}"))
}
