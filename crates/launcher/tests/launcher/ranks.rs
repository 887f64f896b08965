//! Results are independent of the world size.

use nix::sys::signal::Signal;

use crate::process::{BatonProcess, UNBOUNDED_STEPS};
use crate::run_files::assert_close;
use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

const SYNC_BN_FP32: &str =
    "GENERAL.USE_SYNCBN=true GENERAL.MIXED_PRECISION=false DATASETS.VAL.SYNTH.NUM_SAMPLES=13";

#[test]
fn sync_bn_training_is_independent_of_world_size() {
    let directory = TestDirectory::with_resnet();
    let run_training = |name: &str, world_size: usize, arguments: &str| {
        directory.run_training(name, &format!("{SYNC_BN_FP32} GENERAL.TOTAL_STEPS=10 GENERAL.NUM_GPUS={world_size} TRAIN.BATCH_SIZE={} {arguments}", 16 / world_size))
    };
    let single_rank = run_training("on-1", 1, "");
    for world_size in [2, 4] {
        let multi_rank = run_training(&format!("on-{world_size}"), world_size, "");
        for tag in [
            "train/loss",
            "train/grad_norm",
            "val/loss",
            "val/mpjpe",
            "val/pa_mpjpe",
            "val/pck_0.1",
        ] {
            println!(
                "{world_size} ranks, first {tag}: {} vs. {}",
                multi_rank.read_curve(tag)[0],
                single_rank.read_curve(tag)[0]
            );
            assert_close(
                multi_rank.read_curve(tag)[0],
                single_rank.read_curve(tag)[0],
                1e-4,
            );
        }
        println!(
            "{world_size} ranks, tenth loss: {} vs. {}",
            multi_rank.read_curve("train/loss")[9],
            single_rank.read_curve("train/loss")[9]
        );
        multi_rank.assert_curve_close(&single_rank, "train/loss", 0.01);
    }
    let local_bn = run_training(
        "local-bn",
        2,
        "GENERAL.USE_SYNCBN=false GENERAL.TOTAL_STEPS=1",
    );
    assert!(
        (local_bn.read_curve("train/grad_norm")[0] / single_rank.read_curve("train/grad_norm")[0]
            - 1.0)
            .abs()
            > 1e-3
    );
}

#[test]
fn sample_order_is_independent_of_world_size() {
    // With LR=0, a step's loss and gradient depend only on its samples.
    let (directory, arguments) = (
        TestDirectory::with_resnet(),
        format!("{SYNC_BN_FP32} TRAIN.LR=0 TRAIN.OPTIMIZER=sgd TRAIN.BATCH_SIZE=8"),
    );
    for world_size in [2, 1, 4] {
        let stderr = BatonProcess::spawn_and_wait_for_step(
            &directory,
            &format!("{arguments} {UNBOUNDED_STEPS} GENERAL.NUM_GPUS={world_size}"),
        )
        .stop_with_signal(Signal::SIGTERM);
        assert_contains(&stderr, &[&format!("16 (ranks: {world_size},")]);
    }
    let final_arguments = format!(
        "{arguments} GENERAL.TOTAL_STEPS={}",
        directory.get_run("tiny").find_latest_step() + 2
    );
    let resumed = directory.run_training("tiny", &format!("{final_arguments} GENERAL.NUM_GPUS=3"));
    let uninterrupted = directory.run_training(
        "uninterrupted",
        &format!("{final_arguments} TRAIN.BATCH_SIZE=16"),
    );
    resumed.assert_curve_close(&uninterrupted, "train/loss", 1e-4);
    // Rounding can flip the sign of a ReLU input, which affects only the gradient.
    resumed.assert_curve_close(&uninterrupted, "train/grad_norm", 1e-2);
    resumed.assert_curve_close(&uninterrupted, "val/mpjpe", 1e-4);
}

#[test]
fn bf16_reduction_rounds_and_activation_checkpointing_is_exact() {
    let (directory, arguments) = (
        TestDirectory::with_resnet(),
        format!("{SYNC_BN_FP32} GENERAL.NUM_GPUS=2 GENERAL.TOTAL_STEPS=1 TRAIN.OPTIMIZER=sgd"),
    );
    let baseline = directory.run_training("baseline", &arguments);
    directory
        .run_training(
            "recomputed",
            &format!("{arguments} TRAIN.CHECKPOINT_ACTIVATIONS=true"),
        )
        .assert_identical(&baseline);
    let rounded = directory.run_training("rounded", &format!("{arguments} TRAIN.REDUCE_BF16=true"));
    rounded.assert_curve_close(&baseline, "train/loss", 0.0);
    rounded.assert_curve_close(&baseline, "train/grad_norm", 1e-2);
    assert!(rounded.read_weights(1) != baseline.read_weights(1));
}

#[test]
fn ranks_with_different_configs_are_rejected() {
    let directory = TestDirectory::new();
    let processes = [0, 1].map(|rank| {
        let arguments = format!("GENERAL.DISTRIBUTED=true GENERAL.WORLD_SIZE=2 GENERAL.LOCAL_RANK={rank} GENERAL.TOTAL_STEPS=1 TRAIN.LR={rank}e-4");
        BatonProcess::spawn(&directory, &arguments)
    });
    for process in processes {
        assert_contains(
            &assert_exit_code(2, process.wait_with_output()),
            &["ranks [1] differ from rank 0"],
        );
    }
}

#[test]
fn time_limit_interrupts_validation_on_every_rank() {
    // Only rank 0 checks the time limit. A rank that kept validating would be reported as stalled.
    let arguments = "GENERAL.NUM_GPUS=2 GENERAL.TIME_TO_RUN=0.001 GENERAL.VAL_BATCHES=null \
                 DATASETS.VAL.SYNTH.NUM_SAMPLES=1000000 GENERAL.STALL_SECONDS=30 GENERAL.MAX_RESTARTS=0";
    TestDirectory::with_resnet().assert_command(arguments, 75, &["Stopped by the time limit"]);
}

#[test]
fn stochastic_depth_drops_the_same_samples_on_one_two_and_three_ranks() {
    let directory = TestDirectory::new();
    let run_training = |name: &str, world_size: usize, drop_rate: f64| {
        let arguments = format!(
            "{SYNC_BN_FP32} TRAIN.OPTIMIZER=sgd TRAIN.ACCUMULATE=2 MODEL.IMAGE_SIZE=64 MODEL.BACKBONE.PATCH_SIZE=16 \
             MODEL.BACKBONE.DEPTH=3 MODEL.BACKBONE.EMBED_DIM=32 MODEL.BACKBONE.NUM_HEADS=2 \
             MODEL.BACKBONE.DROP_PATH_RATE={drop_rate} GENERAL.NUM_GPUS={world_size} TRAIN.BATCH_SIZE={}",
            6 / world_size
        );
        directory.run_training(name, &arguments)
    };
    let expected = run_training("on-1", 1, 0.55);
    for world_size in [2, 3] {
        let actual = run_training(&format!("on-{world_size}"), world_size, 0.55);
        actual.assert_curve_close(&expected, "train/loss", 1e-5);
        assert!(actual.measure_gradient_error(&expected, "backbone.blocks") < 1e-5);
    }
    assert!(
        run_training("no-drop-path", 1, 0.0).measure_gradient_error(&expected, "backbone.blocks")
            > 0.1
    );
}
