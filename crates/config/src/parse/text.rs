//! From a file's bytes to text, however an editor saved it.

use super::MAX_BYTES;
use crate::error::{Origin, Result};

/// Decodes UTF-8, or UTF-16 with a byte-order mark. Every line then ends in `\n`.
pub(crate) fn decode(bytes: &[u8], name: &str) -> Result<String> {
    if bytes.len() > MAX_BYTES {
        let message = format!(
            "larger than {} MiB, the limit for a config",
            MAX_BYTES >> 20
        );
        return Err(Origin::new(name).build_error("", message));
    }
    let build_error = |line_number, cause| {
        Origin::from_file(name)
            .at_line(line_number)
            .build_error("", cause)
    };
    let text = crate::decode_text(bytes).map_err(|error| {
        build_error(error.line_number, "not UTF-8 text; save the file as UTF-8")
    })?;
    let text = text.trim_start_matches('\u{feff}');
    for (index, line) in text.lines().enumerate() {
        if let Some(cause) = describe_paste_error(line) {
            return Err(build_error(index + 1, cause));
        }
    }
    Ok(text.into())
}

/// Describes an artifact of pasting from a web page, which the parsers would misreport.
fn describe_paste_error(line: &str) -> Option<&'static str> {
    let code = line.split(['#', '"', '\'']).next()?;
    let is_indented = code.trim_start_matches(' ').starts_with('\u{a0}') && !code.trim().is_empty();
    if code.starts_with("```") {
        Some("a Markdown code fence; remove the lines that start with ```")
    } else if is_indented || code.contains(":\u{a0}") || code.contains("=\u{a0}") {
        Some("a no-break space (U+00A0) is used as a space; retype the line")
    } else {
        None
    }
}
