//! OmegaConf's `${...}`: another key's value, or an environment variable.

use std::collections::HashSet;

use crate::error::Result;
use crate::field::expand_tilde;
use crate::keys::ROOT_KEYS;
use crate::node::{Node, Value, join_key};
use crate::parse::{self, CopyBudget, MAX_DEPTH};
use crate::schema::{KeyShape, KeySpec, find_key, find_key_by_path};
use crate::tasks::LOSS_WEIGHT_ALIASES;

/// The error is the reason why a reference has no value.
type Resolved<T> = std::result::Result<T, String>;

/// Replaces each reference by its value. One that has none is an error in a key that Baton reads,
/// and stays unresolved elsewhere: Hydra's dumped configs contain some that only Hydra can resolve.
///
/// Returns the upper-case paths of the keys that declared keys refer to.
pub(crate) fn interpolate(root: &mut Node) -> Result<HashSet<String>> {
    let unresolved = root.clone();
    let mut resolver = Resolver {
        root: &unresolved,
        chain: Vec::new(),
        copy_budget: CopyBudget::default(),
        referenced_paths: Vec::new(),
    };
    resolver.resolve_section(root, "", &ROOT_KEYS, 1)?;
    Ok(resolver.referenced_paths.into_iter().collect())
}

struct Resolver<'a> {
    root: &'a Node,
    /// The references being resolved, outermost first.
    chain: Vec<String>,
    copy_budget: CopyBudget,
    referenced_paths: Vec<String>,
}

impl Resolver<'_> {
    fn resolve_section(
        &mut self,
        section: &mut Node,
        parent: &str,
        keys: &[KeySpec],
        depth: usize,
    ) -> Result<()> {
        for (name, node) in section
            .as_map_mut()
            .into_iter()
            .flat_map(|map| map.iter_mut())
        {
            let (path, key) = (join_key(parent, name), find_key(keys, name));
            let schema_key = match path.eq_ignore_ascii_case("DATASETS.REGISTRY") {
                true => find_key(keys, "TRAIN"),
                false => key,
            };
            match (node.as_map_mut(), schema_key.map(|key| &key.shape)) {
                (Some(entries), Some(KeyShape::Named(keys)))
                    if entries.iter().all(|(_, entry)| entry.as_text().is_none()) =>
                {
                    for (name, entry) in entries.iter_mut() {
                        self.resolve_section(entry, &join_key(&path, name), keys, depth + 2)?;
                    }
                }
                (Some(_), None | Some(KeyShape::Section(_))) => self.resolve_section(
                    node,
                    &path,
                    key.map_or(&[], KeySpec::children),
                    depth + 1,
                )?,
                _ => self.resolve_leaf(node, &path, key, depth)?,
            }
        }
        Ok(())
    }

    fn resolve_leaf(
        &mut self,
        node: &mut Node,
        path: &str,
        key: Option<&KeySpec>,
        depth: usize,
    ) -> Result<()> {
        let (mut resolved, reference_count) = (node.clone(), self.referenced_paths.len());
        let outcome = self.resolve(&mut resolved, path);
        if key.is_none() {
            self.referenced_paths.truncate(reference_count);
        }
        match (outcome, key.map(|key| key.name.as_str())) {
            (Err(cause), _) if self.copy_budget.is_exhausted() => {
                return Err(node.origin.build_error(path, cause));
            }
            (Ok(()), _) => {
                parse::check_nesting(&resolved, path, depth, &node.origin)?;
                *node = resolved;
            }
            // `URLS` treats `${NAME}` as an environment variable, as a shell does.
            (Err(_), None | Some("URLS")) => {}
            // It matters only through the keys that refer to it.
            (Err(_), Some("DATA_DIR")) => node.value = Value::Null,
            (Err(cause), Some(_)) => return Err(node.origin.build_error(path, cause)),
        }
        Ok(())
    }

    /// Resolves all references in `node`, which was written at `path`.
    fn resolve(&mut self, node: &mut Node, path: &str) -> Resolved<()> {
        match &mut node.value {
            Value::Null | Value::Literal(_) => Ok(()),
            Value::List(items) => items
                .iter_mut()
                .try_for_each(|item| self.resolve(item, path)),
            Value::Map(map) => map
                .iter_mut()
                .try_for_each(|(name, item)| self.resolve(item, &join_key(path, name))),
            Value::Plain(text) | Value::Quoted(text) if !text.contains("${") => Ok(()),
            Value::Plain(text) | Value::Quoted(text) => {
                node.value = self.expand(text, path)?;
                Ok(())
            }
        }
    }

    /// Text that is a single reference becomes the referenced value, which may be a list or a mapping.
    fn expand(&mut self, text: &str, path: &str) -> Resolved<Value> {
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            // OmegaConf's escape.
            if let Some(before) = before.strip_suffix('\\') {
                expanded.extend([before, "${"]);
                rest = after;
                continue;
            }
            let (reference, after) =
                split_at_closing_brace(after).ok_or("a `${` is never closed")?;
            let value = self.resolve_reference(reference.trim(), path)?;
            match value {
                _ if reference.len() + 3 == text.len() => return Ok(value),
                Value::Plain(part) | Value::Quoted(part) | Value::Literal(part) => {
                    expanded.extend([before, &part])
                }
                _ => {
                    return Err(format!(
                        "`${{{reference:.80}}}` is unset, a list or a mapping, and cannot be part of text"
                    ));
                }
            }
            rest = after;
        }
        expanded += rest;
        // Any `${` that remains is text.
        Ok(match expanded.contains("${") {
            true => Value::Literal(expand_tilde(&expanded)),
            false => Value::Quoted(expanded),
        })
    }

    fn resolve_reference(&mut self, reference: &str, path: &str) -> Resolved<Value> {
        if self.chain.len() == MAX_DEPTH {
            return Err(format!(
                "references form a cycle, or a chain of more than {MAX_DEPTH}: {:.200}",
                self.chain[..4].join(" -> ")
            ));
        }
        self.charge_budget(reference.len())?;
        self.chain.push(reference.into());
        let value = match reference.split_once(':') {
            Some(("oc.env" | "env", arguments)) => self.resolve_variable(arguments, path),
            Some(("hydra", "runtime.cwd")) => Ok(Value::Quoted(".".into())),
            Some(_) => Err(format!(
                "only Hydra can resolve `${{{reference:.80}}}`; write the literal value"
            )),
            None => self.resolve_key(&make_absolute(reference, path)),
        };
        self.chain.pop();
        value
    }

    fn resolve_variable(&mut self, arguments: &str, path: &str) -> Resolved<Value> {
        let (name, default) = arguments
            .split_once(',')
            .map_or((arguments, None), |(name, default)| {
                (name, Some(default.trim()))
            });
        match (std::env::var(name.trim()), default) {
            (Ok(text), _) => self.charge_budget(text.len()).map(|()| Value::Quoted(text)),
            (Err(_), Some(default)) => self.expand(default.trim_matches(['\'', '"']), path),
            (Err(_), None) => Err(format!("the environment variable `{name:.80}` is not set")),
        }
    }

    /// The value of the key at `path`, or its default.
    fn resolve_key(&mut self, path: &str) -> Resolved<Value> {
        self.referenced_paths.push(path.to_uppercase());
        let path = &resolve_alias(path);
        let is_reference = |end: &usize| {
            let text = self.root.find(&path[..*end]).and_then(Node::as_text);
            text.is_some_and(|text| text.contains("${"))
        };
        let sections = path.match_indices('.').map(|(end, _)| end);
        let explicit = match sections.take(MAX_DEPTH).find(is_reference) {
            Some(end) => self
                .resolve_key(&path[..end])?
                .into_node(&self.root.origin)
                .take(&path[end + 1..]),
            None => self.root.find(path).cloned(),
        };
        let parse_default = || {
            parse::parse_value(
                find_key_by_path(&ROOT_KEYS, path)?.default?,
                &self.root.origin,
                path,
            )
            .ok()
        };
        let node = explicit.or_else(parse_default);
        let mut node =
            node.ok_or_else(|| format!("`${{{path:.80}}}` refers to an undefined key"))?;
        self.charge_budget(node.estimate_bytes())?;
        self.resolve(&mut node, path)?;
        Ok(node.value)
    }

    fn charge_budget(&mut self, size: usize) -> Resolved<()> {
        self.copy_budget.add(size, "references")
    }
}

/// Resolves an alias of a loss weight, since the tree no longer has aliases.
fn resolve_alias(path: &str) -> String {
    let key = LOSS_WEIGHT_ALIASES.iter().find_map(|(alias, target, _)| {
        let (section, name) = path.split_once('.')?;
        (section.eq_ignore_ascii_case("LOSS_WEIGHTS") && name.eq_ignore_ascii_case(alias))
            .then(|| join_key(section, target))
    });
    key.unwrap_or_else(|| path.into())
}

/// The text before and after the `}` that closes a reference.
fn split_at_closing_brace(text: &str) -> Option<(&str, &str)> {
    let mut depth = 1;
    let end = text.find(|character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0
    })?;
    Some((&text[..end], &text[end + 1..]))
}

/// Each leading dot of `reference` goes up one level from `path`: `.a` is a sibling.
fn make_absolute(reference: &str, path: &str) -> String {
    let name = reference.trim_start_matches('.');
    match reference.len() - name.len() {
        0 => name.into(),
        dots => join_key(
            path.rsplitn(dots + 1, '.').nth(dots).unwrap_or_default(),
            name,
        ),
    }
}
