//! The formats of `predict --boxes`, and their scores and classes.

use std::fs;

use serde_json::json;

use super::*;

const COCO_NAMES: [&str; 2] = ["000000000007.png", "COCO_val2014_000000000012.png"];

fn write_json(directory: &TestDirectory, name: &str, value: Value) {
    fs::write(directory.get_path(name), value.to_string()).unwrap();
}

/// The `field` of each person of each image.
#[track_caller]
fn predict_field(directory: &TestDirectory, arguments: &str, field: &str) -> Value {
    directory.assert_command(&format!("predict --no-pictures {arguments}"), 0, &[]);
    let list_values = |line: &Value| -> Value {
        let people = line["people"].as_array().unwrap();
        people.iter().map(|person| person[field].clone()).collect()
    };
    (directory.read_predictions().iter().map(list_values)).collect()
}

fn create_result(image_id: Value, category_id: u32, left: u32, score: f64) -> Value {
    json!({"image_id": image_id, "category_id": category_id, "bbox": [left, 4, 20, 30], "score": score})
}

#[test]
fn the_fifth_value_is_a_score_with_a_threshold() {
    let directory = train_project("hmr");
    let write_boxes = |boxes| write_json(&directory, "boxes.json", json!({"a.png": boxes}));
    let predict_scores = |options: &str| {
        let arguments = format!("a.png --boxes boxes.json {options}");
        predict_field(&directory, &arguments, "score")
    };
    let assert_error = |options: &str, expected: &[&str]| {
        let arguments = format!("predict a.png --boxes boxes.json {options}");
        directory.assert_command(&arguments, 2, expected);
    };
    // The last box is empty, which matters only if it is selected.
    write_boxes(json!([
        [1, 2, 30, 40, 0.5],
        [2, 2, 30, 40, 0.75],
        [3, 2, 30, 40],
        [64, 2, 64, 40, 0.125]
    ]));
    assert_eq!(predict_scores(""), json!([[0.75, null]]));
    assert_eq!(
        predict_scores("--box-threshold 0.5"),
        json!([[0.5, 0.75, null]])
    );
    assert_error("--box-threshold 0", &["box 3 of \"a.png\"", "left < right"]);
    assert_error("--detector-class person", &["have no class"]);

    write_boxes(json!([[1, 2, 30, 40, 87], [2, 2, 30, 40, 12]]));
    assert_error("", &["the score is 87", "--box-threshold"]);
    assert_eq!(predict_scores("--box-threshold 50"), json!([[87.0]]));
    write_boxes(json!([[1, 2, 30, 40]]));
    assert_error("--box-threshold 0.5", &["have no scores"]);
    write_boxes(json!([[1, 2, 30, 40, 0.9, 0]]));
    assert_error("", &["a.png", "optionally a score", "line 1"]);
    for option in ["--box-threshold 0.5", "--detector-class person"] {
        let arguments = format!("predict a.png --box 1,2,30,40 {option}");
        directory.assert_command(&arguments, 2, &["--box"]);
    }
}

#[test]
fn coco_results_are_matched_by_name_or_by_annotations() {
    let directory = train_project("hmr");
    for name in COCO_NAMES {
        write_image(&directory, format!("coco/{name}"), 0);
    }
    let results = [
        create_result(json!(12), 1, 3, 0.9),
        create_result(json!(12), 18, 5, 0.9),
        create_result(json!(12), 1, 7, 0.1),
        create_result(json!(99), 1, 9, 0.9),
    ];
    write_json(&directory, "results.json", json!(results));
    let predict_boxes = |arguments: &str| predict_field(&directory, arguments, "box");
    let create_box = |left: f64| json!([left, 4.0, left + 20.0, 34.0]);
    assert_eq!(
        predict_boxes("coco --boxes results.json"),
        json!([[], [create_box(3.0)]])
    );
    assert_eq!(
        predict_boxes("coco --boxes results.json --detector-class 18"),
        json!([[], [create_box(5.0)]])
    );

    // The number in this name is not its id.
    write_image(&directory, "frame12.png", 0);
    let arguments = "frame12.png --boxes results.json";
    let command = format!("predict {arguments}");
    directory.assert_command(&command, 2, &["frame12.png", "--coco-annotations"]);
    let annotations = json!({
        "images": [{"id": 99, "file_name": "frame12.png"}, {"id": 12, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "dog"}, {"id": 18, "name": "Person"}],
        "annotations": [
            {"image_id": 99, "category_id": 18, "bbox": [11, 4, 20, 30], "iscrowd": 0},
            {"image_id": 99, "category_id": 18, "bbox": [13, 4, 20, 30], "iscrowd": 1},
        ],
    });
    write_json(&directory, "labels.json", annotations);
    assert_eq!(
        predict_boxes(&format!("a.png {arguments} --coco-annotations labels.json")),
        json!([[create_box(5.0)], []])
    );
    assert_eq!(
        predict_boxes("a.png frame12.png --boxes labels.json"),
        json!([[], [create_box(11.0)]])
    );

    let mut named_result = create_result(json!(12), 0, 5, 0.9);
    named_result["file_name"] = "a.png".into();
    let mut results = vec![create_result(json!("frame12"), 0, 3, 0.9), named_result];
    write_json(&directory, "results.json", json!(results));
    assert_eq!(
        predict_boxes(&format!("a.png {arguments}")),
        json!([[create_box(5.0)], [create_box(3.0)]])
    );
    directory.assert_command("predict coco --boxes results.json", 2, &["no result"]);
    results.push(create_result(json!("frame12"), 1, 7, 0.9));
    write_json(&directory, "results.json", json!(results));
    directory.assert_command(&command, 2, &[r#"{"0", "1"} with --detector-class"#]);

    // Only dogs, and only the ids of other images.
    for (image_id, category_id, expected) in [(12, 18, r#"{"18"} with"#), (99, 1, "no result")] {
        let results = json!([create_result(json!(image_id), category_id, 3, 0.9)]);
        write_json(&directory, "results.json", results);
        directory.assert_command("predict coco --boxes results.json", 2, &[expected]);
    }
}

#[test]
fn a_detectors_predictions_give_the_boxes_of_the_detector() {
    let directory = train_project("hmr");
    directory.run_training("detector", "MODEL.TASK=detect DETECT.KEEP_TOP_K=6");
    write_image(&directory, "b.png", 1);
    let command = "predict -c checkpoints/detector a.png b.png --out detections";
    directory.assert_command_line(command, 0, &[]);
    let text = directory.read_text("detections/predictions.jsonl");
    let first_line: Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let get_score = |index: usize| first_line["detections"][index]["score"].as_f64().unwrap();
    let threshold = get_score(2).midpoint(get_score(3));
    let predict_sorted_boxes = |options: String| -> Vec<Vec<String>> {
        let boxes = predict_field(&directory, &format!("a.png b.png {options}"), "box");
        let sort_boxes = |boxes: &Value| {
            let mut texts = Vec::from_iter(boxes.as_array().unwrap().iter().map(Value::to_string));
            texts.sort();
            texts
        };
        boxes.as_array().unwrap().iter().map(sort_boxes).collect()
    };
    let boxes = predict_sorted_boxes(format!(
        "--boxes detections/predictions.jsonl --box-threshold {threshold}"
    ));
    assert_eq!(boxes[0].len(), 3);
    assert_eq!(
        boxes,
        predict_sorted_boxes(format!(
            "--detector checkpoints/detector DETECT.VISUALIZE_THRESHOLD={threshold}"
        ))
    );

    write_image(&directory, "c.png", 2);
    for (file, expected) in [
        ("detections", "no entry for \"c.png\""),
        ("predictions", "has no `detections`"),
    ] {
        let command = format!("predict c.png --boxes {file}/predictions.jsonl");
        directory.assert_command(&command, 2, &[expected]);
    }
    let invalid_text = text.replacen(r#""score":"#, r#""score":NaN,"other":"#, 1);
    fs::write(directory.get_path("invalid.jsonl"), invalid_text).unwrap();
    let command = "predict a.png --boxes invalid.jsonl";
    directory.assert_command(command, 2, &["predictions.jsonl of a detector", "line 1"]);
}
