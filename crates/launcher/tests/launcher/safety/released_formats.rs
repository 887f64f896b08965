//! Checkpoints and packs of 0.2.0 load and resume. Never regenerate the fixtures: they represent
//! users' existing files.

use super::run_shell;
use crate::run_files::assert_close;
use crate::test_directory::TestDirectory;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/launcher/fixtures");

#[test]
fn checkpoints_of_version_1_resume_with_the_same_losses() {
    // The training and validation losses at step 4, as 0.2.0 logged them.
    for (name, train_loss, val_loss) in [
        ("classify", 2.551033, 2.255570),
        ("hmr", 3.097179, 2.907508),
    ] {
        let directory = TestDirectory::new();
        run_shell(&directory, &format!("cp -r '{FIXTURES}'/checkpoints-1/* ."));
        for command in ["eval", "export"] {
            directory.assert_command_line(
                &format!("{command} --config {name}.yaml --weights best"),
                0,
                &["step-00000002"],
            );
        }
        directory.assert_command_line(
            &format!("--config {name}.yaml GENERAL.TOTAL_STEPS=4"),
            0,
            &["resuming from 2"],
        );
        let run = directory.get_run(name);
        assert_close(run.read_curve("train/loss")[1], train_loss, 1e-4);
        assert_close(run.read_curve("val/loss")[0], val_loss, 1e-4);
        directory.assert_command_line(
            &format!("--config checkpoints/{name} GENERAL.TOTAL_STEPS=5"),
            0,
            &["resuming from 4"],
        );
    }
}

#[test]
fn packs_of_version_1_train_and_resume() {
    for task in ["hmr", "classify", "detect"] {
        let directory = TestDirectory::new();
        run_shell(
            &directory,
            &format!("cp -r '{FIXTURES}'/packed.yaml '{FIXTURES}'/packs-1/{task} ."),
        );
        for step_count in [1, 2] {
            let arguments = format!(
                "--config packed.yaml MODEL.TASK={task} DATASETS.PACKS={task} TRAIN.BATCH_SIZE=2 GENERAL.TOTAL_STEPS={step_count}"
            );
            directory.assert_command_line(
                &arguments,
                0,
                &[&format!("Finished {step_count} steps")],
            );
        }
    }
}
