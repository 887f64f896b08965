//! When a run saves checkpoints, and how loading verifies them.

use std::fs;

use nix::sys::signal::Signal;

use super::{create_classifier, run_shell};
use crate::process::{BatonProcess, UNBOUNDED_STEPS, wait_until};
use crate::test_directory::{assert_contains, assert_exit_code};

const BLOCKED_LIST: &str = "DATASETS.TRAIN.PRIMARY.TYPE=ImageList DATASETS.TRAIN.PRIMARY.DATASET_FILE=list.txt TRAIN.SHUFFLE=false";

#[test]
fn every_checkpoint_load_verifies_the_manifest() {
    let directory = create_classifier();
    let path = directory
        .run_training("tiny", "")
        .get_checkpoint_path(4, "model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    run_shell(
        &directory,
        "ln -s checkpoints/tiny/step-00000004/model.safetensors link.safetensors",
    );
    let step_directory = "checkpoints/tiny/step-00000004";
    let file = format!("{step_directory}/model.safetensors");
    for location in [
        step_directory,
        &file,
        "checkpoints/tiny",
        "checkpoints/tiny/best",
        "link.safetensors",
    ] {
        for key in ["MODEL.WEIGHTS", "MODEL.BACKBONE.PRETRAINED_WEIGHTS"] {
            directory.assert_command(
                &format!("GENERAL.RUN_NAME=new {key}={location}"),
                2,
                &["checksum"],
            );
        }
        directory.assert_command(&format!("eval --weights {location}"), 2, &["checksum"]);
    }
    fs::remove_file(path.with_file_name("state.json")).unwrap();
    directory.assert_command("eval", 2, &["state.json is missing"]);
}

#[test]
fn missing_ema_or_edited_config_counts_as_corruption() {
    let directory = create_classifier();
    let run = directory.run_training("tiny", "TRAIN.EMA=0.9");
    fs::remove_file(run.get_checkpoint_path(4, "ema.safetensors")).unwrap();
    directory.assert_command("eval", 2, &["ema.safetensors is missing"]);
    run_shell(
        &directory,
        "echo >> checkpoints/tiny/step-00000004/config.yaml",
    );
    directory.assert_command_line(
        "config --config checkpoints/tiny/step-00000004/config.yaml",
        2,
        &["was edited"],
    );
}

#[test]
fn timed_checkpoints_are_saved_and_pruned() {
    let directory = create_classifier();
    let arguments = format!(
        "{UNBOUNDED_STEPS} GENERAL.CHECKPOINT_SECONDS=0.05 GENERAL.CHECKPOINT_SAVE_TOP_K=-1"
    );
    let (process, run) = (
        BatonProcess::spawn_and_wait_for_step(&directory, &arguments),
        directory.get_run("tiny"),
    );
    for _ in 0..3 {
        let latest_step = run.find_latest_step();
        wait_until(|| run.find_latest_step() > latest_step);
    }
    process.stop_with_signal(Signal::SIGTERM);
    assert_eq!(run.list_saved_steps().len(), 1);
}

#[test]
fn blocked_read_delays_neither_save_nor_stop() {
    for arguments in [
        "GENERAL.NUM_WORKERS=0",
        "GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=2",
        "GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=2 GENERAL.CHECKPOINT_SECONDS=0.5",
    ] {
        let directory = create_classifier();
        let rows = "blue/00.png 0\nred/00.png 1\n";
        fs::write(
            directory.get_path("list.txt"),
            format!("{}red/00.png 1\nblocked.png 0\n{rows}", rows.repeat(5)),
        )
        .unwrap();
        run_shell(&directory, "mkfifo train/blocked.png");
        let process = BatonProcess::spawn(
            &directory,
            &format!("{UNBOUNDED_STEPS} {BLOCKED_LIST} ~DATASETS.VAL {arguments}"),
        );
        let run = directory.get_run("tiny");
        wait_until(|| run.list_logged_steps("train/loss").contains(&2) || process.has_exited());
        if arguments.contains("CHECKPOINT_SECONDS") {
            wait_until(|| run.find_latest_step() == 2);
        }
        process.stop_with_signal(Signal::SIGTERM);
        assert_eq!(run.list_saved_steps(), [2]);
    }
}

#[test]
fn blocked_startup_stops_at_the_time_limit() {
    let directory = create_classifier();
    run_shell(&directory, "mkfifo list.txt");
    directory.assert_command(
        &format!("{BLOCKED_LIST} GENERAL.TIME_TO_RUN=1"),
        75,
        &["during startup"],
    );
}

#[test]
fn unwritable_log_directory_fails_a_new_run_but_not_a_resume() {
    let directory = create_classifier();
    run_shell(&directory, "touch file");
    directory.assert_command("GENERAL.SUMMARY_DIR=file", 2, &["file/tiny"]);
    directory.run_training("tiny", "");
    directory.assert_command(
        "GENERAL.SUMMARY_DIR=file GENERAL.TOTAL_STEPS=6",
        0,
        &["missing from the logs"],
    );
    assert_eq!(directory.get_run("tiny").find_latest_step(), 6);
}

#[test]
fn insufficient_disk_space_is_detected_before_the_first_step() {
    let directory = create_classifier();
    // No disk has space for a trillion checkpoints.
    let arguments = "GENERAL.CHECKPOINT_STEPS=1 GENERAL.TOTAL_STEPS=1000000000000 GENERAL.CHECKPOINT_SAVE_TOP_K=1000000000000";
    assert_contains(
        &assert_exit_code(2, directory.create_baton_command(arguments).output()),
        &["MB free", "CHECKPOINT_DIR"],
    );
}
