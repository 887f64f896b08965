//! The mappings of the untyped tree.

use indexmap::IndexMap;

use crate::error::Result;
use crate::node::Node;

/// A mapping in file order, whose names match in any letter case and keep their original spelling.
#[derive(Clone, Debug, Default)]
pub(crate) struct Map {
    entries: IndexMap<String, (String, Node)>,
    is_case_sensitive: bool,
}

impl Map {
    /// An empty mapping for `key`. A class map's names are directories, so they are case-sensitive.
    pub fn for_key(key: &str) -> Self {
        let name = key.rsplit('.').next().unwrap_or(key);
        Self {
            is_case_sensitive: name.eq_ignore_ascii_case("CLASS_MAP"),
            ..Self::default()
        }
    }

    fn normalize_name(&self, name: &str) -> String {
        if self.is_case_sensitive {
            name.into()
        } else {
            name.to_uppercase()
        }
    }

    pub fn get(&self, name: &str) -> Option<&Node> {
        self.entries
            .get(&self.normalize_name(name))
            .map(|(_, node)| node)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Node> {
        self.entries
            .get_mut(&self.normalize_name(name))
            .map(|(_, node)| node)
    }

    pub fn remove(&mut self, name: &str) -> Option<Node> {
        self.entries
            .shift_remove(&self.normalize_name(name))
            .map(|(_, node)| node)
    }

    /// The value of `name`, after inserting `node` if it has none.
    pub fn or_insert(&mut self, name: &str, node: Node) -> &mut Node {
        &mut self
            .entries
            .entry(self.normalize_name(name))
            .or_insert((name.into(), node))
            .1
    }

    /// Adds an entry read from a file, where a name may appear only once. `key` is its full path.
    pub fn insert_new(&mut self, name: &str, node: Node, key: &str) -> Result<()> {
        if let Some(first) = self.get(name) {
            let message = format!("duplicate key, first at {}; keep one of them", first.origin);
            return Err(node.origin.build_error(key, message));
        }
        self.or_insert(name, node);
        Ok(())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Node)> {
        self.entries
            .values()
            .map(|(name, node)| (name.as_str(), node))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut Node)> {
        self.entries
            .values_mut()
            .map(|(name, node)| (name.as_str(), node))
    }

    pub fn into_entries(self) -> impl Iterator<Item = (String, Node)> {
        self.entries.into_values()
    }
}
