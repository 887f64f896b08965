//! Hydra's `defaults` lists, which compose a config from the files of groups.
//!
//! Lists are traversed from the end, so that an `override` is known before the choice that it replaces.

mod item;

use std::collections::{HashMap, HashSet};

use item::{Item, ItemKind, ListContext};

use crate::error::{Error, Result};
use crate::files::ConfigSource;
use crate::map::Map;
use crate::merge::{Action, Override, merge_recursively};
use crate::node::{Node, Value};
use crate::parse::{self, MAX_BYTES, MAX_DEPTH};
use crate::schema::format_alternatives;

/// The maximum number of items in all of one config's lists.
const MAX_ITEMS: usize = 256;

/// Follows the lists of a config and of its bases.
#[derive(Default)]
pub(crate) struct Composer<'a> {
    /// The last command-line override of each key, any of which may be a group.
    arguments: HashMap<&'a str, &'a Override<'a>>,
    /// Those written `+KEY=VALUE`, until the first file consumes them.
    added: Vec<&'a Override<'a>>,
    /// The labels of the groups visited so far.
    groups: HashSet<String>,
    /// The `override` items visited so far. The first one for a group takes precedence.
    overrides: Vec<Item>,
    /// Each file's keys and their package, last file first.
    parts: Vec<(Node, String)>,
    item_count: usize,
    /// The current nesting depth of included files.
    depth: usize,
    byte_count: usize,
    /// Set if a listed file is missing and not optional.
    pub missing_file_error: Option<Error>,
}

impl<'a> Composer<'a> {
    pub fn new(arguments: &'a [Override<'a>]) -> Self {
        Self {
            arguments: arguments
                .iter()
                .map(|argument| (argument.key, argument))
                .collect(),
            added: (arguments
                .iter()
                .filter(|argument| argument.action == Action::Add))
            .collect(),
            ..Self::default()
        }
    }

    /// Whether `argument` selected a group's file, as in `experiment=hmr_vit`, and so sets no key.
    pub fn has_used(&self, argument: &Override) -> bool {
        self.groups.contains(argument.key)
    }

    /// Merges `root`, read from `source`, with the files of its `defaults`.
    pub fn compose(&mut self, mut root: Node, source: Option<&ConfigSource>) -> Result<Node> {
        let mut composed = Value::Map(Map::default()).into_node(&root.origin);
        let root_context = ListContext::for_root(source.and_then(ConfigSource::directory));
        let mut list = self.take_list(&mut root, &root_context)?;
        // On the command line, a group that the list has once needs no `@PACKAGE`.
        let groups: Vec<_> = list
            .iter()
            .flatten()
            .map(|item| item.group.clone())
            .collect();
        for item in list.iter_mut().flatten() {
            let is_unique = groups.iter().filter(|&group| *group == item.group).count() == 1;
            if is_unique && self.arguments.contains_key(item.group.as_str()) {
                item.label = item.group.clone();
            }
        }
        for argument in std::mem::take(&mut self.added) {
            let item = Item::new(
                argument.key,
                Value::Null.into_node(&argument.origin),
                &root_context,
            );
            let is_listed = list.iter().flatten().any(|other| other.label == item.label);
            if !is_listed && !item.group.is_empty() && !item.list_options().is_empty() {
                list.push(Some(item));
            }
        }
        self.traverse_list(root, list, &root_context.package)?;
        // An experiment that is loaded directly overrides choices that no list has made.
        while let Some(item) = self
            .overrides
            .iter()
            .find(|item| !self.groups.contains(&item.label))
        {
            self.include_item(item.clone())?;
        }
        for (file, package) in self.parts.drain(..).rev() {
            let slot = if package.is_empty() {
                &mut composed
            } else {
                composed.find_or_insert(&package, &file.origin)?
            };
            merge_recursively(slot, file);
            super::resolve_aliases(&mut composed);
        }
        Ok(composed)
    }

    /// The items of the file's list, with one `None` at the position of `_self_`.
    fn take_list(&mut self, file: &mut Node, context: &ListContext) -> Result<Vec<Option<Item>>> {
        let mut list = Vec::new();
        if let Some(Value::List(nodes)) = file.find("defaults").map(|list| &list.value) {
            for node in nodes {
                self.count_item(node)?;
                let item = (node.as_text() != Some("_self_")).then(|| Item::read(node, context));
                list.push(item.transpose()?);
            }
            file.take("defaults");
        }
        if list.iter().all(Option::is_some) {
            list.push(None);
        }
        Ok(list)
    }

    fn count_item(&mut self, item: &Node) -> Result<()> {
        self.item_count += 1;
        if self.item_count > MAX_ITEMS {
            return Err(build_limit_error(item, format!("{MAX_ITEMS} items")));
        }
        Ok(())
    }

    fn traverse_list(&mut self, file: Node, list: Vec<Option<Item>>, package: &str) -> Result<()> {
        let overrides = list
            .iter()
            .flatten()
            .filter(|item| item.kind == ItemKind::Override);
        for item in overrides.rev().filter(|item| !item.is_hydra_group()) {
            if self.groups.contains(&item.label) && self.find_choice(&item.label)?.is_none() {
                let message = format!(
                    "`{}` is chosen after this override; list it before",
                    item.label
                );
                return Err(item.names.origin.build_error("defaults", message));
            }
            self.overrides.push(item.clone());
        }
        let mut self_part = Some((file, package.to_owned()));
        for item in list.into_iter().rev() {
            match item {
                None => self.parts.extend(self_part.take()),
                Some(item) if item.kind == ItemKind::Override => {}
                Some(item) => self.include_item(item)?,
            }
        }
        Ok(())
    }

    /// The command line's choice for a group, or else that of an `override`.
    fn find_choice(&self, label: &str) -> Result<Option<Node>> {
        let other = self.overrides.iter().find(|other| other.label == label);
        match self.arguments.get(label) {
            Some(argument) => {
                parse::parse_value(argument.text, &argument.origin, argument.key).map(Some)
            }
            None => Ok(other.map(|other| other.names.clone())),
        }
    }

    /// The path of the file that `item` names, if the override `~PATH` drops it.
    fn find_removed_path(&self, item: &Item) -> Option<String> {
        let path = item.format_path(item.names.as_text()?);
        (self.arguments.get(path.as_str())?.action == Action::Remove).then_some(path)
    }

    fn include_item(&mut self, mut item: Item) -> Result<()> {
        if item.kind != ItemKind::File {
            item.names = self.find_choice(&item.label)?.unwrap_or(item.names);
            self.groups.insert(item.label.clone());
        } else if let Some(path) = self.find_removed_path(&item) {
            self.groups.insert(path);
            return Ok(());
        }
        match &item.names.value {
            _ if item.is_hydra_group() => Ok(()),
            Value::Null => Ok(()),
            Value::List(names) => names.iter().rev().try_for_each(|name| {
                self.count_item(name)?;
                self.load_file(&item, name)
            }),
            _ => self.load_file(&item, &item.names),
        }
    }

    fn load_file(&mut self, item: &Item, node: &Node) -> Result<()> {
        let describe_expected = || format!("a literal file name, here or as `{}=NAME`", item.label);
        let name = (node
            .as_text()
            .filter(|&name| name != "???" && !name.contains("${")))
        .ok_or_else(|| node.build_mismatch_error("defaults", &describe_expected()))?;
        let Some((source, directory)) = item.find_file(name) else {
            return self.handle_missing_file(item, node, name);
        };
        let text = source.read()?;
        self.byte_count += text.len();
        if self.byte_count > MAX_BYTES {
            return Err(build_limit_error(node, format!("{} MiB", MAX_BYTES >> 20)));
        }
        let mut file = source.parse_text(&text)?;
        let context = item.create_child_context(&source, directory, &text, &file);
        let depth = context.package.split_terminator('.').count();
        parse::check_nesting(&file, &context.package, depth, &file.origin)?;
        let list = self.take_list(&mut file, &context)?;
        if self.depth == MAX_DEPTH {
            return Err(build_limit_error(node, format!("{MAX_DEPTH} nested files")));
        }
        self.depth += 1;
        self.traverse_list(file, list, &context.package)?;
        self.depth -= 1;
        Ok(())
    }

    /// Records or returns the error for a file that does not exist, unless it is optional.
    fn handle_missing_file(&mut self, item: &Item, node: &Node, name: &str) -> Result<()> {
        let origin = &node.origin;
        if item.is_optional && !origin.is_override() {
            return Ok(());
        }
        let path = item.format_path(name);
        let missing = format!("`{path}` is not in the config's directory");
        let options = item.list_options();
        if item.kind != ItemKind::File && !options.is_empty() {
            let message = format!("{missing}; expected {:.400}", format_alternatives(&options));
            Err(origin.build_error("defaults", message))
        } else if origin.is_override() {
            Err(origin.build_error("defaults", missing))
        } else {
            let label = if item.kind == ItemKind::File {
                &path
            } else {
                &item.label
            };
            let message = format!(
                "{missing}; copy it from the config's project, or add the override '~{label}' to omit its keys"
            );
            self.missing_file_error = Some(origin.build_error("defaults", message));
            Ok(())
        }
    }
}

fn build_limit_error(item: &Node, limit: String) -> Error {
    let message = format!("the lists include more than {limit}; do their files form a cycle?");
    item.origin.build_error("defaults", message)
}
