//! Merges one tree over another: a file over its base, overrides over a file, entries over a registry.

use crate::error::{Origin, Result};
use crate::keys::ROOT_KEYS;
use crate::node::{Node, Value, join_key};
use crate::parse;
use crate::schema::{KeyShape, KeySpec, find_key_by_path};
use crate::upstream::resolve_aliases;

/// Merges mappings key by key, and replaces everything else. `key` is the path of both trees.
pub(crate) fn merge_trees(base: &mut Node, update: Node, key: &str) {
    let declared = find_key_by_path(&ROOT_KEYS, key);
    let shape = declared.map(|key| &key.shape);
    match (&mut base.value, update.value, shape) {
        // A heading whose keys are all commented out must not clear the base's section.
        (_, Value::Null, Some(KeyShape::Section(_)))
            if !declared.is_some_and(KeySpec::is_optional) =>
        {
            return;
        }
        // Datasets are replaced entirely, since a merge could not remove one.
        (Value::Map(map), Value::Map(entries), None | Some(KeyShape::Section(_))) => {
            for (name, node) in entries.into_entries() {
                let slot = map.or_insert(&name, Value::Null.into_node(&node.origin));
                merge_trees(slot, node, &join_key(key, &name));
            }
        }
        (slot, value, _) => *slot = value,
    }
    base.origin = update.origin;
}

/// Merges all mappings key by key, datasets too, as Hydra does.
pub(crate) fn merge_recursively(base: &mut Node, update: Node) {
    // No key is declared below this path, so none is treated specially.
    merge_trees(base, update, "*");
}

/// The operation of an override, in Hydra's syntax.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Set,
    /// `+KEY=VALUE`, which may also add a group to the `defaults`.
    Add,
    /// `~KEY`
    Remove,
}

/// One assignment on the command line.
pub(crate) struct Override<'a> {
    pub key: &'a str,
    pub text: &'a str,
    pub action: Action,
    pub origin: Origin,
}

/// Parses command-line arguments of the form `KEY=VALUE` or `KEY VALUE`.
pub(crate) fn parse_overrides(arguments: &[String]) -> Result<Vec<Override<'_>>> {
    let (mut arguments, mut overrides) = (arguments.iter(), Vec::new());
    while let Some(argument) = arguments.next() {
        if let Some(key) = argument.strip_prefix('~') {
            overrides.push(Override {
                key: key.split('=').next().unwrap_or(key),
                text: "null",
                action: Action::Remove,
                origin: Origin::new(format!("override `{argument}`")),
            });
            continue;
        }
        let pair = argument
            .split_once('=')
            .or_else(|| argument.trim().split_once(' '));
        let Some((key, text)) = pair.or_else(|| Some((argument, arguments.next()?))) else {
            let origin = Origin::new(format!("override `{argument}`"));
            return Err(origin.build_error("", "has no value; expected KEY=VALUE or KEY VALUE"));
        };
        let action = if key.starts_with('+') {
            Action::Add
        } else {
            Action::Set
        };
        let key = key.trim().trim_start_matches('+');
        let origin = Origin::new(format!("override `{key}={text}`"));
        overrides.push(Override {
            key,
            text,
            action,
            origin,
        });
    }
    Ok(overrides)
}

/// The dotted key of each override among the command-line `arguments`, in upper case.
pub fn list_override_keys(arguments: &[String]) -> Result<Vec<String>> {
    let overrides = parse_overrides(arguments)?;
    Ok(overrides
        .iter()
        .map(|argument| argument.key.to_uppercase())
        .collect())
}

/// The command-line `arguments` with one per override: `KEY=VALUE`, `+KEY=VALUE` or `~KEY`.
pub fn normalize_overrides(arguments: &[String]) -> Result<Vec<String>> {
    let format_override = |Override {
                               key, text, action, ..
                           }: Override| match action {
        Action::Set => format!("{key}={text}"),
        Action::Add => format!("+{key}={text}"),
        Action::Remove => format!("~{key}"),
    };
    Ok(parse_overrides(arguments)?
        .into_iter()
        .map(format_override)
        .collect())
}

/// Applies one override to the tree.
pub(crate) fn apply_override(root: &mut Node, argument: &Override) -> Result<()> {
    let Override {
        key, text, origin, ..
    } = argument;
    if key.starts_with('-') || key.split('.').any(str::is_empty) {
        return Err(origin.build_error(
            "",
            "expected a dotted key without leading dashes, such as TRAIN.LR",
        ));
    }
    if key.eq_ignore_ascii_case("BASE") {
        return Err(origin.build_error("BASE", "can only be set in a file"));
    }
    if argument.action == Action::Remove {
        let build_error =
            || origin.build_error(key, "is not in the config, so it cannot be removed");
        return root.take(key).map(drop).ok_or_else(build_error);
    }
    let value = parse::parse_value(text, origin, key)?;
    parse::check_nesting(&value, key, key.split('.').count(), origin)?;
    merge_trees(root.find_or_insert(key, origin)?, value, key);
    resolve_aliases(root);
    Ok(())
}
