//! Exit code 0 means that the result is valid.

use super::{create_classifier, run_shell};
use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

const DIVERGING: &str = "TRAIN.OPTIMIZER=sgd TRAIN.LR=1e30";

#[test]
fn unreadable_samples_are_limited_by_their_fraction() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    run_shell(&directory, ": > train/red/00.png; : > val/red/00.png");
    directory.assert_command(
        "GENERAL.TOTAL_STEPS=12",
        0,
        &["unreadable training samples: 1"],
    );

    run_shell(&directory, ": > val/red/01.png");
    let expected = [
        "2 of 16 samples of DATASETS.VAL.PRIMARY",
        "MAX_BAD_FRACTION",
    ];
    directory.assert_command("eval", 2, &expected);
    directory.assert_command("GENERAL.TOTAL_STEPS=13", 1, &expected);
    assert_eq!(directory.get_run("tiny").find_latest_step(), 13);
    directory.assert_command("eval GENERAL.MAX_BAD_FRACTION=0.2", 0, &[]);

    run_shell(&directory, ": > train/red/01.png");
    directory.assert_command(
        "GENERAL.TOTAL_STEPS=30",
        1,
        &["2 of 16 samples of DATASETS.TRAIN.PRIMARY"],
    );
}

#[test]
fn diverged_model_fails_in_every_task() {
    for task in ["hmr", "classify", "detect"] {
        let directory = TestDirectory::with_resnet();
        let model = format!("MODEL.TASK={task} MODEL.IMAGE_SIZE=64");
        let arguments = format!("{model} {DIVERGING} GENERAL.TOTAL_STEPS=2");
        directory.assert_command(&arguments, 1, &["diverged", "not finite"]);
        directory.assert_command(&format!("eval {model}"), 1, &["not finite"]);
        directory.assert_command(
            &format!("eval {model} --weights best"),
            2,
            &["no best checkpoint"],
        );
    }
}

#[test]
fn diverged_model_fails_without_validation_and_on_relaunch() {
    let directory = create_classifier();
    for _ in 0..2 {
        directory.assert_command(&format!("{DIVERGING} ~DATASETS.VAL"), 1, &["diverged"]);
    }
}

#[test]
fn last_finite_checkpoint_is_not_pruned() {
    let directory = create_classifier();
    let schedule = "~DATASETS.VAL TRAIN.OPTIMIZER=sgd GENERAL.CHECKPOINT_STEPS=1 GENERAL.CHECKPOINT_SAVE_TOP_K=1";
    directory.run_training("tiny", schedule);
    directory.assert_command(
        &format!("{schedule} TRAIN.LR=1e30 GENERAL.TOTAL_STEPS=15"),
        1,
        &["diverged"],
    );
    directory.assert_command("eval --weights 4", 0, &[]);
}

#[test]
fn host_out_of_memory_error_suggests_keys() {
    let directory = TestDirectory::with_resnet();
    let script = "ulimit -c 0; ulimit -v 3000000; exec \"$0\" --config tiny.yaml GENERAL.BACKEND=cpu MODEL.IMAGE_SIZE=1024 TRAIN.BATCH_SIZE=2048";
    let output = directory
        .create_command("sh")
        .args(["-c", script, BATON])
        .env("RAYON_NUM_THREADS", "1")
        .output();
    assert_contains(
        &assert_exit_code(1, output),
        &[
            "out of memory",
            "TRAIN.BATCH_SIZE = 2048",
            "TRAIN.ACCUMULATE",
        ],
    );
}
