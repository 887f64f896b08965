//! The keys for a run's length, intervals, directories and worker threads.

use std::fs;

use nix::sys::signal::Signal;

use super::{BASE_OVERRIDES, BASELINE_METRICS, get_metric, train_with_base};
use crate::process::{BatonProcess, UNBOUNDED_STEPS, wait_until};
use crate::run_files::{RunFiles, list_file_names};
use crate::test_directory::TestDirectory;

#[test]
fn intervals_directories_and_epoch_count_take_effect() {
    let directory = TestDirectory::new();
    // An epoch of 64 samples has three full batches of 20.
    let arguments = "GENERAL.TOTAL_STEPS=null TRAIN.NUM_EPOCHS=3 TRAIN.BATCH_SIZE=20 GENERAL.LOG_STEPS=4 GENERAL.VAL_STEPS=5 \
                 GENERAL.CHECKPOINT_STEPS=2 GENERAL.CHECKPOINT_SAVE_TOP_K=4 GENERAL.CHECKPOINT_DIR=a/b GENERAL.SUMMARY_DIR=c";
    train_with_base(&directory, "named", arguments);
    let run = RunFiles {
        checkpoint_directory: directory.get_path("a/b/named"),
        log_directory: directory.get_path("c/named"),
    };
    assert_eq!(
        list_file_names(&directory.get_path("")),
        ["a", "c", "tiny.yaml"]
    );
    assert_eq!(run.list_logged_steps("train/loss"), [4, 8, 9]);
    assert_eq!(run.list_logged_steps("val/loss"), [0, 5, 9]);
    // Steps 5 and 9 are validated, and step 5 is also kept if it is the best.
    let mut saved_steps = run.list_saved_steps();
    saved_steps.retain(|&step| step != 5);
    assert_eq!(saved_steps, [4, 6, 8, 9]);
}

#[test]
fn time_limit_and_resume_take_effect() {
    let directory = TestDirectory::new();
    directory.assert_command(
        &format!("{BASE_OVERRIDES} GENERAL.TIME_TO_RUN=0.001"),
        75,
        &["at step 0 of 2", "raise GENERAL.TIME_TO_RUN"],
    );
    train_with_base(
        &directory,
        "tiny",
        "GENERAL.RESUME=false GENERAL.TOTAL_STEPS=3",
    );
    assert_eq!(
        [
            directory.get_run("tiny").list_saved_steps(),
            directory.get_run("tiny-2").list_saved_steps()
        ],
        [[0], [3]]
    );
    directory.assert_command(
        &format!("{BASE_OVERRIDES} GENERAL.TIME_TO_RUN=0"),
        0,
        &["resuming from 0"],
    );
    assert_eq!(directory.get_run("tiny").read_metrics(), *BASELINE_METRICS);
}

#[test]
fn num_workers_sets_the_thread_count_and_changes_no_result() {
    for worker_count in [0, 3] {
        let directory = TestDirectory::new();
        let process = BatonProcess::spawn_and_wait_for_step(
            &directory,
            &format!(
                "{BASE_OVERRIDES} {UNBOUNDED_STEPS} GENERAL.NUM_WORKERS={worker_count} GENERAL.PREFETCH_FACTOR=5"
            ),
        );
        let list_threads = || {
            fs::read_dir(format!("/proc/{}/task", process.pid()))
                .unwrap()
                .flatten()
        };
        let is_loader = |thread: &fs::DirEntry| {
            fs::read_to_string(thread.path().join("comm"))
                .is_ok_and(|name| name.starts_with("loader-"))
        };
        // With NUM_WORKERS=0 one thread still loads, so that a blocked read cannot delay a stop.
        wait_until(|| list_threads().filter(is_loader).count() == worker_count.max(1));
        process.stop_with_signal(Signal::SIGTERM);
        assert_eq!(
            directory.get_run("tiny").read_curve("train/grad_norm")[0],
            get_metric(&BASELINE_METRICS, "train/grad_norm", 1)
        );
    }
}

#[test]
fn resume_from_continues_a_checkpoint_of_another_run() {
    let directory = TestDirectory::new();
    let source = train_with_base(&directory, "source", "GENERAL.CHECKPOINT_STEPS=1");
    let resumed = train_with_base(
        &directory,
        "resumed",
        "GENERAL.RESUME_FROM=checkpoints/source/step-00000001",
    );
    assert_eq!(resumed.list_logged_steps("train/loss"), [2]);
    assert!(resumed.read_weights(2) == source.read_weights(2));
}
