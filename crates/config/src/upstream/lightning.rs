//! Hydra's `exp_name`, and the settings of Lightning's `trainer` section that have an equivalent here.

use crate::compose::Diagnostics;
use crate::node::{Node, Value};
use crate::scalar;

/// Converts a Lightning value to a Baton value, if it has an equivalent.
type Convert = fn(&Node) -> Option<String>;

/// Lightning's key, Baton's key, and the conversion of the value.
const EQUIVALENTS: [(&str, &str, Convert); 13] = [
    ("accelerator", "GENERAL.ALLOW_CUDA", convert_accelerator),
    ("devices", "GENERAL.NUM_GPUS", convert_count),
    ("devices", "GENERAL.DEVICES", convert_devices),
    ("sync_batchnorm", "GENERAL.USE_SYNCBN", copy_text),
    ("precision", "GENERAL.MIXED_PRECISION", convert_precision),
    ("precision", "GENERAL.HALF_TYPE", |node| {
        node.as_text()?.starts_with("bf16").then(|| "bf16".into())
    }),
    ("max_steps", "GENERAL.TOTAL_STEPS", convert_count),
    ("log_every_n_steps", "GENERAL.LOG_STEPS", copy_text),
    ("val_check_interval", "GENERAL.VAL_STEPS", convert_count),
    ("limit_val_batches", "GENERAL.VAL_BATCHES", |node| {
        convert_count(node).or((node.as_text()? == "1.0").then(|| "null".into()))
    }),
    ("accumulate_grad_batches", "TRAIN.ACCUMULATE", copy_text),
    ("gradient_clip_val", "TRAIN.GRAD_CLIP_VAL", copy_text),
    ("max_epochs", "TRAIN.NUM_EPOCHS", convert_count),
];

/// Moves each such setting to Baton's key. One without an equivalent remains as an unread key.
pub(crate) fn translate_trainer_keys(root: &mut Node, diagnostics: &mut Diagnostics) {
    let Some(trainer) = root.find("trainer").cloned() else {
        return;
    };
    for (name, target_key, convert) in EQUIVALENTS {
        let Some(node) = trainer.find(name) else {
            continue;
        };
        let source_key = format!("trainer.{name}");
        if let Some(text) = convert(node).filter(|_| !node.is_unset()) {
            let value = Value::from_plain_scalar(&text).into_node(&node.origin);
            copy_value(root, &source_key, target_key, value, diagnostics);
        } else if !node.is_unset() {
            continue;
        }
        root.take(&source_key);
    }
}

/// Moves `trainer.num_nodes` to `GENERAL.WORLD_SIZE`, once `GENERAL.NUM_GPUS` is final.
pub(crate) fn apply_num_nodes(root: &mut Node, diagnostics: &mut Diagnostics) {
    const KEY: &str = "trainer.num_nodes";
    let Some(node) = root.find(KEY).cloned() else {
        return;
    };
    if !node.is_unset() && read_integer(&node) != Some(1) {
        let is_auto = (root.find("GENERAL.DEVICES")).is_some_and(|node| node.has_text("auto"));
        let gpu_count = root
            .find("GENERAL.NUM_GPUS")
            .and_then(read_integer)
            .unwrap_or(1);
        let world_size =
            read_integer(&node).and_then(|node_count| node_count.checked_mul(gpu_count));
        let Some(world_size) = world_size.filter(|_| !is_auto) else {
            return;
        };
        let value = Value::from_plain_scalar(&world_size.to_string()).into_node(&node.origin);
        copy_value(root, KEY, "GENERAL.WORLD_SIZE", value, diagnostics);
    }
    root.take(KEY);
}

/// Copies `exp_name` to `GENERAL.RUN_NAME`, and returns whether there is one. Without
/// `has_run_name`, that key holds only its default.
pub(crate) fn apply_exp_name(
    root: &mut Node,
    has_run_name: bool,
    diagnostics: &mut Diagnostics,
) -> bool {
    // A saved config has the name that its run was given.
    let Some(name) = (root
        .find_set("exp_name")
        .filter(|name| name.origin.is_user_input()))
    .cloned() else {
        return false;
    };
    if !has_run_name {
        root.take("GENERAL.RUN_NAME");
    }
    copy_value(root, "exp_name", "GENERAL.RUN_NAME", name, diagnostics);
    true
}

/// Sets `target_key` to `value`, which comes from upstream's `source_key`. An existing value of
/// `target_key` takes precedence, unless it comes from a file and `value` from an override.
pub(super) fn copy_value(
    root: &mut Node,
    source_key: &str,
    target_key: &str,
    value: Node,
    diagnostics: &mut Diagnostics,
) {
    let clip_switch =
        (root.find("TRAIN.CLIP_GRAD")).filter(|_| target_key == "TRAIN.GRAD_CLIP_VAL");
    let existing = root.find(target_key).or(clip_switch);
    let Some(existing) =
        existing.filter(|node| node.origin.is_override() || !value.origin.is_override())
    else {
        if let Ok(slot) = root.find_or_insert(target_key, &value.origin) {
            *slot = value;
        }
        return;
    };
    if existing.to_json() == value.to_json() {
        return;
    }
    if value.origin.is_override() {
        let message = format!("contradicts {}; remove one of them", existing.origin);
        (diagnostics.ignored_requests).push(value.origin.build_error(source_key, message));
    } else if !existing.origin.is_override() {
        diagnostics.warnings.push(format!(
            "{}: {source_key} is ignored in favor of the value at {}.",
            value.origin, existing.origin
        ));
    }
}

fn copy_text(node: &Node) -> Option<String> {
    node.as_text().map(Into::into)
}

fn read_integer(node: &Node) -> Option<usize> {
    scalar::parse_integer(node.as_text()?)
}

/// A count above 0. In Lightning, 1.0 is an entire epoch, and -1 is no limit.
fn convert_count(node: &Node) -> Option<String> {
    let min = if node.as_text()?.contains('.') { 2 } else { 1 };
    copy_text(node).filter(|_| read_integer(node) >= Some(min))
}

/// `auto`, -1, a list of indices, or indices with commas in one string.
fn convert_devices(node: &Node) -> Option<String> {
    match node.as_text() {
        _ if node.has_text("auto") || node.has_text("-1") => Some("auto".into()),
        Some(text) => text.contains(',').then(|| format!("[{text}]")),
        None => matches!(node.value, Value::List(_)).then(|| node.to_json().to_string()),
    }
}

fn convert_accelerator(node: &Node) -> Option<String> {
    match node.as_text()?.to_lowercase().as_str() {
        "gpu" | "cuda" | "auto" => Some("true".into()),
        "cpu" => Some("false".into()),
        _ => None,
    }
}

fn convert_precision(node: &Node) -> Option<String> {
    match node.as_text()?.to_lowercase().as_str() {
        "16" | "16-mixed" | "bf16" | "bf16-mixed" => Some("true".into()),
        "32" | "32-true" => Some("false".into()),
        _ => None,
    }
}
