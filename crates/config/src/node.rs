//! The untyped tree that files and overrides are parsed into.

use serde_json::Value as Json;

use crate::error::{Error, Origin, Result};
use crate::map::Map;
use crate::parse::MAX_DEPTH;
use crate::scalar;

/// A value and its origin. In a mapping, the origin is the line of its key.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub value: Value,
    pub origin: Origin,
}

/// Scalars stay text until their key's type is known, so `RUN_NAME: 007` keeps its zeros.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Null,
    Plain(String),
    Quoted(String),
    /// Text in which neither `${...}`, `~`, `$NAME` nor `none` has a meaning.
    Literal(String),
    List(Vec<Node>),
    Map(Map),
}

impl Value {
    /// Unquoted text, which may be YAML's or Python's null literal.
    pub fn from_plain_scalar(text: &str) -> Self {
        match text {
            "" | "~" | "null" | "Null" | "NULL" | "None" => Self::Null,
            _ => Self::Plain(text.into()),
        }
    }

    pub fn into_node(self, origin: &Origin) -> Node {
        Node {
            value: self,
            origin: origin.clone(),
        }
    }
}

/// The dotted path of `name` inside `parent`, which is empty for the root.
pub(crate) fn join_key(parent: &str, name: &str) -> String {
    if parent.is_empty() {
        name.into()
    } else {
        format!("{parent}.{name}")
    }
}

/// Whether the key with the names `path` is at or below the dotted `pattern`. `*` matches any one name.
pub(crate) fn matches_pattern(pattern: &str, path: &[&str]) -> bool {
    let mut names = path.iter();
    (pattern.split('.')).all(|part| {
        (names.next()).is_some_and(|name| part == "*" || part.eq_ignore_ascii_case(name))
    })
}

/// Whether `text` denotes null in an optional key.
pub(crate) fn denotes_null(text: &str) -> bool {
    (["", "none", "null"].iter()).any(|word| text.eq_ignore_ascii_case(word))
}

impl Node {
    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) | Value::Quoted(text) | Value::Literal(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_literal(&self) -> bool {
        matches!(self.value, Value::Literal(_))
    }

    /// Whether this is the text `expected`, in any letter case.
    pub fn has_text(&self, expected: &str) -> bool {
        (self.as_text()).is_some_and(|text| text.trim().eq_ignore_ascii_case(expected))
    }

    /// Null, or the text that denotes it in TOML, which has no null.
    pub fn is_unset(&self) -> bool {
        self.is_null() || !self.is_literal() && self.as_text().is_some_and(denotes_null)
    }

    pub fn as_map(&self) -> Option<&Map> {
        match &self.value {
            Value::Map(map) => Some(map),
            _ => None,
        }
    }

    pub fn as_map_mut(&mut self) -> Option<&mut Map> {
        match &mut self.value {
            Value::Map(map) => Some(map),
            _ => None,
        }
    }

    /// The entries of a mapping, and nothing for any other value.
    pub fn entries(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.as_map().into_iter().flat_map(Map::iter)
    }

    /// The names of a dotted path. An existing name that has dots, such as a dataset name, is not split.
    fn split_path<'a>(&self, path: &'a str) -> Vec<&'a str> {
        let (mut names, mut node, mut remainder) = (Vec::new(), Some(self), path);
        loop {
            let get_child = |end: usize| node?.as_map()?.get(&remainder[..end]);
            let dots = remainder.match_indices('.').map(|(index, _)| index);
            let ends = Vec::from_iter(dots.chain([remainder.len()]).take(MAX_DEPTH));
            let longest_end = ends.iter().rfind(|&&end| get_child(end).is_some());
            let end = *longest_end.unwrap_or(&ends[0]);
            names.push(&remainder[..end]);
            if end == remainder.len() {
                return names;
            }
            (node, remainder) = (get_child(end), &remainder[end + 1..]);
        }
    }

    /// The value at a dotted path below this one.
    pub fn find(&self, path: &str) -> Option<&Node> {
        (self.split_path(path).into_iter()).try_fold(self, |node, name| node.as_map()?.get(name))
    }

    pub fn find_mut(&mut self, path: &str) -> Option<&mut Node> {
        self.descend_mut(&self.split_path(path))
    }

    fn descend_mut(&mut self, names: &[&str]) -> Option<&mut Node> {
        (names.iter()).try_fold(self, |node, name| node.as_map_mut()?.get_mut(name))
    }

    /// Each value at or below this one that has no entries, with its path.
    pub fn list_leaves(&self) -> Vec<(Vec<&str>, &Node)> {
        if self.entries().next().is_none() {
            return vec![(Vec::new(), self)];
        }
        let mut leaves = Vec::new();
        for (name, child) in self.entries() {
            for (path, leaf) in child.list_leaves() {
                leaves.push(([vec![name], path].concat(), leaf));
            }
        }
        leaves
    }

    /// The value at a dotted path, unless it is unset.
    pub fn find_set(&self, path: &str) -> Option<&Node> {
        self.find(path).filter(|node| !node.is_unset())
    }

    /// Removes and returns the value at a dotted path.
    pub fn take(&mut self, path: &str) -> Option<Node> {
        let mut names = self.split_path(path);
        let name = names.pop()?;
        self.descend_mut(&names)?.as_map_mut()?.remove(name)
    }

    /// Inserts `node` at a dotted path, unless a value exists there.
    pub fn set_default(&mut self, path: &str, node: Node) {
        if self.find(path).is_none()
            && let Ok(slot) = self.find_or_insert(path, &node.origin)
        {
            *slot = node;
        }
    }

    /// The value at a dotted path. An absent one is inserted as null.
    pub fn find_or_insert(&mut self, path: &str, origin: &Origin) -> Result<&mut Node> {
        const MESSAGE: &str = "is inside a value that is not a mapping; set that entire value";
        let mut parent = "";
        self.split_path(path)
            .into_iter()
            .try_fold(self, |node, name| {
                if node.is_null() {
                    node.value = Value::Map(Map::for_key(parent));
                }
                parent = name;
                let map = node
                    .as_map_mut()
                    .ok_or_else(|| origin.build_error(path, MESSAGE))?;
                Ok(map.or_insert(name, Value::Null.into_node(origin)))
            })
    }

    /// The origin of the value at `path`, or of its nearest parent if the key is absent.
    pub fn find_origin(&self, path: &str) -> &Origin {
        match (self.find(path), path.rsplit_once('.')) {
            (Some(node), _) => &node.origin,
            (None, Some((parent, _))) => self.find_origin(parent),
            (None, None) => &self.origin,
        }
    }

    /// The nesting depth of lists and mappings.
    pub fn depth(&self) -> usize {
        match &self.value {
            Value::List(items) => 1 + items.iter().map(Node::depth).max().unwrap_or(0),
            Value::Map(map) => 1 + map.iter().map(|(_, node)| node.depth()).max().unwrap_or(0),
            _ => 0,
        }
    }

    /// The length in bytes of the longest dotted key below this value, relative to it.
    pub fn max_key_length(&self) -> usize {
        let longest = match &self.value {
            Value::List(items) => items.iter().map(Node::max_key_length).max(),
            _ => (self
                .entries()
                .map(|(name, node)| 1 + name.len() + node.max_key_length()))
            .max(),
        };
        longest.unwrap_or(0)
    }

    /// The bytes of its names and scalars, plus 32 for each value in it.
    pub fn estimate_bytes(&self) -> usize {
        32 + match &self.value {
            Value::Null => 0,
            Value::Plain(text) | Value::Quoted(text) | Value::Literal(text) => text.len(),
            Value::List(items) => items.iter().map(Node::estimate_bytes).sum(),
            Value::Map(map) => map
                .iter()
                .map(|(name, node)| name.len() + node.estimate_bytes())
                .sum(),
        }
    }

    /// The error for a value that is not the `expected` one.
    pub fn build_mismatch_error(&self, key: &str, expected: &str) -> Error {
        let actual = match &self.value {
            Value::Null => "no value".into(),
            Value::Map(_) => "a mapping".into(),
            Value::List(_) => format!("`{:.80}`", self.to_json().to_string()),
            Value::Plain(text) | Value::Quoted(text) | Value::Literal(text) => {
                format!("`{text:.80}`")
            }
        };
        self.origin
            .build_error(key, format!("expected {expected}; found {actual}"))
    }

    pub fn to_json(&self) -> Json {
        match &self.value {
            Value::Null => Json::Null,
            Value::Plain(text) => scalar::infer_value(text),
            Value::Quoted(text) | Value::Literal(text) => text.as_str().into(),
            Value::List(items) => items.iter().map(Node::to_json).collect(),
            Value::Map(map) => map
                .iter()
                .map(|(name, node)| (name, node.to_json()))
                .collect(),
        }
    }

    /// Converts `json`, which is the value of `key`.
    pub fn from_json(json: &Json, key: &str, origin: &Origin) -> Self {
        let value = match json {
            Json::Null => Value::Null,
            Json::Bool(_) | Json::Number(_) => Value::Plain(json.to_string()),
            Json::String(text) => Value::Literal(text.clone()),
            Json::Array(items) => Value::List(
                items
                    .iter()
                    .map(|item| Self::from_json(item, key, origin))
                    .collect(),
            ),
            Json::Object(object) => {
                let mut map = Map::for_key(key);
                for (name, item) in object {
                    map.or_insert(name, Self::from_json(item, name, origin));
                }
                Value::Map(map)
            }
        };
        value.into_node(origin)
    }
}
