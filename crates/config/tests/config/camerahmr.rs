//! CameraHMR's keys, and the defaults of the full-image camera.

use std::path::Path;

use baton_config::{Config, DatasetEntry};

use crate::requests::load_checked;
use crate::{assert_error, load_yaml};

/// The keys in which CameraHMR's config differs from HMR 2.0's config.
const CONFIG: &str = "
TRAIN: {BATCH_SIZE: 64, LOSS_REDUCTION: mean, LOSS_TYPE: l1}
MODEL: {TYPE: smpl, FINETUNE: False, IMAGE_SIZE: 256, SMPL_HEAD: {TYPE: transformer_decoder}}
LOSS_WEIGHTS: {VERTICES: 0.0005, KEYPOINTS_2D: 0.0, KEYPOINTS_2D_CROP: 0.05, BETAS: 0.001, JAW_POSE: 0.0001, VERTS2D: 0, TRANS_LOSS: 0.0}
DATASETS:
  DATASETS_AND_RATIOS: closeup-gym-bbox44_insta-1
  VAL_DATASETS: emdb-smpl
  CONFIG: {VERTS2D: 0}
";

fn list_names(entries: &[DatasetEntry]) -> Vec<&str> {
    entries.iter().map(|entry| entry.name.as_str()).collect()
}

#[test]
fn camerahmrs_config_selects_the_model_of_the_preset() {
    let (config, preset) = (
        load_yaml(CONFIG, &["exp_name=camerahmr"]),
        Config::load(Path::new("camerahmr.yaml"), &[]).unwrap(),
    );
    assert_eq!(config.list_unread_keys(), [""; 0]);
    assert_eq!(
        (&config.model, &config.smpl, &config.extra),
        (&preset.model, &preset.smpl, &preset.extra)
    );
    assert_eq!(
        (&config.loss_weights, &config.datasets.val),
        (&preset.loss_weights, &preset.datasets.val)
    );
    assert_eq!(
        list_names(&config.datasets.train),
        ["closeup-gym-bbox44", "insta-1"]
    );
    assert_eq!(config.datasets.train[0].rotate_images, Some(true));
    assert_eq!(
        load_yaml(&config.to_yaml(), &[])
            .list_differences(&config)
            .len(),
        0
    );
}

#[test]
fn overrides_may_use_the_keys_of_camerahmr_or_of_baton() {
    let config = load_yaml(
        CONFIG,
        &[
            "LOSS_WEIGHTS.KEYPOINTS_2D_CROP=2",
            "DATASETS.VAL_DATASETS=coco-val-smpl_spec-test-smpl",
            "DATASETS.TRAIN.insta-1.IMG_DIR=insta",
        ],
    );
    assert_eq!(config.loss_weights.keypoints_2d, 2.0);
    assert_eq!(
        list_names(&config.datasets.val),
        ["coco-val-smpl", "spec-test-smpl"]
    );
    assert_eq!(config.datasets.train[1].img_dir, Some("insta".into()));
}

#[test]
fn unsupported_settings_of_camerahmr_are_rejected() {
    for (old, new, expected) in [
        ("TYPE: smpl", "TYPE: smplx", "SMPL-X"),
        ("l1", "l2", "TRAIN.LOSS_TYPE"),
        ("False", "True", "MODEL.WEIGHTS"),
        ("2D: 0.0", "2D: 0.1", "only in the crop"),
        ("LOSS: 0.0", "LOSS: 0.1", "no such loss term"),
        ("insta-1", "aic_aic", "`aic` twice"),
        ("insta-1", "insta-3", "did you mean"),
    ] {
        assert_error(load_checked(&CONFIG.replace(old, new), ""), &[expected]);
    }
}

#[test]
fn the_full_image_camera_changes_defaults() {
    let yaml =
        "DATASETS: {VAL: {A: {TYPE: Synthetic}, B: {TYPE: Synthetic, FIELD_OF_VIEW: [5, 6]}}}";
    let get_values = |overrides: &[&str]| {
        let config = load_yaml(yaml, overrides);
        (
            config.extra.posed_keypoints_3d,
            [0, 1].map(|index| config.datasets.val[index].field_of_view),
        )
    };
    assert_eq!(get_values(&[]), (None, [None, Some([5.0, 6.0])]));
    assert_eq!(
        get_values(&["MODEL.CAMERA=full_image"]),
        (Some(true), [Some([40.0, 100.0]), Some([5.0, 6.0])])
    );
    for (argument, expected) in [
        ("EXTRA.FOCAL_LENGTH=1000", "only with MODEL.CAMERA: crop"),
        ("DATASETS.VAL.B.FIELD_OF_VIEW=[6,5]", "[min, max]"),
    ] {
        assert_error(
            load_checked(yaml, &format!("MODEL.CAMERA=full_image {argument}")),
            &[expected],
        );
    }
}
