//! Argument parsing, closed pipes and shell completions.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

#[test]
fn misplaced_subcommand_does_not_start_training() {
    let directory = TestDirectory::new();
    for (arguments, expected_message) in [
        ("predict images/", "`predict` is a command"),
        ("TRAIN.LR=1 bench step", "`bench` is a command"),
        (
            "TRAIN.LR 1 ~TRAIN.LR predict images/",
            "`predict` is a command",
        ),
        ("train", "omit `train`"),
    ] {
        let mut baton = directory.create_baton_command("");
        assert_contains(
            &assert_exit_code(2, baton.args(arguments.split(' ')).output()),
            &[expected_message],
        );
    }
    assert!(!directory.get_path("checkpoints").exists());
    directory.assert_command("GENERAL.RUN_NAME check", 0, &["checkpoints/check"]);
}

#[test]
fn broken_pipe_is_not_an_error() {
    let (_, closed_pipe) = std::io::pipe().unwrap();
    let directory = TestDirectory::new();
    let stderr = assert_exit_code(
        0,
        directory
            .create_baton_command("config")
            .stdout(closed_pipe)
            .output(),
    );
    assert_eq!(stderr, "");
}

#[test]
fn completions_use_the_invoked_program_name() {
    let mut baton = Command::new(BATON);
    baton.arg0("bin/own_task");
    let script = baton.args(["completions", "fish"]).output().unwrap().stdout;
    assert_contains(
        &String::from_utf8(script).unwrap(),
        &["complete -c own_task", "predict", "detector-class"],
    );
}
