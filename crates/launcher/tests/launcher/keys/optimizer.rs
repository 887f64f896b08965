//! The keys of the loss, the optimizer and the learning-rate schedule.

use super::{BASELINE_METRICS, collect_metrics, get_metric, read_head_weight, train_with_base};
use crate::run_files::{RunFiles, assert_close};
use crate::test_directory::TestDirectory;

fn compute_l2_norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

/// Asserts that `actual` is the sum of `terms`, each a coefficient and a vector.
#[track_caller]
fn assert_linear_combination(actual: &[f64], terms: &[(f64, &[f64])]) {
    let compute_error = |(index, actual): (usize, &f64)| {
        actual
            - terms
                .iter()
                .map(|(factor, vector)| factor * vector[index])
                .sum::<f64>()
    };
    let errors: Vec<_> = actual.iter().enumerate().map(compute_error).collect();
    assert!(
        compute_l2_norm(&errors) <= 1e-5 * compute_l2_norm(actual),
        "the error's norm is {}, for a vector of norm {}",
        compute_l2_norm(&errors),
        compute_l2_norm(actual)
    );
}

/// The momentum buffer of [`read_head_weight`].
fn read_momentum(run: &RunFiles, step: u64) -> Vec<f64> {
    run.read_tensors(
        step,
        "optimizer.safetensors",
        "head.decpose.weight.momentum_buffer",
    )
}

#[test]
fn lr_schedules_match_their_formulas() {
    let cosine_offset = 0.5f64.sqrt() / 2.0;
    for (arguments, factors) in [
        (
            "TRAIN.SCHEDULE=cosine",
            [1.0, 0.5 + cosine_offset, 0.5, 0.5 - cosine_offset],
        ),
        (
            "TRAIN.WARMUP_STEPS=3 TRAIN.WARMUP=true",
            [1.0 / 3.0, 2.0 / 3.0, 1.0, 1.0],
        ),
        (
            "TRAIN.SCHEDULE=step TRAIN.LR_STEPS=[1,3] TRAIN.LR_GAMMA=0.5",
            [1.0, 0.5, 0.5, 0.25],
        ),
    ] {
        let directory = TestDirectory::new();
        let run = train_with_base(
            &directory,
            "tiny",
            &format!("{arguments} TRAIN.LR=0.2 GENERAL.TOTAL_STEPS=4 GENERAL.CHECKPOINT_STEPS=3"),
        );
        for (step, factor) in factors.into_iter().enumerate() {
            assert_close(run.read_curve("train/lr")[step], 0.2 * factor, 1e-9);
        }
        assert_linear_combination(
            &read_head_weight(&run, 4),
            &[
                (1.0, &read_head_weight(&run, 3)),
                (-0.2 * factors[3], &read_momentum(&run, 4)),
            ],
        );
    }
}

#[test]
fn gradient_clipping_limits_the_norm() {
    let unclipped_norm = get_metric(&BASELINE_METRICS, "train/grad_norm", 1);
    for (arguments, expected) in [
        ("TRAIN.CLIP_GRAD=false", unclipped_norm),
        ("TRAIN.CLIP_GRAD_VALUE=0.02 TRAIN.CLIP_GRAD=true", 0.02),
        (
            "TRAIN.CLIP_GRAD_VALUE=1e9 TRAIN.CLIP_GRAD=true",
            unclipped_norm,
        ),
        ("TRAIN.GRAD_CLIP_VAL=0.03", 0.03),
    ] {
        let directory = TestDirectory::new();
        let run = train_with_base(
            &directory,
            "tiny",
            &format!("{arguments} GENERAL.TOTAL_STEPS=1"),
        );
        // After one step, SGD's momentum buffer equals the clipped gradient.
        assert_close(
            compute_l2_norm(&run.read_tensors(1, "optimizer.safetensors", "")),
            expected,
            1e-4,
        );
        assert_eq!(run.read_curve("train/grad_norm"), [unclipped_norm]);
    }
}

#[test]
fn optimizer_updates_match_their_formulas() {
    let directory = TestDirectory::new();
    let run_training = |name, arguments| {
        train_with_base(
            &directory,
            name,
            &format!("GENERAL.CHECKPOINT_STEPS=1 {arguments}"),
        )
    };
    // With MOMENTUM=0 the buffers equal the gradients, and with LR=0 the weights are constant.
    let constant = run_training("constant", "TRAIN.LR=0 TRAIN.MOMENTUM=0");
    let (initial_weight, first_gradient, second_gradient) = (
        read_head_weight(&constant, 1),
        read_momentum(&constant, 1),
        read_momentum(&constant, 2),
    );
    let decayed = run_training(
        "decayed",
        "TRAIN.LR=0 TRAIN.MOMENTUM=0.7 TRAIN.WEIGHT_DECAY=3",
    );
    assert_linear_combination(
        &read_momentum(&decayed, 2),
        &[
            (0.7, &first_gradient),
            (1.0, &second_gradient),
            (1.7 * 3.0, &initial_weight),
        ],
    );
    let nesterov = run_training("nesterov", "TRAIN.NESTEROV=true");
    assert_linear_combination(
        &read_head_weight(&nesterov, 1),
        &[(1.0, &initial_weight), (-0.01 * 1.9, &first_gradient)],
    );
    let adam = run_training("adam", "TRAIN.OPTIMIZER=adamw TRAIN.WEIGHT_DECAY=3");
    let signs: Vec<_> = first_gradient
        .iter()
        .map(|gradient| gradient / (gradient.abs() + 1e-8))
        .collect();
    assert_linear_combination(
        &read_head_weight(&adam, 1),
        &[(1.0 - 0.01 * 3.0, &initial_weight), (-0.01, &signs)],
    );
}

#[test]
fn ema_matches_its_formula_and_is_validated() {
    let (directory, arguments) = (
        TestDirectory::with_resnet(),
        "MODEL.BACKBONE.FREEZE=false GENERAL.CHECKPOINT_STEPS=1",
    );
    // The decay is below the warm-up's limit for the second update, 0.25.
    let run = train_with_base(&directory, "tiny", &format!("{arguments} TRAIN.EMA=0.125"));
    for name in ["head.decpose.weight", "backbone.bn1.running_mean"] {
        let [before, after] = [1, 2].map(|step| run.read_tensors(step, "ema.safetensors", name));
        assert_linear_combination(
            &after,
            &[
                (0.125, &before),
                (0.875, &run.read_tensors(2, "model.safetensors", name)),
            ],
        );
    }
    let ema_run = train_with_base(
        &directory,
        "average",
        "GENERAL.TOTAL_STEPS=1 MODEL.WEIGHTS=checkpoints/tiny/step-00000002/ema.safetensors",
    );
    assert_close(
        ema_run.read_curve("val/loss")[0],
        run.read_curve("val/loss")[1],
        1e-6,
    );
}

#[test]
fn accumulation_equals_a_larger_batch_and_val_batches_limits_validation() {
    // A frozen backbone uses no batch statistics, so four micro-batches of 2 equal one batch of 8.
    let [metrics, baseline] = [
        "TRAIN.BATCH_SIZE=2 TRAIN.ACCUMULATE=4 GENERAL.VAL_BATCHES=1",
        "",
    ]
    .map(|arguments| {
        train_with_base(&TestDirectory::with_resnet(), "tiny", arguments).read_metrics()
    });
    for tag in ["train/loss", "train/grad_norm", "val/loss"] {
        assert_close(
            get_metric(&metrics, tag, 2),
            get_metric(&baseline, tag, 2),
            1e-4,
        );
    }
    assert!(
        (get_metric(&metrics, "val/loss", 0) / get_metric(&baseline, "val/loss", 0) - 1.0).abs()
            > 1e-3
    );
}

#[test]
fn loss_weights_scale_their_terms() {
    let weights = [
        ("keypoints_2d", 0.02),
        ("keypoints_3d", 0.0),
        ("global_orient", 0.3),
        ("body_pose", 0.04),
        ("betas", 0.05),
    ];
    let metrics = collect_metrics(
        &weights
            .map(|(term, weight)| format!("LOSS_WEIGHTS.{term}={weight}"))
            .join(" "),
    );
    let terms = weights
        .map(|(term, weight)| weight * get_metric(&BASELINE_METRICS, &format!("train/{term}"), 1));
    assert_close(
        get_metric(&metrics, "train/loss", 1),
        terms.iter().sum(),
        1e-6,
    );
    assert_ne!(
        get_metric(&metrics, "train/grad_norm", 1),
        get_metric(&BASELINE_METRICS, "train/grad_norm", 1)
    );
}
