//! Other training code's names for the optimizer's keys.

use super::lightning::copy_value;
use crate::compose::Diagnostics;
use crate::node::Node;

/// Baton's key, and its aliases.
#[rustfmt::skip]
const ALIASES: [(&str, &[&str]); 5] = [
    ("TRAIN.ADAM_BETAS", &["TRAIN.BETAS", "TRAIN.OPT_BETAS"]),
    ("TRAIN.ADAM_EPSILON", &["TRAIN.EPS", "TRAIN.ADAM_EPS", "TRAIN.OPT_EPS"]),
    ("TRAIN.MIN_LR", &["TRAIN.ETA_MIN"]),
    ("TRAIN.BACKBONE_LR_MULTIPLIER", &["TRAIN.BACKBONE_LR_FACTOR", "MODEL.BACKBONE.LR_MULT"]),
    ("TRAIN.LAYER_DECAY", &["TRAIN.LAYER_DECAY_RATE", "MODEL.BACKBONE.LAYER_DECAY"]),
];

/// Moves each alias to Baton's key, unless a run saved it or a custom task may give it another meaning.
pub(crate) fn translate_optimizer_aliases(root: &mut Node, diagnostics: &mut Diagnostics) {
    if (root.find("MODEL.TASK")).is_some_and(|task| task.has_text("custom")) {
        return;
    }
    for (key, aliases) in ALIASES {
        for alias in aliases {
            let node = root.find_set(alias).cloned();
            if let Some(node) = node.filter(|node| node.origin.is_user_input()) {
                root.take(alias);
                copy_value(root, alias, key, node, diagnostics);
            }
        }
    }
}
