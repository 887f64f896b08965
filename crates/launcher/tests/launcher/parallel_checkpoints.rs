//! Checkpoints that several ranks load and save together.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use crate::run_files::{RunFiles, list_file_names};
use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

const FIXTURES: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/launcher/fixtures/checkpoints-1"
);
/// Each file has several blocks, so that both of two ranks write some.
const TWO_RANK_MODEL: &str = "MODEL.BACKBONE.EMBED_DIM=64 TRAIN.EMA=0.9";

/// Loads the checkpoint of `step` in `source` on `world_size` ranks, saves it without a step, and asserts
/// that the tensor files have the same bytes.
fn assert_round_trip(
    directory: &TestDirectory,
    source: &Path,
    step: u64,
    world_size: usize,
    arguments: &str,
) {
    let source = RunFiles {
        checkpoint_directory: source.into(),
        log_directory: source.into(),
    };
    let name = format!("on-{world_size}");
    let mut command = directory.create_command(BATON);
    command
        .arg("--config")
        .arg(source.get_checkpoint_path(step, ""));
    command.args(
        format!("GENERAL.CHECKPOINT_DIR=checkpoints GENERAL.RUN_NAME={name} GENERAL.NUM_GPUS={world_size} \
                 GENERAL.TOTAL_STEPS=9 GENERAL.TIME_TO_RUN=0.001 {arguments}")
            .split_whitespace(),
    );
    assert_exit_code(75, command.output());
    let mut file_names = list_file_names(&source.get_checkpoint_path(step, ""));
    let copy = directory.get_run(&name);
    assert_eq!(
        list_file_names(&copy.get_checkpoint_path(step, "")),
        file_names
    );
    file_names.retain(|name| name.ends_with(".safetensors"));
    for file_name in file_names {
        assert!(
            copy.read_checkpoint_file(step, &file_name)
                == source.read_checkpoint_file(step, &file_name),
            "{file_name} differs on {world_size} ranks"
        );
    }
    // This verifies the checksums that the ranks concatenated.
    baton_trainer::checkpoint::Checkpoint::load(copy.get_checkpoint_path(step, "")).unwrap();
}

#[test]
fn checkpoints_of_version_1_are_saved_again_with_the_same_bytes() {
    for name in ["classify", "hmr"] {
        let (directory, source) = (
            TestDirectory::new(),
            Path::new(FIXTURES).join("checkpoints").join(name),
        );
        for (world_size, arguments) in [(1, ""), (2, ""), (3, "GENERAL.GRADIENT_BUCKETS=5")] {
            assert_round_trip(&directory, &source, 2, world_size, arguments);
        }
    }
}

#[test]
fn convolution_weights_that_straddle_shards_and_blocks_keep_their_bytes() {
    // A buffer of ResNet-18 takes two rounds to gather, and a file has several blocks for each rank.
    let directory = TestDirectory::with_resnet();
    let arguments = "GENERAL.TOTAL_STEPS=1 TRAIN.BATCH_SIZE=4 TRAIN.OPTIMIZER=sgd";
    let source = directory
        .run_training("source", arguments)
        .checkpoint_directory;
    assert_round_trip(&directory, &source, 1, 3, "");
    assert_round_trip(&directory, &source, 1, 2, "GENERAL.GRADIENT_BUCKETS=1");
}

#[test]
fn frozen_weights_keep_their_bytes() {
    let directory = TestDirectory::new();
    let arguments = format!("{TWO_RANK_MODEL} MODEL.BACKBONE.FREEZE=true GENERAL.TOTAL_STEPS=1");
    let source = directory
        .run_training("source", &arguments)
        .checkpoint_directory;
    assert_round_trip(&directory, &source, 1, 2, "");
}

/// Runs the two `commands` as the ranks of one group.
fn run_two_ranks(commands: [Command; 2], arguments: &str) -> [std::io::Result<Output>; 2] {
    let mut ranks = 0..;
    let processes = commands.map(|mut command| {
        let rank = ranks.next().unwrap();
        let arguments = format!(
            "--config tiny.yaml {TWO_RANK_MODEL} GENERAL.DISTRIBUTED=true GENERAL.WORLD_SIZE=2 GENERAL.LOCAL_RANK={rank} {arguments}"
        );
        command.args(arguments.split_whitespace()).spawn().unwrap()
    });
    processes.map(|process| process.wait_with_output())
}

#[test]
fn ranks_without_a_shared_file_system_save_and_resume() {
    let directories = [TestDirectory::new(), TestDirectory::new()];
    // The path is the same on both ranks, and resolves to a different directory on each.
    let run_name = format!("local-{}", std::process::id());
    let run_training = |step_count: u64| {
        let arguments = format!(
            "GENERAL.CHECKPOINT_DIR=/proc/self/cwd/checkpoints GENERAL.RUN_NAME={run_name} \
             GENERAL.CHECKPOINT_STEPS=1 GENERAL.TOTAL_STEPS={step_count}"
        );
        let commands = (directories.each_ref()).map(|directory| directory.create_command(BATON));
        for output in run_two_ranks(commands, &arguments) {
            assert!(!assert_exit_code(0, output).contains("warning: rank"));
        }
    };
    run_training(2);
    assert!(!directories[1].get_path("checkpoints").exists());
    // Rank 1 must not read its shard from another run's checkpoint at that path.
    let arguments = format!("{TWO_RANK_MODEL} GENERAL.NUM_GPUS=2");
    directories[1].run_training(
        &run_name,
        &format!("{arguments} GENERAL.TOTAL_STEPS=2 GENERAL.SEED=5"),
    );
    run_training(4);
    let [actual, expected] = [
        directories[0].get_run(&run_name),
        directories[0].run_training("shared", &arguments),
    ];
    for file_name in [
        "model.safetensors",
        "optimizer.safetensors",
        "ema.safetensors",
    ] {
        assert!(
            actual.read_checkpoint_file(4, file_name)
                == expected.read_checkpoint_file(4, file_name),
            "{file_name} differs"
        );
    }
}

#[test]
fn failed_write_of_another_rank_keeps_the_previous_checkpoint() {
    let directory = TestDirectory::new();
    let run = directory.run_training("tiny", &format!("{TWO_RANK_MODEL} GENERAL.TOTAL_STEPS=1"));
    let expected_names = list_file_names(&run.checkpoint_directory);
    let mut limited_command = directory.create_command("sh");
    limited_command.args(["-c", r#"ulimit -f 32 && exec "$0" "$@""#, BATON]);
    let commands = [directory.create_command(BATON), limited_command];
    let [first_stderr, second_stderr] = run_two_ranks(commands, "GENERAL.CHECKPOINT_STEPS=2")
        .map(|output| assert_exit_code(1, output));
    assert_contains(
        &first_stderr,
        &[
            "cannot save step 2",
            "cannot save step 4",
            "rank 1 could not write its blocks",
        ],
    );
    assert_contains(
        &second_stderr,
        &["rank 1 cannot write its blocks", "File too large"],
    );
    assert_eq!(list_file_names(&run.checkpoint_directory), expected_names);
}

#[test]
fn corruption_in_the_part_of_any_rank_is_detected() {
    let directory = TestDirectory::new();
    let arguments = format!("{TWO_RANK_MODEL} GENERAL.NUM_GPUS=2 GENERAL.CHECKPOINT_STEPS=2");
    let run = directory.run_training("tiny", &arguments);
    let expected = run.read_checkpoint_file(4, "optimizer.safetensors");
    for offset in [expected.len() / 4, expected.len() - 1] {
        let mut bytes = expected.clone();
        bytes[offset] ^= 1;
        fs::write(run.get_checkpoint_path(4, "optimizer.safetensors"), bytes).unwrap();
        directory.assert_command(
            &arguments,
            0,
            &["skipped a corrupt checkpoint", "resuming from 2"],
        );
        assert!(run.read_checkpoint_file(4, "optimizer.safetensors") == expected);
    }
}
