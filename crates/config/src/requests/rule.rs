//! A condition under which declared keys are read.

use super::{is_disabled, is_zero};
use crate::keys::ROOT_KEYS;
use crate::node::{Node, matches_pattern};
use crate::schema::find_key_by_path;
use crate::{parse, scalar};

/// Determines when a value in a file is a request. An override always is one.
#[derive(Clone, Copy)]
pub(crate) enum KeyKind {
    /// A request unless it is 0. Holds the keys that select the loss terms.
    LossWeight(&'static [&'static str]),
    /// A request unless it was disabled explicitly. Holds the keys that enable or disable it.
    Optimizer(&'static [&'static str]),
    /// Never a request.
    Other,
}

/// Keys that are read only under a condition.
pub(crate) struct Rule {
    /// Dotted keys or sections, separated by spaces. `*` is any one name.
    patterns: &'static str,
    kind: KeyKind,
    is_read: bool,
    pub(super) condition: String,
}

impl Rule {
    /// `is_read` is whether `condition` holds.
    pub fn new(
        patterns: &'static str,
        kind: KeyKind,
        is_read: bool,
        condition: impl Into<String>,
    ) -> Self {
        Self {
            patterns,
            kind,
            is_read,
            condition: condition.into(),
        }
    }

    /// Whether the key with the names `path` is among this rule's and is not read.
    pub(super) fn is_unread(&self, path: &[&str]) -> bool {
        !self.is_read && (self.patterns.split(' ')).any(|pattern| matches_pattern(pattern, path))
    }

    /// Whether `node`, the value of `key` in `root`, is a request.
    ///
    /// A printed config contains every key, so a default value next to its selector is not a request.
    pub(super) fn is_request(&self, key: &str, node: &Node, root: &Node) -> bool {
        let list_selectors = |keys: &'static [&str]| keys.iter().filter_map(|key| root.find(key));
        match self.kind {
            _ if !node.origin.is_user_input() || node.is_unset() => false,
            KeyKind::LossWeight(_) if is_zero(node) => false,
            _ if node.origin.is_override() => true,
            KeyKind::LossWeight(selectors) => {
                list_selectors(selectors).next().is_none() || !is_default(key, node)
            }
            KeyKind::Optimizer(selectors) => {
                let is_intended = |selector: &Node| {
                    selector.origin.is_override() || is_disabled(selector) || is_default(key, node)
                };
                !is_disabled(node) && !list_selectors(selectors).any(is_intended)
            }
            KeyKind::Other => false,
        }
    }
}

/// Whether `node` is the default number of `key`.
fn is_default(key: &str, node: &Node) -> bool {
    let default = find_key_by_path(&ROOT_KEYS, key).and_then(|key| key.default);
    let default = default.and_then(|text| parse::parse_value(text, &node.origin, key).ok());
    let number = node.as_text().and_then(scalar::parse_float);
    number.is_some() && default.is_some_and(|default| default.to_json().as_f64() == number)
}
