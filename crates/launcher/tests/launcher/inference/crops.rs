//! `predict` crops as validation does, and as upstream does for upstream's weights.

use std::fs;

use baton::config::{Config, Split};
use baton::data::{Image, Region, SampleId};
use baton::trainer::{PredictionInput, TaskFactory};
use baton_models::ParameterLayout;
use serde_json::json;

use super::*;

const DECODER: &str = "TRANSFORMER_DECODER: {depth: 1, dim: 8, mlp_dim: 8, heads: 2, dim_head: 4}";

/// One person in `a.png`, with a box wider than it is tall.
fn write_coco_file(directory: &TestDirectory) {
    let keypoints = [30, 20, 2];
    let annotations = json!({
        "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 48}],
        "categories": [{"id": 1, "name": "person", "keypoints": ["nose"]}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [7, 4, 50, 37], "keypoints": keypoints}],
    });
    fs::write(directory.get_path("coco.json"), annotations.to_string()).unwrap();
}

#[test]
fn predict_crop_equals_validation_crop() {
    let directory = create_project("hmr", "");
    write_image(&directory, "classes/person/a.png", 0);
    write_image(&directory, "classes/table/b.png", 1);
    write_coco_file(&directory);
    let create_coco_entry = |kind: &str| json!({"TYPE": kind, "DATASET_FILE": directory.get_path("coco.json"), "IMG_DIR": directory.get_path("")});
    let directory_entry = json!({"TYPE": "ImageFolder", "IMG_DIR": directory.get_path("classes")});
    let cases: [(&str, TaskFactory, Value); 3] = [
        ("hmr", &baton_hmr::build, create_coco_entry("CocoKeypoints")),
        ("classify", &baton_classify::build, directory_entry),
        (
            "detect",
            &baton_detect::build,
            create_coco_entry("CocoBoxes"),
        ),
    ];
    for (task_name, build, entry) in cases {
        let config = json!({
            "MODEL": {"TASK": task_name, "IMAGE_SIZE": 32, "BACKBONE": {"NUM_LAYERS": 18}},
            "DATASETS": {"TRAIN": {"FILES": entry}, "VAL": {"FILES": entry}},
        });
        let config = Config::from_yaml(&config.to_string(), &[]).unwrap();
        let device = baton::burn::tensor::Device::flex();
        let task = build(&config, ParameterLayout::default().builder(), &device).unwrap();
        let (dataset, size) = (task.data(Split::Val).unwrap().unwrap(), config.model.size());
        let (mut expected, mut labels) =
            (vec![0; size.byte_count()], vec![0.0; dataset.label_len()]);
        let id = SampleId { part: 0, index: 0 };
        dataset
            .load(id, None, size, &mut expected, &mut labels)
            .unwrap();

        let region = Region {
            left: 7.0,
            top: 4.0,
            right: 57.0,
            bottom: 41.0,
        };
        let input = PredictionInput {
            boxes: Some(vec![region]),
            ..PredictionInput::default()
        };
        let image = Image::open(&directory.get_path("a.png")).unwrap();
        assert!(
            task.views(&input, &image).unwrap() == [expected],
            "{task_name}"
        );
    }
}

/// The side of the crop around a box of 40 x 20 pixels, from the depth `2 * focal / (side * scale)`.
fn measure_crop_side(directory: &TestDirectory, arguments: &str) -> f64 {
    directory.remove_predictions();
    let prediction = run_predict(directory, &format!("a.png --box 10,10,50,30 {arguments}"));
    let person = &prediction["people"][0];
    let [focal_length, depth, scale] = [
        &person["focal_length"],
        &person["translation"][2],
        &person["camera"][0],
    ]
    .map(|value| value.as_f64().unwrap());
    (2.0 * focal_length / (depth * scale) * 100.0).round() / 100.0
}

#[test]
fn upstream_weights_get_the_crop_of_upstream_inference() {
    let directory = create_project(
        "hmr",
        &format!("SMPL_HEAD: {{IN_CHANNELS: 2048, {DECODER}}}"),
    );
    directory.assert_command("", 0, &[]);
    fs::write(
        directory.get_path("released.safetensors"),
        directory.get_run("tiny").read_weights(1),
    )
    .unwrap();
    let weights = "--weights released.safetensors";
    for (arguments, expected_side) in [
        (String::new(), 48.0),
        (weights.into(), 53.33),
        (format!("{weights} MODEL.BBOX_SHAPE=[1,1]"), 40.0),
        (format!("{weights} MODEL.BBOX_PADDING=1.5"), 80.0),
        (format!("{weights} ~MODEL.SMPL_HEAD.IN_CHANNELS"), 48.0),
    ] {
        assert_eq!(
            measure_crop_side(&directory, &arguments),
            expected_side,
            "{arguments}"
        );
    }

    write_coco_file(&directory);
    let dataset = r#"DATASETS.VAL={"FILES":{"TYPE":"CocoKeypoints","DATASET_FILE":"coco.json","IMG_DIR":"."}}"#;
    let run_eval = |arguments: &str| {
        let mut command =
            directory.create_baton_command(&format!("eval --json {weights} {dataset} {arguments}"));
        let output = command.output().unwrap();
        let stdout = output.stdout.clone();
        assert_exit_code(0, Ok(output));
        stdout
    };
    assert!(run_eval("") == run_eval("MODEL.BBOX_SHAPE=[192,256]"));
    assert!(run_eval("") != run_eval("MODEL.BBOX_SHAPE=[1,1]"));

    directory.assert_command(&format!("export {weights}"), 0, &[]);
    let model = fs::read(directory.get_path("tiny.onnx")).unwrap();
    assert!(String::from_utf8_lossy(&model).contains(r#""padding":1.0,"box_shape":[192,256]"#));
}
