//! Steps whose loss is not finite.

use std::fs;

use crate::npz_dataset::{self, ROW_COUNT, TRAIN_ON_FILES};
use crate::run_files::{assert_close, find_tensor_ranges};
use crate::test_directory::TestDirectory;

/// Step `s` trains on rows `2s - 2` and `2s - 1`.
pub const SEQUENTIAL: &str = "TRAIN.SHUFFLE=false GENERAL.TOTAL_STEPS=5 MODEL.HEAD.ITERATIONS=1 MODEL.WEIGHTS=overflow.safetensors";

/// The dataset readers reject non-finite labels. This instead sets the camera's x translation to
/// 1e35, which overflows the 2D loss of `rows`, the only samples with keypoints.
pub fn inject_overflow(directory: TestDirectory, rows: &[usize]) -> TestDirectory {
    let mut weights = directory
        .run_training("source", "GENERAL.TOTAL_STEPS=1 MODEL.BACKBONE.FREEZE=true")
        .read_weights(1);
    let camera_bias_range = find_tensor_ranges(&weights, "head.deccam.bias").remove(0);
    weights[camera_bias_range][4..8].copy_from_slice(&1e35f32.to_le_bytes());
    fs::write(directory.get_path("overflow.safetensors"), weights).unwrap();
    let keypoints = (0..ROW_COUNT)
        .flat_map(|row| [20.0, 20.0, if rows.contains(&row) { 1e4 } else { 0.0 }].repeat(25));
    npz_dataset::write_files(&directory, |arrays| {
        arrays.push((
            "body_keypoints_2d",
            vec![ROW_COUNT, 25, 3],
            keypoints.collect(),
        ))
    });
    directory
}

#[test]
fn skipped_step_keeps_the_state_and_advances_the_schedule() {
    let directory = inject_overflow(TestDirectory::with_resnet(), &[3, 6]);
    let arguments = format!(
        "{TRAIN_ON_FILES} {SEQUENTIAL} TRAIN.EMA=0.5 GENERAL.MAX_BAD_STEPS=2 GENERAL.CHECKPOINT_STEPS=1 \
         GENERAL.CHECKPOINT_SAVE_TOP_K=-1 TRAIN.WARMUP=true TRAIN.WARMUP_STEPS=8 TRAIN.LR=0.008"
    );
    directory.assert_command(
        &arguments,
        0,
        &[
            "skipped step 2: the loss term keypoints_2d was inf",
            "row 3",
            "skipped step 4",
            "row 6",
        ],
    );
    let run = directory.get_run("tiny");
    for name in [
        "model.safetensors",
        "optimizer.safetensors",
        "ema.safetensors",
    ] {
        let [first, skipped, third] = [1, 2, 3].map(|step| run.read_checkpoint_file(step, name));
        assert!(first == skipped && skipped != third, "{name}");
    }
    let state: serde_json::Value =
        serde_json::from_slice(&run.read_checkpoint_file(5, "state.json")).unwrap();
    assert_eq!(state["state"]["counters"]["updates"], 3.0);
    assert_eq!(
        run.read_curve("train/loss")
            .iter()
            .map(|loss| loss.is_finite())
            .collect::<Vec<_>>(),
        [true, false, true, false, true]
    );
    assert_close(run.read_curve("train/lr")[4], 0.005, 1e-9);
}

#[test]
fn consecutive_skipped_steps_fail_the_run_across_a_resume() {
    let directory = inject_overflow(TestDirectory::new(), &[2, 5]);
    let arguments = format!("{TRAIN_ON_FILES} {SEQUENTIAL} GENERAL.MAX_BAD_STEPS=2");
    directory.run_training("tiny", &format!("{arguments} GENERAL.TOTAL_STEPS=2"));
    let expected_message = "error: 2 steps in a row were not finite (GENERAL.MAX_BAD_STEPS); in step 3, the loss term keypoints_2d was inf, \
                 from 1 of the samples: FILES: people.npz row 5";
    directory.assert_command(&arguments, 1, &[expected_message]);
    assert_eq!(directory.get_run("tiny").list_saved_steps(), [2]);
}

#[test]
fn rank_that_loaded_the_sample_reports_it() {
    let directory = inject_overflow(TestDirectory::new(), &[3]);
    let arguments = format!(
        "{TRAIN_ON_FILES} {SEQUENTIAL} GENERAL.MAX_BAD_STEPS=1 GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=2"
    );
    let stderr = directory.assert_command(
        &arguments,
        1,
        &[
            "MAX_BAD_STEPS",
            "[rank 1] warning: skipped step 1: the loss term keypoints_2d",
            "row 3",
        ],
    );
    assert_eq!(stderr.matches("people.npz row").count(), 1, "{stderr}");
    assert!(!stderr.contains("restart"), "{stderr}");
}
