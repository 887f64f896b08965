//! Parameter groups, freezing and the datasets' loss weights. `scripts/tests/test_fine_tuning.py`
//! compares the updates with PyTorch's updates.

use crate::run_files::{RunFiles, assert_close};
use crate::test_directory::TestDirectory;

/// For the default ViT. Steps 1 and 2 train only the head.
pub const FINE_TUNING: &str = "GENERAL.MIXED_PRECISION=false TRAIN.BATCH_SIZE=4 TRAIN.LR=0.01 TRAIN.EMA=0.5 \
    MODEL.BACKBONE.DEPTH=3 MODEL.BACKBONE.DROP_PATH_RATE=0.4 MODEL.BACKBONE.FREEZE_BLOCKS=1 \
    MODEL.BACKBONE.FREEZE_STEPS=2 TRAIN.BACKBONE_LR_MULTIPLIER=0.5 TRAIN.LAYER_DECAY=0.7 TRAIN.WEIGHT_DECAY=0.5 \
    TRAIN.NO_WEIGHT_DECAY=[biases,norms,embeddings] TRAIN.ADAM_BETAS=[0.8,0.9] TRAIN.ADAM_EPSILON=1e-3 \
    TRAIN.CLIP_GRAD=true DATASETS.TRAIN.SYNTH.LOSS_WEIGHT.KEYPOINTS_3D=0.5";

fn is_changed(run: &RunFiles, prefix: &str, steps: [u64; 2]) -> bool {
    let [before, after] = steps.map(|step| run.read_tensors(step, "model.safetensors", prefix));
    before != after
}

#[test]
fn unfreezing_resumes_exactly_and_agrees_on_two_ranks() {
    let directory = TestDirectory::new();
    let expected = directory.run_training("uninterrupted", FINE_TUNING);
    let train_until = |step: u64| {
        let arguments =
            format!("{FINE_TUNING} GENERAL.CHECKPOINT_SAVE_TOP_K=9 GENERAL.TOTAL_STEPS={step}");
        directory.run_training("resumed", &arguments)
    };
    let [.., resumed] = [1, 2, 3, 4].map(train_until);
    for name in [
        "model.safetensors",
        "optimizer.safetensors",
        "ema.safetensors",
    ] {
        assert!(
            resumed.read_checkpoint_file(4, name) == expected.read_checkpoint_file(4, name),
            "{name}"
        );
    }
    assert!(is_changed(&resumed, "head", [1, 2]) && !is_changed(&resumed, "backbone", [1, 2]));
    let moments = resumed.read_tensors(2, "optimizer.safetensors", "backbone");
    assert!(moments.iter().all(|&value| value == 0.0));
    assert!(is_changed(&resumed, "backbone.blocks.1", [2, 3]));
    for prefix in [
        "backbone.pos_embed",
        "backbone.patch_embed",
        "backbone.blocks.0",
    ] {
        assert!(!is_changed(&resumed, prefix, [1, 4]), "{prefix}");
    }

    let arguments = format!("{FINE_TUNING} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=2");
    let distributed = directory.run_training("distributed", &arguments);
    for tag in ["train/loss", "train/grad_norm", "val/loss"] {
        distributed.assert_curve_close(&expected, tag, 1e-4);
    }
    assert!(distributed.measure_gradient_error(&expected, "backbone") < 1e-4);
}

#[test]
fn the_classifier_and_the_detector_train_before_their_backbone() {
    let directory = TestDirectory::new();
    for task in ["classify", "detect"] {
        let arguments = format!(
            "MODEL.TASK={task} MODEL.BACKBONE.DEPTH=2 MODEL.BACKBONE.FROZEN_STAGES=1 MODEL.BACKBONE.FREEZE_STEPS=2 \
             GENERAL.TOTAL_STEPS=3 GENERAL.CHECKPOINT_STEPS=1 GENERAL.CHECKPOINT_SAVE_TOP_K=9"
        );
        let run = directory.run_training(task, &arguments);
        assert!(is_changed(&run, "", [1, 2]), "{task}");
        assert!(!is_changed(&run, "backbone.blocks", [1, 2]), "{task}");
        assert!(!is_changed(&run, "backbone.blocks.0", [2, 3]), "{task}");
        assert!(is_changed(&run, "backbone.blocks.1", [2, 3]), "{task}");
    }
}

#[test]
fn a_loss_weight_scales_only_its_datasets_samples() {
    let directory = TestDirectory::new();
    let run_training = |name, arguments: &str| {
        let base = "GENERAL.MIXED_PRECISION=false GENERAL.TOTAL_STEPS=1 TRAIN.OPTIMIZER=sgd TRAIN.WEIGHT_DECAY=0 \
                    TRAIN.SHUFFLE=false DATASETS.TRAIN.SYNTH.NUM_SAMPLES=2";
        directory.run_training(name, &format!("{base} {arguments}"))
    };
    let alone = run_training("alone", "");
    let betas_only = run_training("by-term", "DATASETS.TRAIN.SYNTH.LOSS_WEIGHT.BETAS=3");
    // The same two samples are half of each batch here.
    let mixed = run_training(
        "mixed",
        "TRAIN.ACCUMULATE=2 DATASETS.TRAIN.SYNTH.LOSS_WEIGHT=2 DATASETS.TRAIN.OTHER.TYPE=Synthetic \
         DATASETS.TRAIN.OTHER.NUM_SAMPLES=2 DATASETS.TRAIN.OTHER.LOSS_WEIGHT=0",
    );
    mixed.assert_curve_close(&alone, "train/loss", 1e-6);
    assert!(mixed.measure_gradient_error(&alone, "") < 1e-6);
    for (tag, factor) in [
        ("train/betas", 3.0),
        ("train/body_pose", 1.0),
        ("val/loss", 1.0),
    ] {
        assert_close(
            betas_only.read_curve(tag)[0],
            factor * alone.read_curve(tag)[0],
            1e-6,
        );
    }
}

#[test]
fn a_request_that_cannot_take_effect_is_an_error() {
    let directory = TestDirectory::new();
    for (arguments, expected) in [
        (
            "MODEL.BACKBONE.FREEZE_BLOCKS=2",
            "FREEZE_BLOCKS is 2, but the backbone has 1 blocks",
        ),
        (
            "MODEL.BACKBONE.FREEZE_BLOCKS=1 MODEL.BACKBONE.FROZEN_STAGES=0",
            "conflicts with",
        ),
        (
            "MODEL.BACKBONE.FREEZE_BLOCKS=1 TRAIN.LAYER_DECAY=0.5",
            "TRAIN.LAYER_DECAY: the model has no",
        ),
        (
            "TRAIN.NO_WEIGHT_DECAY=[pos_embed]",
            "`pos_embed` matches no tensor",
        ),
        (
            "TRAIN.SCHEDULE=cosine TRAIN.MIN_LR=1",
            "TRAIN.MIN_LR: expected at most TRAIN.LR",
        ),
        ("TRAIN.ADAM_BETAS=[0.9,1]", "from 0 to below 1"),
        ("DATASETS.TRAIN.SYNTH.LOSS_WEIGHT=-1", "0 or more"),
        (
            "DATASETS.TRAIN.SYNTH.LOSS_WEIGHT.POSE=2",
            "its terms are keypoints_2d, keypoints_3d",
        ),
    ] {
        directory.assert_command(arguments, 2, &[expected]);
    }
    directory.assert_command(
        "check TRAIN.NO_WEIGHT_DECAY=[bias]",
        2,
        &["matches no tensor"],
    );
}
