//! Finds requests that have no effect.
//!
//! A request is an override, a nonzero loss weight or an optimizer key. Other keys of a file may be
//! unused, as in yacs. A saved config never contains a request.

mod backbone;
mod command;
mod inactive;
mod rule;
mod undeclared;

pub(crate) use backbone::find_inactive_requests_by_family;
pub use command::InputKind;
pub(crate) use inactive::find_inactive_requests;
pub(crate) use rule::{KeyKind, Rule};
pub(crate) use undeclared::describe_undeclared_request;

use crate::error::Error;
use crate::node::Node;
use crate::scalar;

/// The error for a request at `key` that nothing reads. `cause` is the reason.
fn build_error(node: &Node, key: &str, cause: &str) -> Error {
    let remedy = match node.origin.is_override() {
        true => "Remove the override".into(),
        false => format!("Remove the key from the file, or add the override '~{key}'"),
    };
    let message = format!("nothing reads this key: {cause}. {remedy}");
    node.origin.build_error(key, message)
}

/// Whether `node` is null, false or an empty collection.
fn is_disabled(node: &Node) -> bool {
    let json = node.to_json();
    node.is_unset()
        || json == false
        || json.as_array().is_some_and(Vec::is_empty)
        || json.as_object().is_some_and(|entries| entries.is_empty())
}

pub(crate) fn is_zero(node: &Node) -> bool {
    node.as_text().and_then(scalar::parse_float) == Some(0.0)
}
