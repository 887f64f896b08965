use std::path::{Path, PathBuf};

use baton_config::{Augmentation, Config, DatasetEntry, DatasetKind};
use baton_people::{LabelRules, Skeleton};
use serde_json::{Value, json};

pub use crate::data_support::*;

/// The path of a label file in this crate's `fixtures/`.
pub fn get_label_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/people/fixtures")
        .join(name)
}

/// An entry whose images are the fixtures.
pub fn create_entry(kind: DatasetKind, dataset_file: PathBuf) -> DatasetEntry {
    let entry = json!({"TYPE": kind.as_str(), "DATASET_FILE": dataset_file, "IMG_DIR": get_fixture_path("")});
    parse_config(json!({"DATASETS": {"TRAIN": {"PEOPLE": entry}}}))
        .datasets
        .train[0]
        .clone()
}

pub fn parse_config(tree: Value) -> Config {
    Config::from_yaml(&tree.to_string(), &[]).unwrap()
}

/// The minimal config that trains on hands.
pub fn create_hand_config_tree() -> Value {
    json!({"MODEL": {"MANO_HEAD": {"TYPE": "transformer_decoder"}}, "MANO": {"MODEL_PATH": "mano"}})
}

pub fn create_disabled_augmentation() -> Augmentation {
    Augmentation {
        scale_factor: 0.0,
        rot_factor: 0.0,
        rot_aug_rate: 0.0,
        trans_factor: 0.0,
        trans_aug_rate: 0.0,
        color_scale: 0.0,
        do_flip: false,
        flip_aug_rate: 0.0,
        extreme_crop_aug_rate: 0.0,
        extreme_crop_aug_level: 0,
        ..parse_config(json!({})).datasets.config.clone()
    }
}

/// Rules that accept the shape values of any body.
pub fn create_rules(skeleton: &'static Skeleton) -> LabelRules {
    LabelRules::new(skeleton, if skeleton.is_one_sided { 0 } else { 39 })
}

/// An entry for the tar shards of `pattern`.
pub fn create_shard_entry(pattern: &Path) -> DatasetEntry {
    let entry = json!({"TYPE": "ImageDataset", "URLS": pattern});
    parse_config(json!({"DATASETS": {"TRAIN": {"PEOPLE": entry}}}))
        .datasets
        .train[0]
        .clone()
}
