//! The classify task, from the command line.

use std::fs;

use image::{Rgb, RgbImage};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::process::{BatonProcess, UNBOUNDED_STEPS};
use crate::test_directory::{TestDirectory, assert_contains};

const CLASSIFY: &str = "MODEL.TASK=classify";
const AUGMENTED: &str = "MODEL.TASK=classify CLASSIFY.AUTO_AUGMENT=cifar10 CLASSIFY.AUGMENT_INTERPOLATION=bilinear \
    CLASSIFY.LABEL_SMOOTHING=0.1 TRAIN.MULTI_SCALE.MIN_H=24 TRAIN.MULTI_SCALE.MAX_H=56 TRAIN.MULTI_SCALE.CHECK_SCALE_DIV_FACTOR=8";

#[test]
fn resume_is_exact_with_multi_scale_and_autoaugment() {
    let directory = TestDirectory::with_resnet();
    for worker_count in [0, 2] {
        let arguments = format!("{AUGMENTED} {UNBOUNDED_STEPS} GENERAL.NUM_WORKERS={worker_count}");
        BatonProcess::spawn_and_wait_for_step(&directory, &arguments)
            .stop_with_signal(Signal::SIGTERM);
    }
    let final_arguments = format!(
        "{AUGMENTED} GENERAL.TOTAL_STEPS={}",
        directory.get_run("tiny").find_latest_step() + 6
    );
    let uninterrupted = directory.run_training("uninterrupted", &final_arguments);
    directory
        .run_training("tiny", &final_arguments)
        .assert_identical(&uninterrupted);
    let fixed_size = directory.run_training(
        "fixed-size",
        &format!("{AUGMENTED} TRAIN.MULTI_SCALE.N_SCALE=0"),
    );
    assert_ne!(
        fixed_size.read_curve("train/loss"),
        uninterrupted.read_curve("train/loss")[..4]
    );
}

#[test]
fn two_ranks_match_the_input_sizes_and_metrics_of_one_rank() {
    let directory = TestDirectory::with_resnet();
    let [single_rank, two_ranks] = [1, 2].map(|world_size| {
        // With LR=0, a step's loss depends only on its samples and the input size.
        let arguments = format!(
            "{AUGMENTED} CLASSIFY.MULTI_LABEL=true GENERAL.USE_SYNCBN=true GENERAL.MIXED_PRECISION=false TRAIN.LR=0 \
             GENERAL.TOTAL_STEPS=6 DATASETS.VAL.SYNTH.NUM_SAMPLES=21 GENERAL.NUM_GPUS={world_size} TRAIN.BATCH_SIZE={}",
            8 / world_size
        );
        directory.run_training(&format!("on-{world_size}"), &arguments)
    });
    for tag in ["train/loss", "val/loss", "val/top1", "val/top5", "val/map"] {
        two_ranks.assert_curve_close(&single_rank, tag, 1e-4);
    }
    two_ranks.assert_curve_close(&single_rank, "train/grad_norm", 1e-2);
}

#[test]
fn image_folder_is_learned_and_checkpoint_stores_its_classes() {
    let directory = TestDirectory::new();
    let colors = [
        ("red", [200, 30, 30]),
        ("green", [30, 200, 30]),
        ("blue", [30, 30, 200]),
    ];
    // The validation split lacks the first class, which must not shift the class indices.
    for (split, colors) in [("train", &colors[..]), ("val", &colors[..2])] {
        for (name, color) in colors {
            fs::create_dir_all(directory.get_path(&format!("{split}/{name}"))).unwrap();
            for index in 0..5 {
                let image =
                    RgbImage::from_pixel(40, 30, Rgb(color.map(|level: u8| level + 9 * index)));
                image
                    .save(directory.get_path(&format!("{split}/{name}/{index}.png")))
                    .unwrap();
            }
        }
    }
    let arguments = format!(
        "{CLASSIFY} DATASETS.TRAIN.SYNTH.TYPE=ImageFolder DATASETS.TRAIN.SYNTH.IMG_DIR=train DATASETS.VAL.SYNTH.TYPE=ImageFolder \
         DATASETS.VAL.SYNTH.IMG_DIR=val GENERAL.TOTAL_STEPS=30 TRAIN.BATCH_SIZE=15 TRAIN.LR=3e-3 EXTRA.NUM_LOG_IMAGES=2"
    );
    let run = directory.run_training("tiny", &arguments);
    assert_eq!(run.read_curve("val/top1").last(), Some(&1.0));

    fs::rename(
        directory.get_path("train/blue"),
        directory.get_path("train/azure"),
    )
    .unwrap();
    let extended_arguments = format!("{arguments} GENERAL.TOTAL_STEPS=31");
    assert_contains(
        &directory.assert_command(&extended_arguments, 2, &["azure"]),
        &["blue"],
    );

    fs::remove_dir_all(directory.get_path("train")).unwrap();
    directory.assert_command(&format!("predict val/green/0.png {arguments}"), 0, &[]);
    let prediction: Value =
        serde_json::from_str(&directory.read_text("predictions/predictions.jsonl")).unwrap();
    assert_eq!(
        (&prediction["labels"], &prediction["top"][0]["class"]),
        (&json!(["green"]), &json!(1))
    );
    let top_entries = prediction["top"].as_array().unwrap().iter();
    let probability_sum: f64 = top_entries
        .map(|entry| entry["probability"].as_f64().unwrap())
        .sum();
    assert!((probability_sum - 1.0).abs() < 1e-5, "{prediction}");
}

#[test]
fn ineffective_or_invalid_keys_are_rejected() {
    let directory = TestDirectory::new();
    for (arguments, expected_substring) in [
        ("CLASSIFY.CROP_FRACTION=[0.9,0.9]", "CROP_MODE: mnn"),
        (
            "CLASSIFY.CROP_MODE=mnn CLASSIFY.CROP_FRACTION=[0,1]",
            "above 0 and at most 1",
        ),
        (
            "CLASSIFY.CROP_MODE=mnn CLASSIFY.CROP_FRACTION=[1,1,1]",
            "a list of 2 numbers",
        ),
        (
            "CLASSIFY.CROP_MODE=mnn CLASSIFY.RANDOM_CROP=true",
            "CROP_FRACTION below 1",
        ),
        (
            "CLASSIFY.CROP_MODE=padded CLASSIFY.CROP_SCALE=[0.5,1]",
            "CROP_MODE: resized",
        ),
        ("CLASSIFY.CROP_RATIO=[2,1]", "the minimum first"),
        ("CLASSIFY.CROP_PADDING=2", "CROP_MODE: padded"),
        ("CLASSIFY.AUGMENT_FILL=20", "CLASSIFY.AUTO_AUGMENT"),
        ("CLASSIFY.PRETRAINED_HEAD=true", "PRETRAINED_WEIGHTS"),
    ] {
        directory.assert_command(&format!("{CLASSIFY} {arguments}"), 2, &[expected_substring]);
    }
}
