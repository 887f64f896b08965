//! Copied runs, forks and duplicate configs must not delete a file or load the wrong weights.

use super::{create_classifier, run_shell};

#[test]
fn backup_is_continued_elsewhere_and_never_pruned() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    run_shell(
        &directory,
        "mkdir backups; cp -r checkpoints/tiny/step-00000004 backups/",
    );
    let arguments = "--config backups/step-00000004 GENERAL.CHECKPOINT_SAVE_TOP_K=1";
    directory.assert_command_line(arguments, 2, &["raise GENERAL.TOTAL_STEPS"]);
    directory.assert_command_line(
        &format!("{arguments} GENERAL.TOTAL_STEPS=8"),
        0,
        &["tiny-from-step-4"],
    );
    run_shell(&directory, "test $(ls -A backups) = step-00000004");
}

#[test]
fn fork_keeps_its_origin_out_of_its_config() {
    let directory = create_classifier();
    directory.run_training("tiny", "GENERAL.CHECKPOINT_STEPS=1");
    let format_fork_arguments =
        |step| format!("--config checkpoints/tiny/step-0000000{step} GENERAL.RUN_NAME=fork");
    directory.assert_command_line(&format_fork_arguments(2), 0, &["resuming from 2"]);
    directory.assert_command_line(&format_fork_arguments(2), 0, &["already finished"]);
    directory.assert_command_line(&format_fork_arguments(3), 2, &["did not begin from"]);
    directory.assert_command_line(
        "--config checkpoints/fork/step-00000004/config.yaml GENERAL.RUN_NAME=new",
        0,
        &[],
    );
    assert_eq!(
        directory.get_run("new").list_logged_steps("train/loss"),
        [1, 2, 3, 4]
    );
}

#[test]
fn second_file_with_other_images_is_another_experiment_and_a_moved_file_is_not() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    directory.assert_command_line("--config tiny.yaml GENERAL.RESUME=false", 0, &[]);
    run_shell(
        &directory,
        "cp -r train blurred; mkdir other moved; sed 's/DIR: train/DIR: blurred/' tiny.yaml > other/tiny.yaml",
    );
    directory.assert_command_line("--config other/tiny.yaml", 2, &["CONFIG_FILE"]);
    run_shell(&directory, "mv tiny.yaml moved/");
    directory.assert_command_line(
        "eval --config moved/tiny.yaml",
        0,
        &["tiny-2/step-00000004"],
    );
}

#[test]
fn run_directory_resumes_on_another_number_of_ranks() {
    let directory = create_classifier();
    directory.run_training("tiny", "GENERAL.NUM_GPUS=2");
    directory.assert_command_line(
        "--config checkpoints/tiny GENERAL.TOTAL_STEPS=5 GENERAL.NUM_GPUS=1",
        0,
        &["8 (ranks: 1"],
    );
}

#[test]
fn outputs_of_another_run_or_of_other_images_are_kept() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    directory.run_training("other", "");
    directory.assert_command_line("predict --config tiny.yaml val/red", 0, &[]);
    let red_predictions = directory.read_text("predictions/predictions.jsonl");
    directory.assert_command_line("predict --config tiny.yaml val/blue", 0, &[]);
    assert_eq!(
        directory.read_text("predictions/predictions.1.jsonl"),
        red_predictions
    );
    directory.assert_command_line(
        "predict --config checkpoints/other val/blue",
        1,
        &["another run"],
    );
    directory.assert_command_line("export --config tiny.yaml", 0, &[]);
    directory.assert_command_line(
        "export --config checkpoints/other --out tiny.onnx",
        2,
        &["another run"],
    );
}

#[test]
fn run_of_the_last_release_keeps_its_best_and_rejects_other_hyperparameters() {
    let directory = create_classifier();
    let fixtures = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/launcher/fixtures/checkpoints-1"
    );
    run_shell(&directory, &format!("cp -r '{fixtures}'/* ."));
    let arguments = "--config hmr.yaml GENERAL.TOTAL_STEPS=3 TRAIN.LR=0";
    directory.assert_command_line(arguments, 2, &["TRAIN.LR", "CONFIG_FILE"]);
    directory.assert_command_line(
        &format!("{arguments} GENERAL.ACCEPT_CHANGES=[CONFIG_FILE]"),
        0,
        &[],
    );
    // The weights are unchanged, and the earliest of equal scores is the best.
    directory.assert_command_line(
        "eval --config hmr.yaml --weights best",
        0,
        &["step-00000002"],
    );
}
