//! Training and prediction with the full-image camera and the vertex loss.

use std::fs;

use glam::{Vec2, Vec3};
use image::RgbImage;
use serde_json::{Value, from_value};

use crate::test_directory::TestDirectory;

const CAMERA: &str =
    "MODEL.CAMERA=full_image LOSS_WEIGHTS.VERTICES=0.001 GENERAL.MIXED_PRECISION=false";
const HEADS: [&str; 3] = [
    "",
    r#"MODEL.SMPL_HEAD={"TRANSFORMER_INPUT":"mean_shape","TRANSFORMER_DECODER":{"DIM":16,"DEPTH":1,"HEADS":2,"DIM_HEAD":4,"MLP_DIM":16}}"#,
    r#"MODEL.FLOW={"NUM_LAYERS":1,"LAYER_HIDDEN_FEATURES":8} MODEL.FC_HEAD.NUM_FEATURES=8 TRAIN.NUM_TEST_SAMPLES=2 GENERAL.USE_SYNCBN=true"#,
];

#[test]
fn each_head_resumes_exactly_and_agrees_between_one_and_two_ranks() {
    for head in HEADS {
        let directory = TestDirectory::new();
        let arguments = format!(
            "{CAMERA} {head} TRAIN.BATCH_SIZE=8 GENERAL.VAL_STEPS=2 EXTRA.NUM_LOG_IMAGES=1"
        );
        let expected = directory.run_training("expected", &arguments);
        directory.run_training("resumed", &format!("{arguments} GENERAL.TOTAL_STEPS=2"));
        directory
            .run_training("resumed", &arguments)
            .assert_identical(&expected);
        let two_ranks = directory.run_training(
            "two",
            &format!("{arguments} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=4"),
        );
        for tag in [
            "train/loss",
            "train/vertices",
            "train/grad_norm",
            "val/translation_error",
            "val/orientation_error",
        ] {
            two_ranks.assert_curve_close(&expected, tag, 1e-3);
        }
    }
}

#[test]
fn a_pack_keeps_the_intrinsics_and_the_translation() {
    let directory = TestDirectory::new();
    let expected = directory.run_training("source", CAMERA);
    directory.assert_command(&format!("pack --out packs {CAMERA}"), 0, &[]);
    let packed = directory.run_training("packed", &format!("{CAMERA} DATASETS.PACKS=packs"));
    for tag in ["train/keypoints_2d", "val/translation_error"] {
        packed.assert_curve_close(&expected, tag, 1e-3);
    }
}

#[test]
fn predicted_3d_keypoints_reproject_with_the_focal_length_of_each_image() {
    let directory = TestDirectory::new();
    directory.run_training("tiny", &format!("{CAMERA} GENERAL.TOTAL_STEPS=1"));
    for name in ["a.png", "b.png", "c.png"] {
        RgbImage::new(160, 120)
            .save(directory.get_path(name))
            .unwrap();
    }
    let write_focal_lengths = |text| fs::write(directory.get_path("focal.json"), text).unwrap();
    let command =
        format!("predict a.png b.png c.png --box 90,10,150,70 --box 0,50,30,110 {CAMERA}");
    let file_command = format!("{command} --focal-lengths focal.json");
    write_focal_lengths(r#"{"a.png": 150, "b.png": 700.5, "c.png": null}"#);
    directory.assert_command(
        &file_command,
        0,
        &["1 image(s) have no usable focal length", "c.png"],
    );

    let predictions = directory.read_predictions();
    for (prediction, focal_length) in predictions.iter().zip([150.0, 700.5, 200.0]) {
        let people: Vec<Value> = from_value(prediction["people"].clone()).unwrap();
        assert_eq!(people.len(), 2);
        for person in people {
            assert_eq!(person["focal_length"], focal_length);
            let translation: [f32; 3] = from_value(person["translation"].clone()).unwrap();
            let points: Vec<[f32; 3]> = from_value(person["keypoints_3d"].clone()).unwrap();
            let pixels: Vec<[f32; 2]> = from_value(person["keypoints_2d"].clone()).unwrap();
            for (point, pixel) in points.into_iter().zip(pixels) {
                let point = Vec3::from(point) + Vec3::from(translation);
                let projected = point.truncate() / point.z * focal_length + Vec2::new(80.0, 60.0);
                assert!(
                    projected.abs_diff_eq(pixel.into(), 1e-3),
                    "{projected} != {pixel:?}"
                );
            }
        }
    }
    // The images are equal, so only the conditioning can make these differ.
    assert_ne!(
        predictions[0]["people"][0]["betas"],
        predictions[1]["people"][0]["betas"]
    );

    directory.assert_command(
        &format!("{command} --focal-length exif"),
        2,
        &["3 image(s)", "a.png", "--focal-lengths"],
    );
    for (text, expected) in [
        (r#"{"a.png": 1}"#, "no entry for \"b.png\""),
        (r#"{"a.png": -1}"#, "above 0"),
    ] {
        write_focal_lengths(text);
        directory.assert_command(&file_command, 2, &["focal.json", expected]);
    }
}
