//! A run resumes on identical data at any path, and on changed data only with `ACCEPT_CHANGES`.

use super::{create_classifier, run_shell};
use crate::test_directory::TestDirectory;

#[test]
fn identical_data_resumes_under_another_path() {
    let directory = create_classifier();
    let uninterrupted = directory.run_training("uninterrupted", "GENERAL.TOTAL_STEPS=8");
    directory.run_training("tiny", "");
    run_shell(&directory, "mkdir job; mv train val job/");
    let relocated_data = "GENERAL.TOTAL_STEPS=8 DATASETS.TRAIN.PRIMARY.IMG_DIR=job/train DATASETS.VAL.PRIMARY.IMG_DIR=job/val";
    let run = directory.run_training("tiny", relocated_data);
    assert_eq!(run.read_weights(8), uninterrupted.read_weights(8));
    let [first, second] = [4, 8].map(|step| {
        serde_json::from_slice::<serde_json::Value>(&run.read_checkpoint_file(step, "state.json"))
            .unwrap()
    });
    assert_eq!(first["score_basis"], second["score_basis"]);
}

#[test]
fn changed_labels_need_an_override_once() {
    let directory = create_classifier();
    directory.run_training("tiny", "");
    let accepted = "GENERAL.ACCEPT_CHANGES=[DATASETS.TRAIN.PRIMARY]";
    let changes = [
        "mv train/red/00.png train/blue/red.png",
        "rm train/red/01.png",
    ];
    for (step, script) in (5..).step_by(2).zip(changes) {
        run_shell(&directory, script);
        directory.assert_command(&format!("GENERAL.TOTAL_STEPS={step}"), 2, &[accepted]);
        directory.assert_command(
            &format!("GENERAL.TOTAL_STEPS={step} GENERAL.ACCEPT_CHANGES=[CONFIG_FILE]"),
            2,
            &[accepted],
        );
        directory.run_training("tiny", &format!("GENERAL.TOTAL_STEPS={step} {accepted}"));
        directory.run_training("tiny", &format!("GENERAL.TOTAL_STEPS={}", step + 1));
    }
}

#[test]
fn changed_model_cannot_be_accepted() {
    let directory = TestDirectory::new();
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    let stderr = directory.assert_command(
        "MODEL.IMAGE_SIZE=64 GENERAL.ACCEPT_CHANGES=[MODEL]",
        2,
        &["MODEL.IMAGE_SIZE"],
    );
    assert!(!stderr.contains("If the change is intended"), "{stderr}");
}
