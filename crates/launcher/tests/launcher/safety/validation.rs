//! The curves of each validation set, the choice of `best`, and early stopping.

use super::{create_classifier, run_shell, write_images};
use crate::run_files::assert_close;
use crate::test_directory::TestDirectory;

const SECOND_VAL_DATASET: &str =
    "DATASETS.VAL.SWAPPED.TYPE=ImageFolder DATASETS.VAL.SWAPPED.IMG_DIR=swapped";
const SCHEDULE: &str = "GENERAL.TOTAL_STEPS=30 GENERAL.VAL_STEPS=3";

/// Adds the directory `swapped`, on which a model gets worse as it learns.
fn create_two_val_datasets() -> TestDirectory {
    let directory = create_classifier();
    write_images(&directory, "swapped", 3);
    run_shell(
        &directory,
        "cd swapped; mv red other; mv blue red; mv other blue",
    );
    directory
}

#[test]
fn each_val_dataset_has_separate_curves_and_images() {
    let directory = create_two_val_datasets();
    let run = directory.run_training("tiny", &format!("{SCHEDULE} {SECOND_VAL_DATASET}"));
    let evaluation = directory.run_eval(SECOND_VAL_DATASET);
    let get_last_value = |tag: &str| *run.read_curve(tag).last().unwrap();
    for (dataset_name, expected_top1) in [("PRIMARY", 1.0), ("SWAPPED", 0.0)] {
        assert_eq!(
            get_last_value(&format!("val/{dataset_name}/top1")),
            expected_top1
        );
        assert_close(
            get_last_value(&format!("val/{dataset_name}/loss")),
            evaluation["datasets"][dataset_name]["loss"]
                .as_f64()
                .unwrap(),
            1e-6,
        );
        run_shell(
            &directory,
            &format!("grep -q val/{dataset_name}/predictions tensorboard/tiny/events*"),
        );
    }
    assert_close(get_last_value("val/top1"), 16.0 / 22.0, 1e-6);
}

#[test]
fn best_checkpoint_follows_the_selected_metric_and_dataset() {
    let directory = create_two_val_datasets();
    let choices = [
        ("val/SWAPPED/loss", "auto", 1.0),
        ("val/PRIMARY/loss", "max", -1.0),
        ("val/top1", "auto", -1.0),
    ];
    for (index, (tag, mode, sign)) in choices.into_iter().enumerate() {
        let arguments = format!(
            "{SCHEDULE} {SECOND_VAL_DATASET} GENERAL.BEST_METRIC={tag} GENERAL.BEST_MODE={mode}"
        );
        let run = directory.run_training(&format!("run{index}"), &arguments);
        let points = run
            .list_logged_steps(tag)
            .into_iter()
            .zip(run.read_curve(tag))
            .skip(1);
        let (expected_step, _) = points
            .min_by(|a, b| (sign * a.1).total_cmp(&(sign * b.1)))
            .unwrap();
        assert!(expected_step < 30, "{tag}: the last step is saved anyway");
        assert_eq!(run.list_saved_steps(), [expected_step, 30], "{tag}");
        let weights =
            directory.run_eval(&format!("--weights best GENERAL.RUN_NAME=run{index}"))["weights"]
                .to_string();
        assert!(
            weights.contains(&format!("step-{expected_step:08}")),
            "{weights}"
        );
    }
    directory.assert_command(
        "GENERAL.BEST_METRIC=mpjpe",
        2,
        &["GENERAL.BEST_METRIC", "top1"],
    );
    directory.assert_command(
        "GENERAL.BEST_METRIC=OTHER/top1",
        2,
        &["GENERAL.BEST_METRIC", "PRIMARY"],
    );
}

#[test]
fn final_score_uses_the_periodic_validation_subset() {
    let directory = create_two_val_datasets();
    let arguments = format!(
        "{SECOND_VAL_DATASET} GENERAL.VAL_BATCHES=1 GENERAL.VAL_STEPS=4 GENERAL.CHECKPOINT_STEPS=4 GENERAL.BEST_METRIC=loss"
    );
    let [finished, continued] = [4, 5].map(|steps| {
        let run = directory.run_training(
            &format!("run{steps}"),
            &format!("{arguments} GENERAL.TOTAL_STEPS={steps}"),
        );
        let manifest: serde_json::Value =
            serde_json::from_slice(&run.read_checkpoint_file(4, "state.json")).unwrap();
        (
            manifest["score"].as_f64().unwrap(),
            run.read_curve("val/loss")[1],
        )
    });
    assert_close(finished.0, continued.1, 1e-5);
    assert_close(continued.0, continued.1, 1e-9);
    assert!((finished.1 - finished.0).abs() > 1e-3, "{finished:?}");
}

#[test]
fn changed_val_dataset_resets_the_best_score_and_keeps_the_old_best() {
    let directory = create_two_val_datasets();
    let arguments = "GENERAL.CHECKPOINT_SAVE_TOP_K=1 GENERAL.BEST_METRIC=loss";
    directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=20"));
    let run = directory.run_training(
        "tiny",
        &format!("{arguments} GENERAL.TOTAL_STEPS=21 DATASETS.VAL.PRIMARY.IMG_DIR=swapped"),
    );
    assert_eq!(run.list_saved_steps(), [20, 21]);
    directory.assert_command("eval --weights best", 0, &["step-00000021"]);
}

#[test]
fn early_stopping_finishes_the_run_at_the_same_step_after_a_resume() {
    let directory = create_two_val_datasets();
    let arguments = format!(
        "{SECOND_VAL_DATASET} GENERAL.VAL_STEPS=3 GENERAL.VAL_BATCHES=1 GENERAL.BEST_METRIC=SWAPPED/loss GENERAL.EARLY_STOP_VALIDATIONS=3"
    );
    let uninterrupted = directory.run_training(
        "uninterrupted",
        &format!("{arguments} GENERAL.TOTAL_STEPS=90"),
    );
    let [best_step, last_step] = uninterrupted.list_saved_steps()[..] else {
        panic!("expected two checkpoints, the best and the last")
    };
    assert_eq!(last_step, best_step + 9);
    directory.run_training(
        "tiny",
        &format!("{arguments} GENERAL.TOTAL_STEPS={}", best_step + 3),
    );
    let arguments = format!("{arguments} GENERAL.TOTAL_STEPS=90");
    directory.assert_command(
        &arguments,
        0,
        &[&format!("Finished {last_step} steps of 90")],
    );
    directory.assert_command(
        &arguments,
        0,
        &["already finished", "EARLY_STOP_VALIDATIONS"],
    );
    let full_loss = directory.run_eval(SECOND_VAL_DATASET)["all"]["loss"]
        .as_f64()
        .unwrap();
    assert_close(
        *uninterrupted.read_curve("val/loss").last().unwrap(),
        full_loss,
        1e-6,
    );
}

#[test]
fn ema_of_a_short_run_tracks_the_weights() {
    let directory = create_classifier();
    let losses = directory
        .run_training("tiny", "GENERAL.TOTAL_STEPS=40 TRAIN.EMA=0.9999")
        .read_curve("val/loss");
    assert!(losses[1] < 0.5 * losses[0], "{losses:?}");
}
