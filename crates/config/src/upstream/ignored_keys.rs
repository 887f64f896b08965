//! Keys of upstream's files that have no effect on its training, or no meaning in Baton.

use crate::node::{Node, matches_pattern};
use crate::scalar;

/// Patterns in upstream's spelling, with `*` for any one name. Each matches all keys below it.
const IGNORED_KEYS: &[&str] = &[
    "task_name",
    "exp_name",
    "tags",
    "test",
    "local",
    "paths",
    "hydra",
    "extras.ignore_warnings",
    "extras.enforce_tags",
    "extras.print_config",
    "trainer._target_",
    "trainer.default_root_dir",
    "trainer.deterministic",
    "trainer.move_metrics_to_cpu",
    "trainer.num_sanity_val_steps",
    "trainer.strategy",
    "trainer.track_grad_norm",
    "trainer.benchmark",
    "trainer.detect_anomaly",
    "trainer.enable_checkpointing",
    "trainer.enable_model_summary",
    "trainer.enable_progress_bar",
    "trainer.logger",
    "trainer.min_epochs",
    "trainer.min_steps",
    "trainer.profiler",
    "TRAIN.LOSS_REDUCTION",
    "TRAIN.POSE_2D_NOISE_RATIO",
    "MODEL.ADD_NECK",
    "MODEL.BACKBONE.OUT_CHANNELS",
    "MODEL.SMPL_HEAD.IN_CHANNELS",
    "MODEL.MANO_HEAD.IN_CHANNELS",
    "MANO.GENDER",
    "MANO.CREATE_BODY_POSE",
    "DATASETS.*.*.USE_HIPS",
    "DATASETS.*.*.MEAN_STATS",
    "DATASETS.*.*.epoch_size",
    "DATASETS.*.*.resampled",
    "DATASETS.*.*.cache_dir",
    DROPOUT,
];

/// Only ProHMR's lifting has it, so a user who sets it for another model expects an effect.
const DROPOUT: &str = "MODEL.BACKBONE.DROPOUT";

/// Ignored only while they are null or empty.
const IGNORED_KEYS_IF_EMPTY: [&str; 3] = ["seed", "ckpt_path", "trainer"];

/// Whether the undeclared key at `path` is an ignored key. Such a key is saved, and is not a typo.
pub(crate) fn is_ignored_key(path: &str, node: &Node) -> bool {
    let names = Vec::from_iter(path.split('.'));
    let is_empty = node.is_null() || node.as_map().is_some() && node.entries().next().is_none();
    IGNORED_KEYS
        .iter()
        .any(|pattern| matches_pattern(pattern, &names))
        || is_empty && IGNORED_KEYS_IF_EMPTY.contains(&path)
}

/// Whether a value is ignored without being listed as unread. An override is listed, and so is a
/// key in a `TEST` or `LOCAL` section, where upstream has only a flag and an empty mapping.
pub(crate) fn is_silently_ignored(path: &str, node: &Node) -> bool {
    let upper_path = path.to_uppercase();
    let is_intentional = [DROPOUT, "TEST.", "LOCAL."]
        .iter()
        .any(|prefix| upper_path.starts_with(prefix));
    is_ignored_key(path, node) && !is_intentional && !node.origin.is_override()
}

/// Why Baton cannot apply `node`, if it is the value of an upstream key that requests a different result.
pub(crate) fn describe_ignored_setting(path: &str, node: &Node) -> Option<&'static str> {
    let is_disabled = node.is_unset() || node.as_text().and_then(scalar::parse_bool) == Some(false);
    let number = node.as_text().and_then(scalar::parse_float);
    match path.to_uppercase().as_str() {
        "TRAIN.LOSS_REDUCTION" if !node.has_text("mean") => Some("losses are always means"),
        "MODEL.ADD_NECK" if !is_disabled => Some("Baton's models have no neck"),
        DROPOUT if !is_disabled && number != Some(0.0) => {
            Some("backbones have no dropout; see MODEL.BACKBONE.DROP_PATH_RATE")
        }
        "CKPT_PATH" if !is_disabled => {
            Some("a run resumes from its checkpoints, and starts from MODEL.WEIGHTS")
        }
        // Lightning's defaults.
        "TRAINER.MAX_STEPS" | "TRAINER.MAX_EPOCHS" if number == Some(-1.0) => None,
        "TRAINER.LIMIT_TRAIN_BATCHES" | "TRAINER.LIMIT_TEST_BATCHES" if node.has_text("1.0") => {
            None
        }
        "TRAINER.CHECK_VAL_EVERY_N_EPOCH" if number == Some(1.0) => None,
        "TRAINER.OVERFIT_BATCHES" if number == Some(0.0) => None,
        "TRAINER.GRADIENT_CLIP_ALGORITHM" if node.has_text("norm") => None,
        key if key.starts_with("TRAINER.") && !is_ignored_key(path, node) => {
            let is_request = !node.is_unset() && node.to_json() != false;
            is_request
                .then_some("Baton has no equivalent of this Lightning setting or of its value")
        }
        _ => None,
    }
}

/// Whether an override of the undeclared key at `path` cannot change a result: Hydra's label of a
/// job, or a data-parallel strategy, which is the one that Baton uses.
pub(crate) fn is_harmless_override(path: &str, node: &Node) -> bool {
    let text = node.as_text().unwrap_or_default().to_lowercase();
    match path.to_uppercase().as_str() {
        "TASK_NAME" => true,
        "TRAINER.STRATEGY" => text == "auto" || text.starts_with("ddp"),
        _ => false,
    }
}
