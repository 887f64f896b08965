//! Invalid configs and data are reported before the first step, and unreadable samples are replaced.

use std::fs;

use crate::npz_dataset::{self, TRAIN_ON_FILES};
use crate::run_files::list_file_names;
use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

#[test]
fn invalid_input_is_reported_and_leaves_no_files() {
    let directory = TestDirectory::new();
    let run = directory.get_run("tiny");
    let assert_config_error = |arguments: &str, expected_substrings: &[&str]| {
        directory.assert_command(
            &format!("{TRAIN_ON_FILES} {arguments}"),
            2,
            expected_substrings,
        );
        let leftover_files = [
            list_file_names(&run.checkpoint_directory),
            list_file_names(&run.log_directory),
        ]
        .concat();
        assert!(
            leftover_files.iter().all(|name| name.starts_with(".lock")),
            "{arguments} left {leftover_files:?}"
        );
    };
    npz_dataset::write_files(&directory, |arrays| drop(arrays.remove(1)));
    assert_config_error("", &["people.npz", "scale"]);
    npz_dataset::write_files(&directory, |arrays| {
        arrays[0] = ("center", vec![10, 3], vec![20.0; 30])
    });
    assert_config_error("", &["people.npz", "center", "[10, 3]"]);
    npz_dataset::write_files(&directory, |arrays| arrays[2].2[70] = f32::NAN);
    assert_config_error("", &["people.npz row 7"]);

    npz_dataset::write_files(&directory, |_| {});
    fs::write(
        directory.get_path("invalid.bin"),
        "neither tensors nor arrays",
    )
    .unwrap();
    assert_config_error(
        "TRAIN.BATCH_SIZE=2.5",
        &["TRAIN.BATCH_SIZE", "an integer", "2.5"],
    );
    assert_config_error(
        "TRAIN.BATCHSIZE=2",
        &["TRAIN.BATCHSIZE", "TRAIN.BATCH_SIZE"],
    );
    assert_config_error(
        "DATASETS.TRAIN={}",
        &["DATASETS.TRAIN is empty; expected at least one dataset"],
    );
    assert_config_error("DATASETS.TRAIN.FILES.WEIGHT=0", &["WEIGHT"]);
    assert_config_error(
        "DATASETS.TRAIN.FILES.DATASET_FILE=missing.npz",
        &["DATASETS.TRAIN.FILES", "missing.npz"],
    );
    assert_config_error(
        "DATASETS.TRAIN.FILES.DATASET_FILE=invalid.bin",
        &["DATASETS.TRAIN.FILES", "invalid.bin"],
    );
    assert_config_error(
        "DATASETS.TRAIN.FILES.IMG_DIR=missing-images",
        &["IMG_DIR", "missing-images"],
    );
    assert_config_error(
        "DATASETS.TRAIN.FILES.IMG_DIR=.",
        &["IMG_DIR", "people-0000000.png"],
    );
    assert_config_error(
        "SMPL.MODEL_PATH=missing.npz",
        &["SMPL.MODEL_PATH", "missing.npz"],
    );
    assert_config_error("SMPL.MEAN_PARAMS=people.npz", &["SMPL.MEAN_PARAMS", "pose"]);
    assert_config_error(
        "MODEL.WEIGHTS=missing.safetensors",
        &["MODEL.WEIGHTS", "missing.safetensors"],
    );
    assert_config_error(
        "MODEL.BACKBONE.PRETRAINED_WEIGHTS=invalid.bin",
        &["PRETRAINED_WEIGHTS", "invalid.bin", "safetensors"],
    );
    assert_config_error(
        "GENERAL.SUMMARY_DIR=invalid.bin",
        &["cannot create the directory invalid.bin"],
    );

    // If any failed launch had created a run, this one would get a generated name.
    let stderr = directory.assert_command(
        &format!("{TRAIN_ON_FILES} GENERAL.RESUME=false GENERAL.TOTAL_STEPS=1"),
        0,
        &[],
    );
    assert!(!stderr.contains("warning"), "{stderr}");
    assert_eq!(run.list_saved_steps(), [1]);
}

#[test]
fn missing_or_invalid_config_file_is_reported() {
    let directory = TestDirectory::new();
    fs::write(
        directory.get_path("invalid.yaml"),
        "BASE: tiny.yaml\nTRAIN:\n  LR: fast\n",
    )
    .unwrap();
    for (file, expected_substring) in [
        ("missing.yaml", "missing.yaml"),
        ("invalid.yaml", "invalid.yaml:3: TRAIN.LR"),
    ] {
        assert_contains(
            &assert_exit_code(
                2,
                directory
                    .create_command(BATON)
                    .args(["--config", file])
                    .output(),
            ),
            &[expected_substring],
        );
    }
    assert_eq!(
        list_file_names(&directory.get_path("")),
        ["invalid.yaml", "tiny.yaml"]
    );
}

/// Writes the npz dataset and corrupts its fifth image. Returns that image's file name.
fn write_dataset_with_corrupt_image(directory: &TestDirectory) -> String {
    npz_dataset::write_files(directory, |_| {});
    let name = list_file_names(&directory.get_path("images")).swap_remove(4);
    fs::write(directory.get_path("images").join(&name), "not an image").unwrap();
    name
}

#[test]
fn exceeding_max_bad_samples_saves_the_last_completed_step() {
    // In the second case rank 1, which writes no checkpoints, loads the corrupt image.
    for arguments in [
        "TRAIN.BATCH_SIZE=3",
        "TRAIN.BATCH_SIZE=1 GENERAL.NUM_GPUS=3",
    ] {
        let directory = TestDirectory::new();
        let name = write_dataset_with_corrupt_image(&directory);
        let arguments =
            format!("{TRAIN_ON_FILES} {arguments} TRAIN.SHUFFLE=false GENERAL.MAX_BAD_SAMPLES=0");
        let stderr = directory.assert_command(&arguments, 1, &[&name, "MAX_BAD_SAMPLES is 0"]);
        assert_eq!(stderr.matches("error:").count(), 1, "{stderr}");
        assert_eq!(
            directory.get_run("tiny").list_saved_steps(),
            [1],
            "{stderr}"
        );
    }
}

#[test]
fn corrupt_image_is_reported_once_and_replaced_deterministically() {
    let directory = TestDirectory::new();
    let name = write_dataset_with_corrupt_image(&directory);
    let arguments = format!(
        "{TRAIN_ON_FILES} {} GENERAL.MAX_BAD_SAMPLES=1 GENERAL.TOTAL_STEPS=6 GENERAL.MIXED_PRECISION=false \
         TRAIN.BATCH_SIZE=4",
        TRAIN_ON_FILES.replace("TRAIN", "VAL")
    );
    let stderr = directory.assert_command(&arguments, 0, &[&name, "excluded from the validation"]);
    assert_eq!(
        stderr.matches("it is replaced by another sample").count(),
        1,
        "{stderr}"
    );
    let uninterrupted = directory.get_run("tiny");
    assert_eq!(
        uninterrupted.read_curve("train/unreadable").last(),
        Some(&1.0)
    );
    assert_eq!(uninterrupted.read_curve("val/unreadable"), [1.0, 1.0]);

    directory.run_training("resumed", &format!("{arguments} GENERAL.TOTAL_STEPS=3"));
    let resumed = directory.run_training("resumed", &format!("{arguments} GENERAL.NUM_WORKERS=3"));
    assert!(resumed.read_weights(6) == uninterrupted.read_weights(6));
    let two_ranks = directory.run_training(
        "two-ranks",
        &format!("{arguments} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=2"),
    );
    two_ranks.assert_curve_close(&uninterrupted, "train/loss", 1e-3);
    two_ranks.assert_curve_close(&uninterrupted, "train/unreadable", 0.0);
}

#[test]
fn check_counts_samples_and_lists_unreadable_files() {
    let directory = TestDirectory::new();
    let name = write_dataset_with_corrupt_image(&directory);
    let output = directory
        .create_baton_command(&format!("check {TRAIN_ON_FILES}"))
        .output()
        .unwrap();
    assert_contains(
        &String::from_utf8_lossy(&output.stdout),
        &[
            "DATASETS.TRAIN.FILES: 10 samples",
            &name,
            "9 readable, 1 unreadable",
            "5 readable, 0 unreadable",
        ],
    );
    assert_contains(
        &assert_exit_code(2, Ok(output)),
        &["1 of 15 samples cannot be read"],
    );
    directory.assert_command("check", 0, &[]);
}
