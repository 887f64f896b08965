//! Each config key has its documented effect.

mod coverage;
mod model;
mod optimizer;
mod task_keys;
mod training_loop;

use std::sync::LazyLock;

use crate::run_files::{Metrics, RunFiles};
use crate::test_directory::TestDirectory;

/// A frozen backbone keeps the many runs of this module cheap.
const BASE_OVERRIDES: &str = "MODEL.BACKBONE.FREEZE=true GENERAL.MIXED_PRECISION=false GENERAL.TOTAL_STEPS=2 TRAIN.BATCH_SIZE=8 \
                    TRAIN.OPTIMIZER=sgd TRAIN.LR=0.01 TRAIN.WEIGHT_DECAY=0";

/// Overrides under `DATASETS.CONFIG`. Those in one list are equivalent.
const AUGMENTATION_OVERRIDES: &[&[&str]] = &[
    &["ROT_FACTOR=0", "ROT_AUG_RATE=0"],
    &["TRANS_FACTOR=0", "TRANS_AUG_RATE=0"],
    &["DO_FLIP=false", "FLIP_AUG_RATE=0"],
    &["SCALE_FACTOR=0"],
    &["COLOR_SCALE=0"],
    &["EXTREME_CROP_AUG_RATE=1"],
    &["EXTREME_CROP_AUG_LEVEL=1 DATASETS.CONFIG.EXTREME_CROP_AUG_RATE=1"],
];

/// Overrides that change the first step's loss, and whether each changes the initial validation.
const INPUT_OVERRIDES: &[(&str, bool)] = &[
    ("GENERAL.SEED=1", true),
    ("TRAIN.SHUFFLE=false", false),
    ("TRAIN.NORMALIZE_PER_IMAGE=true", true),
    ("MODEL.IMAGE_SIZE=24", true),
    ("MODEL.IMAGE_MEAN=[0,0,0]", true),
    ("MODEL.IMAGE_STD=[1,1,1]", true),
    ("MODEL.BACKBONE.FORM=timm", true),
    ("MODEL.BACKBONE.DEPTH=2", true),
    ("MODEL.BACKBONE.EMBED_DIM=32", true),
    ("MODEL.BACKBONE.PATCH_SIZE=16", true),
    ("MODEL.HEAD.ITERATIONS=1", true),
    ("MODEL.HEAD.DROPOUT=0", false),
    ("EXTRA.FOCAL_LENGTH=100", true),
    ("EXTRA.PELVIS_IND=0", true),
];

fn train_with_base(directory: &TestDirectory, name: &str, arguments: &str) -> RunFiles {
    directory.run_training(name, &format!("{BASE_OVERRIDES} {arguments}"))
}

fn collect_metrics(arguments: &str) -> Metrics {
    train_with_base(&TestDirectory::new(), "tiny", arguments).read_metrics()
}

static BASELINE_METRICS: LazyLock<Metrics> = LazyLock::new(|| collect_metrics(""));

fn get_metric(metrics: &Metrics, tag: &str, step: u64) -> f64 {
    metrics[&(tag.into(), step)]
}

/// Reads one trainable tensor of the head.
fn read_head_weight(run: &RunFiles, step: u64) -> Vec<f64> {
    run.read_tensors(step, "model.safetensors", "head.decpose.weight")
}

#[test]
fn each_augmentation_has_a_distinct_effect_on_training_only() {
    let mut previous_metrics = vec![BASELINE_METRICS.clone()];
    for equivalent_overrides in AUGMENTATION_OVERRIDES {
        let results: Vec<_> = equivalent_overrides
            .iter()
            .map(|change| collect_metrics(&format!("DATASETS.CONFIG.{change}")))
            .collect();
        assert!(
            results.iter().all(|metrics| *metrics == results[0])
                && !previous_metrics.contains(&results[0]),
            "{equivalent_overrides:?}"
        );
        assert_eq!(
            get_metric(&results[0], "val/loss", 0),
            get_metric(&BASELINE_METRICS, "val/loss", 0),
            "{equivalent_overrides:?}"
        );
        previous_metrics.extend(results);
    }
}

#[test]
fn input_keys_change_the_loss() {
    for &(change, changes_validation) in INPUT_OVERRIDES {
        let metrics = collect_metrics(change);
        let differs_from_baseline =
            |tag, step| get_metric(&metrics, tag, step) != get_metric(&BASELINE_METRICS, tag, step);
        assert_eq!(
            (
                differs_from_baseline("train/loss", 1),
                differs_from_baseline("val/loss", 0)
            ),
            (true, changes_validation),
            "{change}"
        );
    }
}
