//! Writes a resolved config as YAML that loads back to the same values.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use serde_json::Value as Json;
use serde_saphyr::Tagged;

use crate::node::denotes_null;
use crate::parse::STRING_TAG;

/// Serializes `tree`. A string that loading would expand or reject gets YAML's string tag, which
/// makes it a [`Value::Literal`](crate::node::Value::Literal).
pub(crate) fn serialize_yaml(tree: &Json) -> Result<String, serde_saphyr::SerializeError> {
    // Unquoted, text such as `None` or `1_0` would load back as another type.
    let options = serde_saphyr::ser_options! { quote_all: true };
    let yaml = serde_saphyr::to_string_with_options(&TaggedTree(tree), options)?;
    Ok(yaml
        .split_inclusive('\n')
        .map(quote_ambiguous_key)
        .collect())
}

/// Quotes the key on `line` if it is unquoted and has a no-break space, which loading would reject
/// as a paste error. The serializer has no option to quote a key.
fn quote_ambiguous_key(line: &str) -> Cow<'_, str> {
    let mut entry = line.trim_start_matches(' ');
    while let Some(item) = entry.strip_prefix("- ") {
        entry = item;
    }
    // An unquoted key has no colon, and every string value starts with a quote or a tag.
    match entry.split_once(':') {
        Some((key, value)) if key.contains('\u{a0}') && !key.starts_with(['"', '\'', '!']) => {
            let prefix = &line[..line.len() - entry.len()];
            format!("{prefix}'{}':{value}", key.replace('\'', "''")).into()
        }
        _ => line.into(),
    }
}

fn needs_string_tag(text: &str) -> bool {
    text.starts_with('~')
        || text.contains(|character: char| character == '$' || character.is_control())
        || denotes_null(text.trim())
}

struct TaggedTree<'a>(&'a Json);

impl Serialize for TaggedTree<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0 {
            Json::String(text) if needs_string_tag(text) => {
                Tagged(text, Some(STRING_TAG.into())).serialize(serializer)
            }
            Json::Array(items) => serializer.collect_seq(items.iter().map(TaggedTree)),
            Json::Object(entries) => {
                serializer.collect_map(entries.iter().map(|(name, item)| (name, TaggedTree(item))))
            }
            scalar => scalar.serialize(serializer),
        }
    }
}
