//! Requests among the keys that Baton does not declare.

use super::{build_error, is_disabled, is_zero};
use crate::error::Error;
use crate::node::Node;
use crate::upstream::{describe_ignored_setting, is_harmless_override};

/// Words that mark an optimizer key in any of [`CHECKED_SECTIONS`], or as a name at the root.
const OPTIMIZER_WORDS: &str = "LR LRS OPT OPTIM OPTIMIZER OPTIMISER SOLVER SCHEDULER ADAM ADAMW SGD \
                               AMSGRAD NESTEROV WARMUP DECAY WD MILESTONES";
/// Words that mark one only in `TRAIN`, since a model's keys use them in other senses.
const TRAIN_OPTIMIZER_WORDS: &str =
    "BETA BETAS EPS EPSILON MOMENTUM DAMPENING GAMMA SCHEDULE CLIP GRAD GRADIENT EMA LEARNING";
/// The names in a custom section are not interpreted.
const CHECKED_SECTIONS: [&str; 5] = ["TRAIN", "MODEL", "GENERAL", "CLASSIFY", "DETECT"];

/// The error to report if nothing reads `node`, the value of the undeclared key at `path`.
/// `None` if the value is not a request.
pub(crate) fn describe_undeclared_request(path: &str, node: &Node) -> Option<Error> {
    if !node.origin.is_user_input() || is_harmless_override(path, node) {
        return None;
    }
    let upper_path = path.to_uppercase();
    let section = upper_path.split('.').next().unwrap_or_default();
    let has_word = |text: &str, words: &str| {
        let mut parts = text.split(|character: char| !character.is_alphabetic());
        parts.any(|part| words.split(' ').any(|word| word == part))
    };
    let checked_text = match CHECKED_SECTIONS.contains(&section) {
        true => &upper_path,
        false => section,
    };
    let is_loss_weight = has_word(checked_text, "LOSS LOSSES")
        && has_word(&upper_path, "WEIGHT WEIGHTS LAMBDA COEF");
    let is_optimizer_key = has_word(checked_text, OPTIMIZER_WORDS)
        || section == "TRAIN" && has_word(&upper_path, TRAIN_OPTIMIZER_WORDS);
    let cause = if is_loss_weight {
        (!is_zero(node) && !is_disabled(node)).then_some("the task has no such loss term")
    } else if let Some(cause) = describe_ignored_setting(path, node) {
        Some(cause)
    } else if is_optimizer_key && !is_disabled(node) {
        Some("Baton's optimizer has no such setting; `baton config` lists those of TRAIN")
    } else {
        (node.origin.is_override()).then_some("it is not one of Baton's keys or of the task's")
    };
    cause.map(|cause| build_error(node, path, cause))
}
