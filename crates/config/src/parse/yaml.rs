//! Builds the tree from the YAML parser's events, with anchors and `<<` merges.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::{CopyBudget, STRING_TAG, check_limits, check_nesting};
use crate::error::{Origin, Result};
use crate::map::Map;
use crate::node::{Node, Value, join_key};
use crate::scalar;

/// Parses one document. `key` is its path in the config, for error messages.
pub(super) fn parse(text: &str, file_origin: &Origin, key: &str) -> Result<Node> {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        file_origin,
        anchors: HashMap::new(),
        copy_budget: CopyBudget::default(),
    };
    let mut root = Value::Null.into_node(file_origin);
    loop {
        match builder.next_event(key)? {
            (Event::StreamEnd, _) => return Ok(root),
            (Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _) => {}
            (event, origin) => {
                let document = builder.build_node(event, &origin, key, 0)?;
                if root.is_null() {
                    root = document;
                } else if !document.is_null() {
                    return Err(origin
                        .build_error(key, "a second YAML document; remove the `---` above it"));
                }
            }
        }
    }
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    file_origin: &'a Origin,
    anchors: HashMap<usize, Node>,
    copy_budget: CopyBudget,
}

impl<'a> Builder<'a> {
    fn next_event(&mut self, key: &str) -> Result<(Event<'a>, Origin)> {
        match self.parser.next_event() {
            Some(Ok((event, span))) => Ok((event, self.file_origin.at_line(span.start.line()))),
            Some(Err(error)) => {
                let origin = self.file_origin.at_line(error.marker().line());
                Err(origin.build_error(key, format!("not valid YAML: {}", error.info())))
            }
            None => Ok((Event::StreamEnd, self.file_origin.clone())),
        }
    }

    /// The value that starts with `event`, inside `depth` lists and mappings.
    fn build_node(
        &mut self,
        event: Event<'a>,
        origin: &Origin,
        key: &str,
        depth: usize,
    ) -> Result<Node> {
        let is_collection = matches!(event, Event::SequenceStart(..) | Event::MappingStart(..));
        check_limits(key, depth + usize::from(is_collection), 0, origin)?;
        let (value, anchor, tag) = match event {
            Event::Alias(anchor) => return self.resolve_alias(anchor, origin, key, depth),
            Event::Scalar(text, style, anchor, tag) => {
                let is_string_tag =
                    |tag: &Tag| format!("{}{}", tag.handle, tag.suffix) == STRING_TAG;
                let is_tagged = tag.as_deref().is_some_and(is_string_tag);
                let value = match style {
                    _ if is_tagged => Value::Literal(text.into()),
                    ScalarStyle::Plain => Value::from_plain_scalar(&text),
                    _ if self.file_origin.is_user_input() => Value::Quoted(text.into()),
                    // A saved config is resolved already, and 0.2.0 wrote no tags.
                    _ => Value::Literal(text.into()),
                };
                let tag = tag.filter(|_| !is_tagged);
                (value, anchor, tag)
            }
            Event::SequenceStart(anchor, tag) => (self.build_list(key, depth + 1)?, anchor, tag),
            Event::MappingStart(anchor, tag) => (self.build_mapping(key, depth + 1)?, anchor, tag),
            _ => return Err(origin.build_error(key, "not valid YAML: expected a value")),
        };
        if let Some(tag) = tag.as_deref().filter(|tag| !Tag::is_yaml_core_schema(tag)) {
            let message = format!("the YAML tag `{tag}` is not supported; write the value itself");
            return Err(origin.build_error(key, message));
        }
        let node = value.into_node(origin);
        if anchor != 0 {
            (self.copy_budget.add(node.estimate_bytes(), "aliases"))
                .map_err(|cause| origin.build_error(key, cause))?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn resolve_alias(
        &mut self,
        anchor: usize,
        origin: &Origin,
        key: &str,
        depth: usize,
    ) -> Result<Node> {
        let Some(node) = self.anchors.get(&anchor) else {
            return Err(origin.build_error(key, "an alias cannot be used inside its own anchor"));
        };
        (self.copy_budget.add(node.estimate_bytes(), "aliases"))
            .map_err(|cause| origin.build_error(key, cause))?;
        check_nesting(node, key, depth, origin)?;
        Ok(node.clone())
    }

    fn build_list(&mut self, key: &str, depth: usize) -> Result<Value> {
        let mut items = Vec::new();
        loop {
            match self.next_event(key)? {
                (Event::SequenceEnd, _) => return Ok(Value::List(items)),
                (event, origin) => items.push(self.build_node(event, &origin, key, depth)?),
            }
        }
    }

    fn build_mapping(&mut self, parent: &str, depth: usize) -> Result<Value> {
        let mut map = Map::for_key(parent);
        let mut inherited = Vec::new();
        loop {
            let (name, style, origin) = match self.next_event(parent)? {
                (Event::MappingEnd, _) => break,
                (Event::Scalar(name, style, ..), origin) => (name, style, origin),
                (_, origin) => return Err(origin.build_error(parent, "expected a name as the key")),
            };
            let key = join_key(parent, &name);
            let (event, _) = self.next_event(&key)?;
            let node = self
                .build_node(event, &origin, &key, depth)?
                .value
                .into_node(&origin);
            match node.value {
                Value::List(items) if name == "<<" && style == ScalarStyle::Plain => {
                    inherited.extend(items)
                }
                _ if name == "<<" && style == ScalarStyle::Plain => inherited.push(node),
                // Hydra's dumped configs have the flag `train: true` next to the `TRAIN` section.
                Value::Plain(flag) if key == "train" && scalar::parse_bool(&flag).is_some() => {}
                _ => map.insert_new(&name, node, &key)?,
            }
        }
        for source in inherited {
            let Value::Map(entries) = source.value else {
                return Err(source.build_mismatch_error(
                    &join_key(parent, "<<"),
                    "a mapping or a list of mappings",
                ));
            };
            for (name, node) in entries.into_entries() {
                map.or_insert(&name, node);
            }
        }
        Ok(Value::Map(map))
    }
}
