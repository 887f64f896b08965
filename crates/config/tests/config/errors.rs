//! The error messages for invalid input.

use baton_config::Config;

use crate::{assert_error, to_strings};

#[track_caller]
pub fn assert_rejected(yaml: &str, expected_substrings: &[&str]) {
    assert_error(Config::from_yaml(yaml, &[]), expected_substrings);
}

#[test]
fn an_error_names_the_location_the_key_and_the_valid_values() {
    let error = Config::from_yaml("TRAIN:\n  LR: 1\n  batch_size: 2.5", &[]).unwrap_err();
    assert_eq!(
        error.to_string(),
        "<yaml>:3: TRAIN.BATCH_SIZE: expected an integer, from 1 to 1000000; found `2.5`"
    );
}

#[test]
fn bad_overrides_are_rejected() {
    for (argument, substring) in [
        (
            "TRAIN.LR=nan",
            "override `TRAIN.LR=nan`: TRAIN.LR: expected a number",
        ),
        ("TRAIN.LR=0,001", "found `0,001`"),
        ("TRAIN.LR=", "found no value"),
        ("TRAIN.EMA=1", "below 1"),
        ("TRAIN.SHUFFLE=maybe", "true or false"),
        ("TRAIN.SCHEDULE=linear", "`constant`, `cosine` or `step`"),
        ("TRAIN.SCHEDULE=step", "needs TRAIN.LR_STEPS"),
        ("TRAIN.LR_STEPS=[2, 2]", "ascending order"),
        (
            "TRAIN={OPTIMIZER: sgd, NESTEROV: yes, MOMENTUM: 0}",
            "TRAIN.MOMENTUM above 0",
        ),
        ("TRAIN=3", "a mapping"),
        ("GENERAL.SEED=-1", "0 or more"),
        ("GENERAL.SEED=1e30", "an integer"),
        ("GENERAL.CHECKPOINT_SAVE_TOP_K=0", "or -1"),
        ("GENERAL.RUN_NAME=..", "one directory name"),
        ("GENERAL.RUN_NAME=a/b", "one directory name"),
        (
            "GENERAL={WORLD_SIZE: 2, LOCAL_RANK: 2}",
            "below GENERAL.WORLD_SIZE",
        ),
        ("MODEL.IMAGE_STD=[1, 1]", "3 numbers"),
        ("MODEL.IMAGE_MEAN=[124, 116, 104]", "from 0 to 1"),
        ("MODEL.BACKBONE.NUM_LAYERS=20", "18, 34, 50"),
        (
            "SMPL.MODEL_PATH=${SMPL.DATA_DIR}/smpl",
            "cannot be part of text",
        ),
        (
            "DATASETS.TRAIN.A.WEIGHT=1",
            "DATASETS.TRAIN.A: needs a TYPE",
        ),
        (
            "DATASETS.VAL.A={TYPE: CocoKeypoints, DATASET_FILE: a}",
            "A.IMG_DIR: missing",
        ),
        (
            "DATASETS.VAL.A={TYPE: Synthetic, IMG_DIR: a}",
            "reads no files",
        ),
        (
            "DATASETS.VAL.A={TYPE: ImageDataset, URLS: a.tar, IMG_DIR: a}",
            "conflicts with URLS",
        ),
        (
            "DATASETS.TRAIN.A={TYPE: Synthetic, WEIGHT: 0}",
            "every WEIGHT is 0",
        ),
        ("TRAIN.LR", "has no value"),
        ("--lr=1", "dotted key"),
        ("BASE=a.yaml", "only be set in a file"),
    ] {
        assert_error(
            Config::from_yaml("", &to_strings(&[argument])),
            &[substring],
        );
    }
}

#[test]
fn typo_errors_suggest_the_key() {
    for (yaml, suggestion) in [
        ("TRAIN: {BATCHSIZE: 1}", "`TRAIN.BATCH_SIZE`"),
        ("TRAIN: {weigth_decay: 1}", "`TRAIN.WEIGHT_DECAY`"),
        ("TRAIN: {LEARNING_RATE: 1}", "`TRAIN.LR`"),
        ("TRAIN: {NUM_WORKER: 1}", "`GENERAL.NUM_WORKERS`"),
        ("GENERAL: {LR: 1}", "`TRAIN.LR`"),
        ("TRAIN: {LR\u{200b}: 1}", "`TRAIN.LR`"),
        ("TRAIN.LR: 1", "`TRAIN.LR`? In a file"),
        ("seed: 1", "`GENERAL.SEED`"),
        ("TRIAN: {}", "`TRAIN`"),
        ("TRAINING: {LR: 1}", "`TRAIN`"),
        ("extras: {FOCAL_LENGTH: 1}", "`EXTRA`"),
        ("BACKBONE: {FREEZE: true}", "`MODEL.BACKBONE`"),
        ("DATASETS: {ROT_FACTOR: 1}", "`DATASETS.CONFIG.ROT_FACTOR`"),
        ("DATASETS: {REGISTY: a}", "`DATASETS.REGISTRY`"),
        (
            "DATASETS: {VAL: {a: {TPYE: Synthetic}}}",
            "`DATASETS.VAL.a.TYPE`",
        ),
    ] {
        assert_rejected(yaml, &["<yaml>:1: ", &format!("did you mean {suggestion}")]);
    }
}

#[test]
fn malformed_yaml_is_rejected() {
    assert_rejected(
        "TRAIN:\n  LR: 1\n  lr: 2",
        &["<yaml>:3: TRAIN.lr: duplicate key, first at <yaml>:2"],
    );
    assert_rejected("A: 1\nB: [1,\nC: }", &["<yaml>:3", "not valid YAML"]);
    assert_rejected("A: 1\n---\nB: 2", &["<yaml>:3", "second YAML document"]);
    assert_rejected("A: 1\n\0B: 2", &["<yaml>:2", "UTF-8"]);
    assert_rejected("A: !include b.yaml", &["!include"]);
    assert_rejected("- 1", &["expected a mapping"]);
    assert_rejected("A: &a [*a]", &["its own anchor"]);
}

#[test]
fn typos_that_yaml_would_accept_are_rejected() {
    assert_rejected("TRAIN: {LR: 0,001}", &["TRAIN.001", "a comma ends a value"]);
    assert_rejected("GENERAL: {TOTAL_STEPS: 12,000}", &["a comma ends a value"]);
    assert_rejected("TRAIN: {LR:1e-4}", &["a colon and a space"]);
    assert_rejected("TRAIN: {LR = 1e-4}", &["a colon and a space"]);
    assert_rejected(
        r#"GENERAL: {CHECKPOINT_DIR: "D:\runs"}"#,
        &["CHECKPOINT_DIR", "backslash"],
    );
}

#[test]
fn with_rejects_a_misspelled_key_but_accepts_saved_class_names() {
    let config = baton_config::Config::from_yaml("{}", &[]).unwrap();
    let error = config.with("TRAIN.BATCHSIZE", 8.into()).unwrap_err();
    assert!(error.to_string().contains("TRAIN.BATCH_SIZE"), "{error}");
    let named = config.with("MODEL.CLASSES", vec!["cat\tdog"].into());
    assert_eq!(named.unwrap().model.classes, ["cat\tdog"]);
}

#[test]
fn every_dataset_type_checks_its_keys() {
    for (entry, expected) in [
        ("ImageDataset, DATASET_FILE: a", "IMG_DIR: missing"),
        (
            "ImageDataset, URLS: a, HAND_SIDE: left",
            "only CocoKeypoints reads it",
        ),
        ("ImageDataset, URLS: a, ROTATE_IMAGES: true", "not to URLS"),
        ("ImageDataset, URLS: a, FLAT_HAND_MEAN: true", "not to URLS"),
        ("CocoKeypoints, URLS: a", "only ImageDataset reads it"),
        (
            "ImageFolder, DATASET_FILE: a",
            "ImageFolder reads only IMG_DIR",
        ),
        ("ImageList, IMG_DIR: a", "DATASET_FILE: missing"),
        ("Voc", "IMG_DIR: missing"),
        ("CocoBoxes, ANNOTATION_DIR: a", "only Voc reads it"),
        ("Synthetic, DATASET_FILE: a", "Synthetic reads no files"),
        (
            "Custom, PADDED_BOXES: true",
            "only ImageDataset and CocoKeypoints read it",
        ),
    ] {
        assert_rejected(
            &format!("DATASETS: {{VAL: {{A: {{TYPE: {entry}}}}}}}"),
            &[expected],
        );
    }
}
