//! How a config file, a copied run or a moved directory resolves to a run.

use std::fs;

use super::{create_classifier, run_shell};

#[test]
fn other_config_with_the_same_stem_cannot_resume_a_run() {
    let directory = create_classifier();
    run_shell(
        &directory,
        "mkdir copy other; cp tiny.yaml copy/; sed s/3e-3/1e-5/ tiny.yaml > other/tiny.yaml",
    );
    let run = directory.run_training("tiny", "");
    for command in ["", "eval", "export", "predict val/red"] {
        let arguments = format!("{command} --config other/tiny.yaml");
        directory.assert_command_line(&arguments, 2, &["other/tiny.yaml", "CONFIG_FILE"]);
    }
    assert_eq!(run.list_saved_steps(), [4]);
    directory.assert_command_line("--config copy/tiny.yaml", 0, &["already finished"]);

    let arguments = "--config other/tiny.yaml GENERAL.TOTAL_STEPS=5";
    directory.assert_command_line(
        &format!("{arguments} GENERAL.ACCEPT_CHANGES=[CONFIG_FILE]"),
        0,
        &["resuming from 4"],
    );
    directory.assert_command_line(arguments, 0, &["already finished"]);
    directory.assert_command("GENERAL.TOTAL_STEPS=6", 2, &["CONFIG_FILE"]);
}

#[test]
fn moved_project_with_an_edited_config_resumes() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    run_shell(
        &directory,
        "mkdir new; mv checkpoints tensorboard new/; sed 's/STEPS: 4/STEPS: 6/' tiny.yaml > new/tiny.yaml",
    );
    let arguments = "--config new/tiny.yaml GENERAL.CHECKPOINT_DIR=new/checkpoints GENERAL.SUMMARY_DIR=new/tensorboard";
    directory.assert_command_line(arguments, 0, &["resuming from 4"]);
    assert_eq!(
        directory
            .read_text("new/tensorboard/tiny/metrics.jsonl")
            .matches("train/loss")
            .count(),
        6
    );
}

#[test]
fn copied_run_works_in_every_command() {
    let directory = create_classifier();
    let original = directory.run_training("tiny", "GENERAL.CHECKPOINT_STEPS=2");
    let uninterrupted = directory.run_training("uninterrupted", "GENERAL.TOTAL_STEPS=8");
    let copies = [
        ("links", "cp -a checkpoints/tiny checkpoints/links"),
        ("followed", "cp -rL checkpoints/tiny checkpoints/followed"),
        (
            "bare",
            "mkdir checkpoints/bare; cp -r checkpoints/tiny/step-* checkpoints/bare",
        ),
    ];
    for (name, script) in copies {
        run_shell(&directory, script);
        let config = format!("--config checkpoints/{name}");
        directory.assert_command_line(
            &format!("{config}/best GENERAL.TOTAL_STEPS=8"),
            0,
            &["resuming from 4"],
        );
        assert_eq!(
            directory.get_run(name).read_weights(8),
            uninterrupted.read_weights(8)
        );
        let expected_path = format!("{name}/step-00000008");
        directory.assert_command_line(&format!("eval {config}"), 0, &[&expected_path]);
        directory.assert_command_line(
            &format!("eval {config} --weights 4"),
            0,
            &[&format!("{name}/step-00000004")],
        );
        assert!(
            directory
                .get_path(&format!("checkpoints/{name}/best"))
                .is_symlink()
        );
    }
    for command in [
        "config",
        "check",
        "preview",
        "pack",
        "slurm",
        "export",
        "bench infer --seconds 0.01",
    ] {
        directory.assert_command_line(&format!("{command} --config checkpoints/bare"), 0, &[]);
    }
    assert_eq!(original.list_saved_steps(), [2, 4]);
    directory.assert_command("eval --weights 3", 2, &["step 3", "[2, 4]"]);
}

#[test]
fn single_checkpoint_resumes_as_a_new_run() {
    let directory = create_classifier();
    let original = directory.run_training("tiny", "GENERAL.CHECKPOINT_STEPS=2");
    let older_checkpoint = "checkpoints/tiny/step-00000002";
    directory.assert_command_line(
        &format!("--config {older_checkpoint}"),
        2,
        &["not the newest", "GENERAL.RUN_NAME"],
    );
    directory.assert_command_line(
        &format!("--config {older_checkpoint} GENERAL.RUN_NAME=branch"),
        0,
        &["resuming from 2"],
    );
    run_shell(&directory, &format!("cp -r {older_checkpoint} ."));
    directory.assert_command_line("--config step-00000002", 0, &["resuming from 2"]);
    directory.assert_command_line("--config step-00000002", 0, &["already finished"]);
    for name in ["branch", "tiny-from-step-2"] {
        assert_eq!(
            directory.get_run(name).read_weights(4),
            original.read_weights(4)
        );
    }
    assert!(!directory.get_path("step-00000004").exists());
}

#[test]
fn run_directory_resumes_on_multiple_ranks() {
    let directory = create_classifier();
    directory.run_training("tiny", "GENERAL.NUM_GPUS=2");
    directory.assert_command_line(
        "--config checkpoints/tiny GENERAL.TOTAL_STEPS=6",
        0,
        &["resuming from 4", "ranks: 2"],
    );
}

#[test]
fn inference_uses_the_last_run_trained_from_the_config() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    directory.assert_command("GENERAL.RESUME=false", 0, &["tiny-2"]);
    fs::copy(
        directory.get_path("tiny.yaml"),
        directory.get_path("tiny-50.yaml"),
    )
    .unwrap();
    directory.assert_command_line("--config tiny-50.yaml", 0, &[]);
    for command in ["eval", "export", "predict val/red", "eval --weights best"] {
        directory.assert_command(command, 0, &["tiny-2/step-00000004"]);
    }
    directory.assert_command("eval GENERAL.RUN_NAME=tiny", 0, &["tiny/step-00000004"]);
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=5");
    directory.assert_command("eval", 0, &["tiny/step-00000005"]);
}

#[test]
fn logs_of_another_run_are_never_deleted() {
    let directory = create_classifier();
    directory.run_training("tiny", "GENERAL.CHECKPOINT_STEPS=2");
    let metrics = directory.read_text("tensorboard/tiny/metrics.jsonl");
    run_shell(
        &directory,
        "mkdir -p stale/tiny; cp -r checkpoints/tiny/step-00000002 stale/tiny",
    );
    for checkpoint_root in ["other", "stale"] {
        directory.assert_command(
            &format!("GENERAL.CHECKPOINT_DIR={checkpoint_root}"),
            2,
            &["belong to the run", "SUMMARY_DIR"],
        );
    }
    assert_eq!(
        directory.read_text("tensorboard/tiny/metrics.jsonl"),
        metrics
    );

    fs::remove_dir_all(directory.get_path("checkpoints")).unwrap();
    directory.assert_command("GENERAL.TOTAL_STEPS=1", 0, &["tiny.old"]);
    assert_eq!(
        directory.read_text("tensorboard/tiny.old/metrics.jsonl"),
        metrics
    );
    assert_eq!(
        directory.get_run("tiny").list_logged_steps("train/loss"),
        [1]
    );
}

#[test]
fn inference_rejects_a_model_key_changed_in_the_file() {
    let directory = create_classifier();
    directory.run_training("tiny", "MODEL.COLOR_FORMAT=BGR");
    for command in ["eval", "export", "predict val/red"] {
        directory.assert_command(command, 2, &["MODEL.COLOR_FORMAT", "--config"]);
    }
    directory.assert_command("eval MODEL.COLOR_FORMAT=RGB", 0, &[]);
}
