//! Builds the tree from the TOML parser's spanned values.

use toml::de::{DeTable, DeValue};

use super::check_limits;
use crate::error::{Origin, Result};
use crate::map::Map;
use crate::node::{Node, Value, join_key};

pub(super) fn parse(text: &str, file_origin: &Origin) -> Result<Node> {
    let builder = TreeBuilder {
        file_origin,
        newline_offsets: text.match_indices('\n').map(|(offset, _)| offset).collect(),
    };
    let table = DeTable::parse(text).map_err(|error| {
        let span = error.span().unwrap_or_default();
        let snippet = text
            .get(span.clone())
            .filter(|snippet| !snippet.trim().is_empty());
        let snippet = snippet
            .map(|snippet| format!(" at `{snippet:.80}`"))
            .unwrap_or_default();
        builder
            .locate_offset(span.start)
            .build_error("", format!("not valid TOML{snippet}: {}", error.message()))
    })?;
    builder.build_node(&DeValue::Table(table.into_inner()), file_origin, "", 0)
}

/// Converts the parser's byte offsets into line numbers.
struct TreeBuilder<'a> {
    file_origin: &'a Origin,
    newline_offsets: Vec<usize>,
}

impl TreeBuilder<'_> {
    fn locate_offset(&self, offset: usize) -> Origin {
        self.file_origin
            .at_line(1 + self.newline_offsets.partition_point(|&end| end < offset))
    }

    fn build_node(
        &self,
        value: &DeValue,
        origin: &Origin,
        key: &str,
        depth: usize,
    ) -> Result<Node> {
        let is_collection = matches!(value, DeValue::Array(_) | DeValue::Table(_));
        check_limits(key, depth + usize::from(is_collection), 0, origin)?;
        let value = match value {
            DeValue::String(text) => Value::Quoted(text.to_string()),
            DeValue::Datetime(time) => Value::Quoted(time.to_string()),
            DeValue::Boolean(flag) => Value::Plain(flag.to_string()),
            DeValue::Float(number) => Value::Plain(number.as_str().into()),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map(|number| Value::Plain(number.to_string()))
                .map_err(|error| origin.build_error(key, error.to_string()))?,
            DeValue::Array(items) => {
                let items = items.iter().map(|item| {
                    self.build_node(
                        item.get_ref(),
                        &self.locate_offset(item.span().start),
                        key,
                        depth + 1,
                    )
                });
                Value::List(items.collect::<Result<_>>()?)
            }
            DeValue::Table(table) => {
                let mut map = Map::for_key(key);
                for (name, item) in table {
                    let (key, origin) = (
                        join_key(key, name.get_ref()),
                        self.locate_offset(name.span().start),
                    );
                    map.insert_new(
                        name.get_ref(),
                        self.build_node(item.get_ref(), &origin, &key, depth + 1)?,
                        &key,
                    )?;
                }
                Value::Map(map)
            }
        };
        Ok(value.into_node(origin))
    }
}
