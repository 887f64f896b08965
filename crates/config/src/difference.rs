//! Compares a config with the one that a checkpoint saved.

use std::fmt;

use serde_json::Value as Json;

use crate::keys::ROOT_KEYS;
use crate::node::{Node, join_key};
use crate::schema::{KeyShape, KeySpec, ResumePolicy, find_key};

/// A key whose value differs from the saved one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Difference {
    /// The dotted key.
    pub key: String,
    /// The saved config's value, or `unset`.
    pub saved: String,
    /// This config's value, or `unset`.
    pub current: String,
    /// The change's effect on checkpoint compatibility.
    pub kind: DifferenceKind,
}

/// The effect of a [`Difference`] on a checkpoint that was trained with the saved value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DifferenceKind {
    /// The checkpoint stays valid, and the new value takes effect.
    Free,
    /// The model or the data is different.
    Fixed,
    /// One path replaces another, and the checkpoint stays valid if the content is the same.
    Path,
    /// Baton does not declare the key, so the task determines the effect.
    Custom,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: was {}, now {}", self.key, self.saved, self.current)
    }
}

/// Whether a key named `name`, in any section, holds the path of input data.
pub fn is_path_key(name: &str) -> bool {
    fn contains_path_key(keys: &[KeySpec], name: &str) -> bool {
        keys.iter().any(|key| {
            (key.resume == ResumePolicy::SameContent && key.name == name)
                || contains_path_key(key.children(), name)
        })
    }
    contains_path_key(&ROOT_KEYS, name)
}

pub(crate) fn list_differences(saved: &Node, current: &Node) -> Vec<Difference> {
    let mut collector = DifferenceCollector(Vec::new());
    collector.compare_section(Some(saved), Some(current), &ROOT_KEYS, "", true);
    collector.0
}

struct DifferenceCollector(Vec<Difference>);

/// A value that one of the two trees may lack.
type OptionalNode<'a> = Option<&'a Node>;

fn find_child<'a>(node: OptionalNode<'a>, name: &str) -> OptionalNode<'a> {
    node?.as_map()?.get(name)
}

fn list_names(node: OptionalNode<'_>) -> impl Iterator<Item = &str> {
    node.into_iter()
        .flat_map(Node::entries)
        .map(|(name, _)| name)
}

impl DifferenceCollector {
    /// `is_checked` is false below a section that may change freely.
    fn compare_section(
        &mut self,
        saved: OptionalNode,
        current: OptionalNode,
        keys: &[KeySpec],
        parent: &str,
        is_checked: bool,
    ) {
        for name in list_names(current)
            .chain(list_names(saved).filter(|name| find_child(current, name).is_none()))
        {
            let (saved, current, path) = (
                find_child(saved, name),
                find_child(current, name),
                join_key(parent, name),
            );
            let key = find_key(keys, name);
            let resume = key.map(|key| {
                if is_checked {
                    key.resume
                } else {
                    ResumePolicy::Free
                }
            });
            let is_map = |node: OptionalNode| node.is_none_or(|node| node.as_map().is_some());
            match key.map(|key| &key.shape) {
                Some(KeyShape::Section(keys)) => self.compare_section(
                    saved,
                    current,
                    keys,
                    &path,
                    resume == Some(ResumePolicy::Fixed),
                ),
                Some(KeyShape::Named(keys)) => {
                    self.compare_entries(saved, current, keys, &path, resume)
                }
                None if is_map(saved) && is_map(current) => {
                    self.compare_section(saved, current, &[], &path, false)
                }
                _ => {
                    let to_json = |node: OptionalNode| node.map_or(Json::Null, Node::to_json);
                    self.compare_leaf(to_json(saved), to_json(current), path, resume);
                }
            }
        }
    }

    /// The order of entries is significant, since it determines the dataset of each sample.
    fn compare_entries(
        &mut self,
        saved: OptionalNode,
        current: OptionalNode,
        keys: &[KeySpec],
        path: &str,
        resume: Option<ResumePolicy>,
    ) {
        self.compare_leaf(
            list_names(saved).collect(),
            list_names(current).collect(),
            path.into(),
            resume,
        );
        for name in list_names(current).filter(|name| find_child(saved, name).is_some()) {
            self.compare_section(
                find_child(saved, name),
                find_child(current, name),
                keys,
                &join_key(path, name),
                resume == Some(ResumePolicy::Fixed),
            );
        }
    }

    /// `resume` is `None` for a custom key.
    fn compare_leaf(
        &mut self,
        saved: Json,
        current: Json,
        key: String,
        resume: Option<ResumePolicy>,
    ) {
        if saved == current {
            return;
        }
        let kind = match resume {
            None => DifferenceKind::Custom,
            Some(ResumePolicy::SameContent) if !saved.is_null() && !current.is_null() => {
                DifferenceKind::Path
            }
            Some(ResumePolicy::Fixed | ResumePolicy::SameContent) => DifferenceKind::Fixed,
            Some(ResumePolicy::OnOff) if saved == 0.0 || current == 0.0 => DifferenceKind::Fixed,
            Some(ResumePolicy::Flag) if saved == true || current == true => DifferenceKind::Fixed,
            Some(
                ResumePolicy::Free
                | ResumePolicy::GlobalBatch
                | ResumePolicy::OnOff
                | ResumePolicy::Flag,
            ) => DifferenceKind::Free,
        };
        let format_value = |value| match value {
            Json::Null => "unset".into(),
            Json::String(text) => text,
            other => other.to_string(),
        };
        self.0.push(Difference {
            key,
            saved: format_value(saved),
            current: format_value(current),
            kind,
        });
    }
}
