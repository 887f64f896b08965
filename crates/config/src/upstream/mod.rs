//! Compatibility with the unmodified configs of ProHMR, HMR 2.0, HaMeR and CameraHMR.

pub(crate) mod camerahmr;
mod hydra;
mod ignored_keys;
mod interpolate;
mod lightning;
mod optimizer_aliases;
mod unsupported;

pub(crate) use hydra::Composer;
pub(crate) use ignored_keys::{
    describe_ignored_setting, is_harmless_override, is_ignored_key, is_silently_ignored,
};
pub(crate) use interpolate::interpolate;
pub(crate) use lightning::{apply_exp_name, apply_num_nodes, translate_trainer_keys};
pub(crate) use optimizer_aliases::translate_optimizer_aliases;
pub(crate) use unsupported::{reject_unsupported_model, reject_unsupported_name};

use crate::node::Node;
use crate::tasks::LOSS_WEIGHT_ALIASES;

/// Renames the aliases of loss weights. It runs on each file and after each override, so that the
/// last assignment takes precedence under any alias.
pub(crate) fn resolve_aliases(root: &mut Node) {
    let Some(weights) = root.find_mut("LOSS_WEIGHTS").and_then(Node::as_map_mut) else {
        return;
    };
    for (alias, name, _) in LOSS_WEIGHT_ALIASES {
        if let Some(node) = weights.remove(alias).filter(|node| !node.is_unset()) {
            weights.remove(name);
            weights.or_insert(name, node);
        }
    }
}
