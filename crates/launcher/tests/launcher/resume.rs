//! Interrupting a run and resuming it from its checkpoints.

use std::fs;

use baton_trainer::checkpoint::{Checkpoint, CheckpointWriter, Run, Snapshot};
use nix::sys::signal::Signal;

use crate::npz_dataset::{self, TRAIN_ON_FILES};
use crate::process::{BatonProcess, UNBOUNDED_STEPS, wait_until};
use crate::run_files::list_file_names;
use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

#[test]
fn resume_after_time_limit_and_signals_is_exact() {
    // An epoch is 23 samples and a step takes 4, so the interruptions occur mid-epoch.
    let base_arguments = format!(
        "{TRAIN_ON_FILES} DATASETS.TRAIN.FILES.WEIGHT=0.3 DATASETS.TRAIN.SYNTH.TYPE=Synthetic \
         DATASETS.TRAIN.SYNTH.NUM_SAMPLES=13 DATASETS.TRAIN.SYNTH.WEIGHT=0.7 TRAIN.EMA=0.9 TRAIN.ACCUMULATE=2 \
         MODEL.HEAD.DROPOUT=0.3 TRAIN.WARMUP=true TRAIN.CLIP_GRAD=true GENERAL.VAL_STEPS=3 GENERAL.VAL_BATCHES=2 \
         EXTRA.NUM_LOG_IMAGES=1"
    );
    // The time limit that allows a few steps depends on the machine, so retry with longer ones.
    let run_until_time_limit = |retry_count| {
        let directory = TestDirectory::with_resnet();
        npz_dataset::write_files(&directory, |_| {});
        let time_limit = 4.3 + 0.5 * 2f64.powi(retry_count);
        directory.assert_command(
            &format!("{base_arguments} {UNBOUNDED_STEPS} GENERAL.TIME_TO_RUN={time_limit}"),
            75,
            &["Stopped by the time limit"],
        );
        (directory.get_run("tiny").find_latest_step() > 0).then_some(directory)
    };
    let directory = (0..10).find_map(run_until_time_limit).unwrap();
    let resumed = directory.get_run("tiny");
    for (signal, worker_count) in [
        (Signal::SIGINT, 0),
        (Signal::SIGTERM, 3),
        (Signal::SIGUSR1, 2),
        (Signal::SIGXCPU, 1),
    ] {
        let resume_message = format!("resuming from {}\n", resumed.find_latest_step());
        let stderr = BatonProcess::spawn_and_wait_for_step(
            &directory,
            &format!("{base_arguments} {UNBOUNDED_STEPS} GENERAL.NUM_WORKERS={worker_count}"),
        )
        .stop_with_signal(signal);
        assert_contains(
            &stderr,
            &[
                &resume_message,
                &format!(
                    "Stopped by {signal} at step {} ",
                    resumed.find_latest_step()
                ),
            ],
        );
    }
    let final_arguments = format!(
        "{base_arguments} GENERAL.TOTAL_STEPS={}",
        resumed.find_latest_step() + 4
    );
    directory
        .run_training("tiny", &final_arguments)
        .assert_identical(&directory.run_training("uninterrupted", &final_arguments));
}

#[test]
fn finished_run_is_unmodified_and_incompatible_resume_is_rejected() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    let run = directory.run_training("tiny", TRAIN_ON_FILES);
    let read_disk_state = || {
        let modified_time = fs::metadata(run.get_checkpoint_path(4, "state.json"))
            .unwrap()
            .modified()
            .unwrap();
        (
            list_file_names(&run.checkpoint_directory),
            list_file_names(&run.log_directory),
            run.read_metrics(),
            modified_time,
        )
    };
    let before = read_disk_state();
    directory.assert_command(TRAIN_ON_FILES, 0, &["tiny is already finished, at step 4"]);
    for (change, expected_substrings) in [
        (
            "MODEL.HEAD.HIDDEN_FEATURES=24",
            ["MODEL.HEAD.HIDDEN_FEATURES", "16", "24"],
        ),
        (
            "DATASETS.CONFIG.ROT_FACTOR=45",
            ["DATASETS.CONFIG.ROT_FACTOR", "30", "45"],
        ),
        (
            "DATASETS.TRAIN.FILES.NUM_SAMPLES=7",
            ["DATASETS.TRAIN", "NUM_SAMPLES", "7"],
        ),
        ("TRAIN.BATCH_SIZE=6", ["TRAIN.BATCH_SIZE", "was 2", "now 6"]),
    ] {
        directory.assert_command(
            &format!("{TRAIN_ON_FILES} GENERAL.TOTAL_STEPS=9 {change}"),
            2,
            &expected_substrings,
        );
    }
    // The config is unchanged, but the dataset file has fewer rows.
    npz_dataset::write_files(&directory, |arrays| {
        for (_, shape, values) in arrays {
            shape[0] -= 1;
            values.truncate(shape.iter().product());
        }
    });
    directory.assert_command(TRAIN_ON_FILES, 2, &["were 10, now 9"]);
    assert_eq!(read_disk_state(), before);
}

#[test]
fn corrupt_latest_checkpoint_falls_back_to_the_previous_one() {
    let (directory, arguments) = (
        TestDirectory::new(),
        "GENERAL.CHECKPOINT_STEPS=2 TRAIN.OPTIMIZER=sgd",
    );
    let run = directory.run_training("tiny", arguments);
    let (weights, metrics) = (run.read_weights(4), run.read_metrics());
    let truncate: fn(&mut Vec<u8>) = |bytes| bytes.truncate(bytes.len() / 2);
    let flip_bit: fn(&mut Vec<u8>) = |bytes| *bytes.iter_mut().nth_back(20).unwrap() ^= 1;
    for (name, corrupt) in [
        ("optimizer.safetensors", truncate),
        ("model.safetensors", flip_bit),
        ("state.json", flip_bit),
    ] {
        let mut bytes = run.read_checkpoint_file(4, name);
        corrupt(&mut bytes);
        fs::write(run.get_checkpoint_path(4, name), bytes).unwrap();
        directory.assert_command(
            arguments,
            0,
            &["skipped a corrupt checkpoint", name, "resuming from 2"],
        );
        assert!(run.read_weights(4) == weights, "{name}");
        assert_eq!(run.read_metrics(), metrics);
    }
}

#[test]
fn failed_save_keeps_the_previous_checkpoint() {
    let directory = TestDirectory::new();
    let run = directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    let before = list_file_names(&run.checkpoint_directory);
    // Unlike permissions, a file size limit also applies to root. The weights exceed 32 blocks.
    let mut limited_command = directory.create_command("sh");
    limited_command.args([
        "-c",
        r#"ulimit -f 32 && exec "$0" --config tiny.yaml GENERAL.CHECKPOINT_STEPS=2"#,
        BATON,
    ]);
    let stderr = assert_exit_code(1, limited_command.output());
    assert_contains(
        &stderr,
        &[
            "warning: a checkpoint was not saved",
            "cannot save step 2",
            "error: a checkpoint was not saved",
            "stays in use",
            "cannot save step 4",
        ],
    );
    assert_eq!(list_file_names(&run.checkpoint_directory), before);
    directory.assert_command("", 0, &["resuming from 1"]);
    assert!(run.read_weights(4) == directory.run_training("uninterrupted", "").read_weights(4));
    assert_eq!(run.list_logged_steps("train/loss"), [1, 2, 3, 4]);
}

#[test]
fn concurrent_launch_is_rejected_without_affecting_the_first() {
    let directory = TestDirectory::new();
    let first_process = BatonProcess::spawn_and_wait_for_step(&directory, UNBOUNDED_STEPS);
    directory.assert_command(
        UNBOUNDED_STEPS,
        2,
        &[&format!("in use by pid {}", first_process.pid())],
    );
    first_process.stop_with_signal(Signal::SIGTERM);
    let run = directory.get_run("tiny");
    assert!(
        run.list_logged_steps("train/loss")
            .into_iter()
            .eq(1..=run.find_latest_step())
    );
}

#[test]
fn renamed_run_resumes_from_its_saved_config_and_the_suggested_overrides() {
    for world_size in [1, 2] {
        let directory = TestDirectory::new();
        let arguments = format!("GENERAL.NUM_GPUS={world_size} GENERAL.RESUME=false");
        let old_run = directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=1"));
        let new_run = directory.get_run("tiny-2");
        let process = BatonProcess::spawn(&directory, &format!("{arguments} {UNBOUNDED_STEPS}"));
        wait_until(|| !new_run.list_logged_steps("train/loss").is_empty());
        let suggested_overrides = "GENERAL.RESUME=true GENERAL.RUN_NAME=tiny-2";
        assert_contains(
            &process.stop_with_signal(Signal::SIGTERM),
            &[suggested_overrides],
        );

        let step = new_run.find_latest_step();
        let mut resume_command = directory.create_command(BATON);
        resume_command
            .arg("--config")
            .arg(new_run.get_checkpoint_path(step, "config.yaml"));
        resume_command.arg(format!("GENERAL.TOTAL_STEPS={}", step + 1));
        assert_contains(
            &assert_exit_code(0, resume_command.output()),
            &[&format!("resuming from {step}")],
        );
        let arguments = format!(
            "{arguments} GENERAL.TOTAL_STEPS={} {suggested_overrides}",
            step + 2
        );
        directory.assert_command(&arguments, 0, &[&format!("resuming from {}", step + 1)]);
        assert_eq!(
            (old_run.find_latest_step(), new_run.find_latest_step()),
            (1, step + 2)
        );
    }
}

#[test]
fn task_without_classes_keeps_the_configured_classes() {
    let (directory, classes) = (TestDirectory::new(), "MODEL.CLASSES=[cat,dog]");
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    directory.assert_command(classes, 0, &["resuming from 1"]);
    directory.assert_command(&format!("eval {classes}"), 0, &[]);
    directory.assert_command("MODEL.CLASSES=[dog,cat]", 2, &["MODEL.CLASSES"]);
}

#[test]
fn saved_config_with_previously_accepted_typos_still_loads() {
    let directory = TestDirectory::new();
    let run = directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    let checkpoint = Checkpoint::load(run.get_checkpoint_path(1, "")).unwrap();
    let saved = String::from_utf8(run.read_checkpoint_file(1, "config.yaml")).unwrap();
    // How 0.2.0 saved `{WEIGHT_DECAY: 0,0001}` and a Windows path in double quotes.
    let with_typos = saved
        .replacen("\nTRAIN:\n", "\nTRAIN:\n  '0001': null\n", 1)
        .replacen("'tensorboard'", r#""logs\runs""#, 1);
    assert_contains(&with_typos, &["0001", r"\runs"]);
    let files = [
        ("config.yaml", with_typos.clone().into_bytes()),
        ("model.safetensors", run.read_weights(1)),
        (
            "optimizer.safetensors",
            run.read_checkpoint_file(1, "optimizer.safetensors"),
        ),
    ];
    let snapshot = Snapshot {
        retention_flags: Default::default(),
        step: 1,
        score: None,
        state: checkpoint.state,
        files: Vec::from(files.map(|(name, bytes)| (name.into(), Box::new(|| Ok(bytes)) as _))),
    };
    {
        let directories = ["checkpoints", "tensorboard"].map(|name| directory.get_path(name));
        let old_run = Run::open(&directories[0], &directories[1], "old", true).unwrap();
        let mut saver = CheckpointWriter::new(&old_run, None);
        saver.save(snapshot).and_then(|()| saver.wait()).unwrap();
    }
    let run_eval = |config| {
        directory
            .create_command(BATON)
            .args(["eval", "--config", config])
            .output()
    };
    assert_exit_code(0, run_eval("checkpoints/old"));
    directory.assert_command("GENERAL.RUN_NAME=old", 0, &["resuming from 1"]);

    fs::write(directory.get_path("config.yaml"), with_typos).unwrap();
    assert_contains(
        &assert_exit_code(2, run_eval("config.yaml")),
        &["a comma ends a value"],
    );
}
