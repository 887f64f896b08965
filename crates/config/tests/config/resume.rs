//! Which changes forbid a resume.

use crate::load_yaml;

const SAVED: &str = "
TRAIN: {EMA: 0.9}
DATASETS:
  TRAIN: {A: {TYPE: Synthetic}, B: {TYPE: Synthetic}}
  VAL: {V: {TYPE: Synthetic}}";

fn list_conflicts(overrides: &[&str]) -> Vec<String> {
    let conflicts =
        load_yaml(SAVED, overrides).list_resume_conflicts(&load_yaml(SAVED, &[]), false);
    conflicts.iter().map(ToString::to_string).collect()
}

#[test]
fn changes_to_the_model_or_the_data_conflict() {
    for (key, saved, current) in [
        ("GENERAL.SEED", "0", "1"),
        ("TRAIN.SHUFFLE", "true", "false"),
        ("TRAIN.OPTIMIZER", "adamw", "sgd"),
        ("TRAIN.EMA", "0.9", "0.0"),
        ("MODEL.IMAGE_SIZE", "224", "64"),
        ("MODEL.BACKBONE.FREEZE", "false", "true"),
        ("SMPL.MODEL_PATH", "unset", "smpl.npz"),
        ("EXTRA.FOCAL_LENGTH", "5000.0", "1000.5"),
        ("DATASETS.CONFIG.DO_FLIP", "true", "false"),
        ("DATASETS.TRAIN.B.NUM_SAMPLES", "unset", "5"),
    ] {
        assert_eq!(
            list_conflicts(&[key, current]),
            [format!("{key}: was {saved}, now {current}")]
        );
    }
    assert_eq!(
        list_conflicts(&["DATASETS.TRAIN={B: {TYPE: Synthetic}, A: {TYPE: Synthetic}}"]),
        [r#"DATASETS.TRAIN: was ["A","B"], now ["B","A"]"#]
    );
}

#[test]
fn other_changes_are_only_differences() {
    for (key, value) in [
        ("GENERAL.NUM_WORKERS", "1"),
        ("GENERAL.TOTAL_STEPS", "7"),
        ("GENERAL.BACKEND", "cpu"),
        ("TRAIN.LR", "1"),
        ("TRAIN.EMA", "0.99"),
        ("MODEL.BACKBONE.PRETRAINED_WEIGHTS", "hf://a/b"),
        ("DATASETS.VAL.V.NUM_SAMPLES", "5"),
        ("DATASETS.VAL", "{}"),
        ("MY.KEY", "1"),
    ] {
        assert_eq!(list_conflicts(&[key, value]), [""; 0]);
        let differences = load_yaml(SAVED, &[key, value]).list_differences(&load_yaml(SAVED, &[]));
        assert_eq!(
            differences
                .iter()
                .map(|difference| &difference.key)
                .collect::<Vec<_>>(),
            [key]
        );
    }
}

#[test]
fn the_global_batch_size_is_not_a_conflict() {
    assert_eq!(list_conflicts(&["GENERAL.NUM_GPUS=2"]), [""; 0]);
}

#[test]
fn a_discriminator_can_be_dropped_but_not_added() {
    let adversarial = load_yaml(
        SAVED,
        &["LOSS_WEIGHTS.ADVERSARIAL=1", "DATASETS.MOCAP=a.npz"],
    );
    assert_eq!(
        load_yaml(SAVED, &[]).list_resume_conflicts(&adversarial, false),
        []
    );
    assert_eq!(
        adversarial
            .list_resume_conflicts(&load_yaml(SAVED, &[]), false)
            .len(),
        2
    );
}
