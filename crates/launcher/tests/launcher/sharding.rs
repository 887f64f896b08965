//! The sharded optimizer, with its buckets transferred beside the forward and backward passes.

use crate::non_finite::{SEQUENTIAL, inject_overflow};
use crate::npz_dataset::TRAIN_ON_FILES;
use crate::run_files::RunFiles;
use crate::test_directory::TestDirectory;
use crate::upstream::{DECODER, DISCRIMINATOR, add_mocap_file};

/// The limit is below every step's gradient norm. SGD does not amplify rounding errors.
const CLIPPED_SGD: &str = "GENERAL.MIXED_PRECISION=false TRAIN.OPTIMIZER=sgd TRAIN.LR=0.1 TRAIN.EMA=0.5 \
    TRAIN.CLIP_GRAD=true TRAIN.CLIP_GRAD_VALUE=0.01";
const BUCKETS: &str = "GENERAL.GRADIENT_BUCKETS=9";

#[track_caller]
fn assert_same_training(actual: &RunFiles, expected: &RunFiles) {
    for tag in ["train/loss", "train/grad_norm", "val/loss"] {
        assert_eq!(
            actual.list_logged_steps(tag),
            expected.list_logged_steps(tag)
        );
        let curves = actual
            .read_curve(tag)
            .into_iter()
            .zip(expected.read_curve(tag));
        for (actual, expected) in curves.filter(|pair| !(pair.0.is_nan() && pair.1.is_nan())) {
            assert!(
                (actual / expected - 1.0).abs() < 1e-4,
                "{tag}: {actual}, expected {expected}"
            );
        }
    }
    let step = expected.find_latest_step();
    for name in [
        "model.safetensors",
        "ema.safetensors",
        "optimizer.safetensors",
    ] {
        let [actual, expected] = [actual, expected].map(|run| run.read_tensors(step, name, ""));
        assert_eq!(actual.len(), expected.len());
        for (actual, expected) in actual.into_iter().zip(expected) {
            assert!(
                (actual - expected).abs() < 1e-5 * expected.abs().max(1.0),
                "{name}: {actual}, expected {expected}"
            );
        }
    }
}

#[test]
fn two_to_four_ranks_match_one_with_discriminator_clipping_and_ema() {
    let directory = add_mocap_file(TestDirectory::new());
    let run_training = |name: &str, world_size: usize, arguments: &str| {
        let arguments = format!(
            "{CLIPPED_SGD} {DECODER} {DISCRIMINATOR} {BUCKETS} TRAIN.ACCUMULATE=2 GENERAL.VAL_STEPS=2 EXTRA.NUM_LOG_IMAGES=1 \
             GENERAL.NUM_GPUS={world_size} TRAIN.BATCH_SIZE={} {arguments}",
            12 / world_size
        );
        directory.run_training(name, &arguments)
    };
    let expected = run_training("on-1", 1, "");
    assert!(
        expected
            .read_curve("train/grad_norm")
            .iter()
            .all(|&norm| norm > 0.01)
    );
    for world_size in 2..=4 {
        let actual = run_training(&format!("on-{world_size}"), world_size, "");
        assert_same_training(&actual, &expected);
        assert!(actual.measure_gradient_error(&expected, "discriminator") < 1e-4);
    }
    run_training("resized", 3, "GENERAL.TOTAL_STEPS=2");
    assert_same_training(&run_training("resized", 2, ""), &expected);
}

#[test]
fn non_finite_loss_on_one_rank_skips_the_update_of_every_shard() {
    let directory = inject_overflow(TestDirectory::new(), &[5]);
    let arguments = format!(
        "{TRAIN_ON_FILES} {SEQUENTIAL} {CLIPPED_SGD} {BUCKETS} GENERAL.TOTAL_STEPS=3 \
         GENERAL.CHECKPOINT_STEPS=1 GENERAL.CHECKPOINT_SAVE_TOP_K=-1"
    );
    let expected = directory.run_training("on-1", &format!("{arguments} TRAIN.BATCH_SIZE=3"));
    let actual = directory.run_training(
        "on-3",
        &format!("{arguments} TRAIN.BATCH_SIZE=1 GENERAL.NUM_GPUS=3"),
    );
    assert_same_training(&actual, &expected);
    for name in [
        "model.safetensors",
        "ema.safetensors",
        "optimizer.safetensors",
    ] {
        let [first, skipped, third] = [1, 2, 3].map(|step| actual.read_checkpoint_file(step, name));
        assert!(first == skipped && skipped != third, "{name}");
    }
}

#[test]
fn parameter_groups_and_a_temporarily_frozen_backbone_match_one_rank() {
    let directory = TestDirectory::new();
    let arguments = format!(
        "{CLIPPED_SGD} {BUCKETS} MODEL.BACKBONE.FREEZE_STEPS=2 TRAIN.LAYER_DECAY=0.5 TRAIN.WEIGHT_DECAY=0.1 \
         TRAIN.NO_WEIGHT_DECAY=[biases,norms] TRAIN.ACCUMULATE=auto"
    );
    assert_same_training(
        &directory.run_training(
            "on-3",
            &format!("{arguments} TRAIN.BATCH_SIZE=1 GENERAL.NUM_GPUS=3"),
        ),
        &directory.run_training("on-1", &format!("{arguments} TRAIN.BATCH_SIZE=3")),
    );
}

#[test]
fn adamw_resumes_to_the_same_bytes() {
    let directory = add_mocap_file(TestDirectory::new());
    let arguments = format!(
        "{DECODER} {DISCRIMINATOR} {BUCKETS} GENERAL.NUM_GPUS=3 GENERAL.VAL_STEPS=2 TRAIN.EMA=0.5 TRAIN.CLIP_GRAD=true"
    );
    directory.run_training("resumed", &format!("{arguments} GENERAL.TOTAL_STEPS=2"));
    (directory.run_training("resumed", &arguments))
        .assert_identical(&directory.run_training("uninterrupted", &arguments));
}

/// The buckets decide which rank adds which squares to the gradient norm.
#[test]
fn bucket_count_changes_only_the_summation_order() {
    let directory = TestDirectory::new();
    let [unoverlapped, overlapped] = [1, 1024].map(|count| {
        let arguments = format!(
            "{CLIPPED_SGD} GENERAL.NUM_GPUS=2 GENERAL.TOTAL_STEPS=12 GENERAL.GRADIENT_BUCKETS={count}"
        );
        directory.run_training(&format!("buckets-{count}"), &arguments)
    });
    assert_same_training(&overlapped, &unoverlapped);
    assert_ne!(
        overlapped.read_curve("train/grad_norm"),
        unoverlapped.read_curve("train/grad_norm")
    );
}
