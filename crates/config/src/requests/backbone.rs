//! Requests whose effect depends on a `MODEL.BACKBONE.TYPE` that pretrained weights supply later.

use std::collections::HashSet;

use super::find_inactive_requests;
use crate::error::Error;
use crate::node::Node;
use crate::{BackboneKind, Settings};

/// [`find_inactive_requests`] for an unknown backbone family. Returns the errors that apply to
/// every family, then each other error with the family that it applies to.
pub(crate) fn find_inactive_requests_by_family(
    settings: &Settings,
    root: &Node,
    referenced_paths: &HashSet<String>,
) -> (Vec<Error>, Vec<(BackboneKind, Error)>) {
    let mut conditional_errors = Vec::new();
    let mut common_errors: Option<Vec<Error>> = None;
    for kind in [BackboneKind::Resnet, BackboneKind::Vit] {
        let mut settings = settings.clone();
        settings.model.backbone.kind = kind;
        let errors = find_inactive_requests(&settings, root, referenced_paths);
        let messages: HashSet<_> = errors.iter().map(Error::to_string).collect();
        (common_errors.get_or_insert_with(|| errors.clone()))
            .retain(|error| messages.contains(&error.to_string()));
        conditional_errors.extend(errors.into_iter().map(|error| (kind, error)));
    }
    let common_errors = common_errors.unwrap_or_default();
    let common_messages: HashSet<_> = common_errors.iter().map(Error::to_string).collect();
    conditional_errors.retain(|(_, error)| !common_messages.contains(&error.to_string()));
    (common_errors, conditional_errors)
}
