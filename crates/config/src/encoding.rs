//! Decodes text files: configs, and the label files of datasets.

/// A line that is not valid text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InvalidTextError {
    /// Counted from 1.
    pub line_number: usize,
    /// The encoding in which the line has invalid bytes, or `None` if the line contains a NUL.
    pub encoding_name: Option<&'static str>,
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. Drops the mark, and converts line endings to `\n`.
///
/// A NUL is an error: it indicates UTF-16 without a mark, and the YAML scanner would stop at it silently.
pub fn decode_text(bytes: &[u8]) -> Result<String, InvalidTextError> {
    let (text, encoding, has_invalid_bytes) = encoding_rs::UTF_8.decode(bytes);
    // `str::replace` would link to a dependency's unoptimized instance, and be slow.
    let text: String = (text.split('\r').enumerate())
        .flat_map(|(index, part)| match index == 0 || part.starts_with('\n') {
            true => ["", part],
            false => ["\n", part],
        })
        .collect();
    let (marker, encoding_name) = match (text.contains('\0'), has_invalid_bytes) {
        (true, _) => ('\0', None),
        (false, true) => (char::REPLACEMENT_CHARACTER, Some(encoding.name())),
        (false, false) => return Ok(text),
    };
    let line_number = text
        .lines()
        .take_while(|line| !line.contains(marker))
        .count()
        + 1;
    Err(InvalidTextError {
        line_number,
        encoding_name,
    })
}
