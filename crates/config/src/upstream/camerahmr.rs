//! CameraHMR's SMPL config. Its code holds the model and the paths, which the preset supplies here.

use crate::error::Result;
use crate::files::ConfigSource;
use crate::map::Map;
use crate::node::{Node, Value};
use crate::requests::is_zero;

const PRESET: &str = "camerahmr.yaml";
/// The weight of the 2D keypoints in the crop, which no other project's config has.
const CROP_WEIGHT_KEY: &str = "LOSS_WEIGHTS.KEYPOINTS_2D_CROP";
/// Baton's name for that weight. In CameraHMR it weights another term, in the full image.
const WEIGHT_KEY: &str = "LOSS_WEIGHTS.KEYPOINTS_2D";

/// The keys of the preset that CameraHMR hard-codes.
const HARD_CODED_KEYS: [&str; 9] = [
    "MODEL.CAMERA",
    "MODEL.BACKBONE.TYPE",
    "MODEL.BACKBONE.PRETRAINED_WEIGHTS",
    "MODEL.SMPL_HEAD.TRANSFORMER_INPUT",
    "SMPL.MODEL_PATH",
    "SMPL.JOINT_REGRESSOR_EXTRA",
    "SMPL.JOINT_REGRESSOR_H36M",
    "SMPL.MEAN_PARAMS",
    "DATASETS.REGISTRY",
];

/// Keys that CameraHMR does not read with SMPL.
const UNUSED_KEYS: [&str; 6] = [
    "LOSS_WEIGHTS.LEFT_HAND_POSE",
    "LOSS_WEIGHTS.RIGHT_HAND_POSE",
    "LOSS_WEIGHTS.JAW_POSE",
    "LOSS_WEIGHTS.LEYE_POSE",
    "LOSS_WEIGHTS.REYE_POSE",
    "DATASETS.CONFIG.VERTS2D",
];

/// The weights of loss terms that Baton lacks. One that is not 0 stays, and is reported as unread.
const DISABLED_WEIGHTS: [&str; 5] = [
    "LOSS_WEIGHTS.VERTS2D",
    "LOSS_WEIGHTS.VERTS2D_CROP",
    "LOSS_WEIGHTS.VERTS_2D_NORM",
    "LOSS_WEIGHTS.KEYPOINTS_2D_NORM",
    "LOSS_WEIGHTS.TRANS_LOSS",
];

/// A key, the only value that Baton implements, and the message for any other.
const FIXED_VALUES: [(&str, &str, &str); 3] = [
    (
        "MODEL.TYPE",
        "smpl",
        "expected smpl; Baton does not have CameraHMR's SMPL-X head",
    ),
    (
        "TRAIN.LOSS_TYPE",
        "l1",
        "expected l1, the only loss on keypoints and vertices",
    ),
    (
        "MODEL.FINETUNE",
        "false",
        "expected false; to start from a checkpoint, set MODEL.WEIGHTS",
    ),
];

/// Keys that list dataset names joined by `_`, and the splits that they select.
const DATASET_LISTS: [(&str, &str); 2] = [
    ("DATASETS.DATASETS_AND_RATIOS", "DATASETS.TRAIN"),
    ("DATASETS.VAL_DATASETS", "DATASETS.VAL"),
];

/// If the files in `root` are CameraHMR configs, converts them to Baton's keys and returns true.
pub(crate) fn convert_files(root: &mut Node) -> Result<bool> {
    let is_custom = (root.find("MODEL.TASK")).is_some_and(|task| task.has_text("custom"));
    if is_custom || root.find_set(CROP_WEIGHT_KEY).is_none() {
        return Ok(false);
    }
    if let Some(weight) = root.find_set(WEIGHT_KEY).filter(|&node| !is_zero(node)) {
        let message = "expected 0; Baton has the 2D loss only in the crop, KEYPOINTS_2D_CROP";
        return Err(weight.origin.build_error(WEIGHT_KEY, message));
    }
    let preset = ConfigSource::from_preset(PRESET.as_ref());
    let mut preset = preset.expect("the binary embeds the presets").parse()?;
    for key in HARD_CODED_KEYS {
        root.set_default(key, preset.take(key).expect("the preset has the key"));
    }
    for key in UNUSED_KEYS {
        root.take(key);
    }
    translate_keys(root)?;
    Ok(true)
}

/// Replaces CameraHMR's keys with Baton's keys. It runs again after the overrides, which may use either.
pub(crate) fn translate_keys(root: &mut Node) -> Result<()> {
    for (key, expected, message) in FIXED_VALUES {
        if let Some(node) = root.take(key).filter(|node| !node.has_text(expected)) {
            return Err(node.origin.build_error(key, message));
        }
    }
    for key in DISABLED_WEIGHTS {
        if root.find(key).is_some_and(is_zero) {
            root.take(key);
        }
    }
    if let Some(weight) = root.take(CROP_WEIGHT_KEY) {
        replace_value(root, WEIGHT_KEY, weight)?;
    }
    for (key, split) in DATASET_LISTS {
        if let Some(list) = root.take(key) {
            replace_value(root, split, parse_dataset_list(&list, key, split)?)?;
        }
    }
    Ok(())
}

fn replace_value(root: &mut Node, key: &str, node: Node) -> Result<()> {
    let slot = root.find_or_insert(key, &node.origin)?;
    *slot = node;
    Ok(())
}

/// One empty entry for each name in `list`, which the registry fills in.
fn parse_dataset_list(list: &Node, key: &str, split: &str) -> Result<Node> {
    let mut entries = Map::for_key(split);
    if !list.is_unset() {
        let text = (list.as_text())
            .ok_or_else(|| list.build_mismatch_error(key, "dataset names joined by `_`"))?;
        for name in text.split('_') {
            if entries.get(name).is_some() {
                let message =
                    format!("lists `{name}` twice; give each entry of {split} a WEIGHT instead");
                return Err(list.origin.build_error(key, message));
            }
            entries.or_insert(name, Value::Null.into_node(&list.origin));
        }
    }
    Ok(Value::Map(entries).into_node(&list.origin))
}
