//! Entire runs on the CUDA backend's code path, with its kernels on the host executor.

use crate::fine_tuning::FINE_TUNING;
use crate::run_files::RunFiles;
use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

const ON_CUDA: &str = "GENERAL.BACKEND=libtorch GENERAL.ALLOW_CUDA=true";
/// Small steps of plain SGD, so that rounding errors do not grow.
const SHORT_RUN: &str = "TRAIN.OPTIMIZER=sgd TRAIN.LR=1e-3 TRAIN.CLIP_GRAD=true TRAIN.EMA=0.5 \
    GENERAL.MIXED_PRECISION=false GENERAL.TOTAL_STEPS=3";
const VIT: &str = "MODEL.IMAGE_SIZE=64 MODEL.BACKBONE.PATCH_SIZE=16 MODEL.BACKBONE.DEPTH=3 \
    MODEL.BACKBONE.EMBED_DIM=32 MODEL.BACKBONE.NUM_HEADS=2 MODEL.BACKBONE.DROP_PATH_RATE=0.55";

fn train_on_host_executor(directory: &TestDirectory, name: &str, arguments: &str) -> RunFiles {
    let mut command =
        directory.create_baton_command(&format!("{arguments} {ON_CUDA} GENERAL.RUN_NAME={name}"));
    let stderr = assert_exit_code(0, command.env("BATON_HOST_EXECUTOR", "1").output());
    assert_contains(&stderr, &["host executor"]);
    directory.get_run(name)
}

fn assert_same_training(actual: &RunFiles, expected: &RunFiles, tolerance: f64) {
    for tag in ["train/loss", "train/grad_norm", "val/loss"] {
        actual.assert_curve_close(expected, tag, tolerance);
    }
    let error = actual.measure_gradient_error(expected, "backbone");
    assert!(error < tolerance, "{error}");
}

#[test]
fn stochastic_depth_matches_cpu_on_one_two_and_three_ranks() {
    let directory = TestDirectory::new();
    let expected = directory.run_training("cpu", &format!("{SHORT_RUN} {VIT} TRAIN.BATCH_SIZE=6"));
    for world_size in 1..=3 {
        let split = format!(
            "GENERAL.NUM_GPUS={world_size} GENERAL.GRADIENT_BUCKETS=7 TRAIN.BATCH_SIZE={}",
            6 / world_size
        );
        let (name, arguments) = (
            format!("on-{world_size}"),
            format!("{SHORT_RUN} {VIT} {split}"),
        );
        assert_same_training(
            &train_on_host_executor(&directory, &name, &arguments),
            &expected,
            1e-4,
        );
    }
}

#[test]
fn fine_tuning_matches_cpu() {
    let directory = TestDirectory::new();
    let actual = train_on_host_executor(&directory, "cuda", FINE_TUNING);
    assert_same_training(&actual, &directory.run_training("cpu", FINE_TUNING), 1e-3);
}

#[test]
fn sync_bn_on_two_ranks_matches_one_cpu_rank() {
    let directory = TestDirectory::with_resnet();
    let arguments = format!("{SHORT_RUN} GENERAL.TOTAL_STEPS=1 GENERAL.USE_SYNCBN=true");
    let expected = directory.run_training("cpu", &format!("{arguments} TRAIN.BATCH_SIZE=8"));
    let split = format!("{arguments} TRAIN.BATCH_SIZE=4 GENERAL.NUM_GPUS=2");
    assert_same_training(
        &train_on_host_executor(&directory, "split", &split),
        &expected,
        1e-3,
    );
}

#[test]
fn half_precision_matches_fp32_and_resumes_exactly() {
    let directory = TestDirectory::new();
    let arguments =
        format!("{SHORT_RUN} {VIT} TRAIN.BATCH_SIZE=4 GENERAL.TOTAL_STEPS=12 GENERAL.VAL_STEPS=6");
    let expected = directory.run_training("cpu", &arguments);
    for half_type in ["bf16", "fp16"] {
        let arguments =
            format!("{arguments} GENERAL.MIXED_PRECISION=true GENERAL.HALF_TYPE={half_type}");
        let uninterrupted = train_on_host_executor(&directory, half_type, &arguments);
        uninterrupted.assert_curve_close(&expected, "train/loss", 0.03);
        let error = uninterrupted.measure_gradient_error(&expected, "backbone");
        assert!(error < 0.05, "{half_type}: {error}");
        let name = format!("{half_type}-resumed");
        train_on_host_executor(
            &directory,
            &name,
            &format!("{arguments} GENERAL.TOTAL_STEPS=6"),
        );
        let resumed = train_on_host_executor(&directory, &name, &arguments);
        assert!(resumed.read_weights(12) == uninterrupted.read_weights(12));
        assert!(resumed.read_weights(12) != resumed.read_weights(6));
    }
}

/// A launch's first step gathers each fp32 parameter alone, and later steps gather all at once, so
/// the resumed run also compares the two.
#[test]
fn sharded_half_precision_matches_one_rank_and_resumes_exactly() {
    let directory = TestDirectory::new();
    let arguments = format!(
        "{SHORT_RUN} {VIT} GENERAL.MIXED_PRECISION=true GENERAL.HALF_TYPE=bf16 GENERAL.TOTAL_STEPS=4 \
         GENERAL.VAL_STEPS=2 TRAIN.ACCUMULATE=2"
    );
    let expected = train_on_host_executor(
        &directory,
        "one",
        &format!("{arguments} TRAIN.BATCH_SIZE=4"),
    );
    let arguments = format!("{arguments} GENERAL.NUM_GPUS=2 GENERAL.GRADIENT_BUCKETS=5");
    let uninterrupted = train_on_host_executor(&directory, "two", &arguments);
    assert_same_training(&uninterrupted, &expected, 0.02);
    train_on_host_executor(
        &directory,
        "resumed",
        &format!("{arguments} GENERAL.TOTAL_STEPS=2"),
    );
    let resumed = train_on_host_executor(&directory, "resumed", &arguments);
    assert!(resumed.read_weights(4) == uninterrupted.read_weights(4));
}

#[test]
fn profile_counts_kernel_launches_in_training_and_inference() {
    let directory = TestDirectory::with_resnet();
    // ResNet-18 has 20 batch norms.
    for (mode, backward_count, update_count) in [
        (
            "step TRAIN.LAYER_DECAY=0.5 TRAIN.NO_WEIGHT_DECAY=[norms]",
            Some(20.0),
            Some(1.0),
        ),
        ("step MODEL.BACKBONE.FREEZE_STEPS=1000", None, Some(1.0)),
        ("infer", None, None),
    ] {
        let arguments =
            format!("bench {mode} --profile --json --seconds 0.01 {SHORT_RUN} {ON_CUDA}");
        let output = directory
            .create_baton_command(&arguments)
            .env("BATON_HOST_EXECUTOR", "1")
            .output()
            .unwrap();
        let profile: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        let read_field = |name: &str, field: &str| {
            let mut kernels = profile["kernels"].as_array().unwrap().iter();
            kernels.find(|kernel| kernel["name"] == name)?[field].as_f64()
        };
        assert_eq!(read_field("apply_batch_norm", "launch_count"), Some(20.0));
        assert_eq!(
            read_field("backpropagate_batch_norm", "launch_count"),
            backward_count
        );
        assert_eq!(read_field("update_weights", "launch_count"), update_count);
        assert!(read_field("apply_batch_norm", "gigabytes_per_second").unwrap() > 0.0);
    }
}
