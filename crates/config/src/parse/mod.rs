//! Parses text into the untyped tree.

mod text;
mod toml;
mod yaml;

pub(crate) use text::decode;

use crate::error::{Origin, Result};
use crate::map::Map;
use crate::node::{Node, Value};

/// The maximum size of a config or registry file, in bytes. A saved config contains the names of all classes.
pub(crate) const MAX_BYTES: usize = 16 << 20;
/// The maximum length of a dotted key. Each value below a key repeats it, so this keeps memory linear.
pub(crate) const MAX_KEY_BYTES: usize = 512;
/// The maximum nesting depth of lists and mappings. It bounds every recursion in the crate.
pub(crate) const MAX_DEPTH: usize = 32;

/// The full name of YAML's `!!str`.
pub(crate) const STRING_TAG: &str = "tag:yaml.org,2002:str";

#[derive(Clone, Copy)]
pub(crate) enum Format {
    Yaml,
    Toml,
}

/// Parses the decoded text of a file, which starts at `file_origin`, into a mapping.
pub(crate) fn parse_document(text: &str, format: Format, file_origin: Origin) -> Result<Node> {
    let root = match format {
        Format::Yaml => yaml::parse(text, &file_origin, "")?,
        Format::Toml => toml::parse(text, &file_origin)?,
    };
    match root.value {
        Value::Null => Ok(Value::Map(Map::default()).into_node(&file_origin)),
        Value::Map(_) => Ok(root),
        _ => Err(root.build_mismatch_error("", "a mapping, such as `TRAIN: {LR: 1e-4}`")),
    }
}

/// Parses the value of one key that comes from outside a file.
///
/// Only lists, mappings and quoted text go through YAML, so `#` and `:` are safe in a bare path.
pub(crate) fn parse_value(text: &str, origin: &Origin, key: &str) -> Result<Node> {
    let text = text.trim();
    if text.starts_with(['[', '{', '"', '\'']) || text.starts_with("!!str ") {
        yaml::parse(text, origin, key)
    } else {
        Ok(Value::from_plain_scalar(text).into_node(origin))
    }
}

/// Fails if `node` exceeds the depth or key length limit when inserted at `key`, at nesting `depth`.
pub(crate) fn check_nesting(node: &Node, key: &str, depth: usize, origin: &Origin) -> Result<()> {
    check_limits(key, depth + node.depth(), node.max_key_length(), origin)
}

/// Fails if `depth` exceeds its limit, or if `key` does with a suffix of `suffix_length` bytes.
fn check_limits(key: &str, depth: usize, suffix_length: usize, origin: &Origin) -> Result<()> {
    let message = if depth > MAX_DEPTH {
        format!("nested more than {MAX_DEPTH} levels deep")
    } else if key.len() + suffix_length > MAX_KEY_BYTES {
        format!("a dotted key of more than {MAX_KEY_BYTES} bytes")
    } else {
        return Ok(());
    };
    Err(origin.build_error(&format!("{key:.80}"), message))
}

/// Limits the bytes that aliases or references copy, by [`Node::estimate_bytes`], to [`MAX_BYTES`].
#[derive(Default)]
pub(crate) struct CopyBudget(usize);

impl CopyBudget {
    /// Adds `bytes`, and fails if the total exceeds the limit. `subject` names what copies them.
    pub fn add(&mut self, bytes: usize, subject: &str) -> std::result::Result<(), String> {
        self.0 += bytes;
        if self.is_exhausted() {
            return Err(format!(
                "{subject} expand to more than {} MiB",
                MAX_BYTES >> 20
            ));
        }
        Ok(())
    }

    pub fn is_exhausted(&self) -> bool {
        self.0 > MAX_BYTES
    }
}
