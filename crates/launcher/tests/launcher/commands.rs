//! `eval`, `predict`, `preview` and `check`, and multi-scale training.

use std::fs;

use serde_json::Value;

use crate::npz_dataset;
use crate::run_files::{assert_close, list_file_names};
use crate::test_directory::{BATON, TestDirectory, assert_contains, assert_exit_code};

const SECOND_VAL_DATASET: &str = "DATASETS.VAL.MORE.TYPE=Synthetic DATASETS.VAL.MORE.NUM_SAMPLES=3";

#[test]
fn eval_reproduces_the_logged_validation_per_dataset() {
    let directory = TestDirectory::with_resnet();
    directory.assert_command("eval", 2, &["has no checkpoint"]);
    let arguments = format!(
        "{SECOND_VAL_DATASET} TRAIN.EMA=0.5 GENERAL.MIXED_PRECISION=false GENERAL.CHECKPOINT_STEPS=2 GENERAL.VAL_STEPS=2"
    );
    let logged_mpjpe = directory
        .run_training("tiny", &arguments)
        .read_curve("val/mpjpe");
    let get_mpjpe = |metrics: &Value| metrics["mpjpe"].as_f64().unwrap();

    let evaluation = directory.run_eval(&arguments);
    assert_close(get_mpjpe(&evaluation["all"]), logged_mpjpe[2], 1e-6);
    let datasets = &evaluation["datasets"];
    assert_eq!(
        [&datasets["SYNTH"]["samples"], &datasets["MORE"]["samples"]],
        [5, 3]
    );
    assert_close(
        (5.0 * get_mpjpe(&datasets["SYNTH"]) + 3.0 * get_mpjpe(&datasets["MORE"])) / 8.0,
        logged_mpjpe[2],
        1e-6,
    );

    // `eval` needs no training data, and supports any world size.
    let earlier_step = format!(
        "{arguments} --weights checkpoints/tiny/step-00000002 GENERAL.NUM_GPUS=2 DATASETS.TRAIN={{}}"
    );
    assert_close(
        get_mpjpe(&directory.run_eval(&earlier_step)["all"]),
        logged_mpjpe[1],
        1e-5,
    );
    let without_ema =
        format!("{arguments} --weights checkpoints/tiny/step-00000004/model.safetensors");
    assert_ne!(
        get_mpjpe(&directory.run_eval(&without_ema)["all"]),
        logged_mpjpe[2]
    );

    let table = directory
        .create_command(BATON)
        .args(["eval", "--config", "checkpoints/tiny/step-00000002"])
        .output()
        .unwrap();
    let table = String::from_utf8(table.stdout).unwrap();
    assert!(
        table.contains(&format!("{:.4}", logged_mpjpe[1])) && table.contains("MORE"),
        "{table}"
    );
    directory.assert_command(
        "eval MODEL.BACKBONE.NUM_LAYERS=34",
        2,
        &["does not fit the config's model"],
    );
}

#[test]
fn predict_handles_each_box_and_continues_after_a_corrupt_file() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    let images = list_file_names(&directory.get_path("images"));
    let count_meshes = || {
        list_file_names(&directory.get_path("predictions"))
            .iter()
            .filter(|name| name.ends_with(".obj"))
            .count()
    };

    let boxes_json = format!(
        r#"{{"{}": [[2, 2, 20, 40], [20, 2, 40, 40]], "images/{}": []}}"#,
        images[0], images[1]
    );
    fs::write(
        directory.get_path("boxes.json"),
        format!("\u{feff}{boxes_json}\r\n"),
    )
    .unwrap();
    directory.assert_command(
        &format!(
            "predict images/{} images/{} --boxes boxes.json",
            images[0], images[1]
        ),
        0,
        &[],
    );
    assert_eq!((directory.read_predictions().len(), count_meshes()), (2, 2));
    directory.assert_command(
        "predict images --boxes boxes.json",
        2,
        &["has no entry for", &images[2]],
    );

    fs::write(directory.get_path("images/truncated.jpg"), "not an image").unwrap();
    directory.assert_command(
        "predict images TRAIN.BATCH_SIZE 3",
        1,
        &["truncated.jpg", "1 of 11 images"],
    );
    let predictions = directory.read_predictions();
    assert_eq!(
        predictions
            .iter()
            .filter(|prediction| prediction["error"].is_null())
            .count(),
        10
    );
    for file in predictions[0]["files"].as_array().unwrap() {
        assert!(
            directory
                .get_path("predictions")
                .join(file.as_str().unwrap())
                .is_file()
        );
    }
    directory.assert_command(
        "predict missing.jpg",
        2,
        &["no such file or directory", "missing.jpg"],
    );
    directory.assert_command("predict images --box 5,5,1,9", 2, &["left < right"]);
}

#[test]
fn each_detected_box_gets_a_mesh() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    let detector_overrides =
        "MODEL.TASK=detect GENERAL.TOTAL_STEPS=1 DETECT.KEEP_TOP_K=3 DETECT.VISUALIZE_THRESHOLD=0";
    directory.run_training("detector", detector_overrides);
    let image_path = format!(
        "images/{}",
        list_file_names(&directory.get_path("images"))[0]
    );
    let predict_boxes = |arguments: String, field: &str| {
        directory.remove_predictions();
        directory.assert_command(&format!("predict {image_path} {arguments}"), 0, &[]);
        let prediction = directory.read_predictions().remove(0);
        let mut boxes: Vec<_> = prediction[field]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item["box"].to_string())
            .collect();
        boxes.sort();
        boxes
    };
    let detected_boxes = predict_boxes(
        format!("{detector_overrides} GENERAL.RUN_NAME=detector"),
        "detections",
    );
    assert_eq!(
        predict_boxes("--detector checkpoints/detector".into(), "people"),
        detected_boxes
    );
    assert_eq!(
        directory.read_predictions()[0]["files"]
            .as_array()
            .unwrap()
            .len(),
        3 + 2
    );
    directory.assert_command(
        &format!("predict {image_path} --detector checkpoints/tiny"),
        2,
        &["expected detect"],
    );
}

#[test]
fn preview_draws_count_samples() {
    let directory = TestDirectory::new();
    let render_grid = |arguments: &str| {
        directory.assert_command(&format!("preview --out grids/a.png {arguments}"), 0, &[]);
        image::open(directory.get_path("grids/a.png"))
            .unwrap()
            .into_rgb8()
    };
    let (one_sample, five_samples) = (render_grid("--count 1"), render_grid("--count 5"));
    assert_eq!(
        five_samples.dimensions(),
        (3 * one_sample.width(), 2 * one_sample.height())
    );
    assert!(
        one_sample
            .enumerate_pixels()
            .all(|(x, y, pixel)| five_samples.get_pixel(x, y) == pixel)
    );
    assert!(render_grid("--count 1 --val") != one_sample);
}

#[test]
fn multi_scale_training_resumes_exactly_and_matches_across_world_sizes() {
    let directory = TestDirectory::with_resnet();
    let fixed_size = "GENERAL.MIXED_PRECISION=false GENERAL.USE_SYNCBN=true GENERAL.TOTAL_STEPS=6 TRAIN.BATCH_SIZE=4";
    let arguments = format!("{fixed_size} TRAIN.MULTI_SCALE.MAX_H=96 TRAIN.MULTI_SCALE.MAX_W=96");
    let uninterrupted = directory.run_training("uninterrupted", &arguments);
    assert_ne!(
        uninterrupted.read_curve("train/loss"),
        directory
            .run_training("fixed", fixed_size)
            .read_curve("train/loss")
    );
    directory.run_training("resumed", &format!("{arguments} GENERAL.TOTAL_STEPS=3"));
    assert!(
        directory
            .run_training("resumed", &arguments)
            .read_weights(6)
            == uninterrupted.read_weights(6)
    );
    let two_ranks = directory.run_training(
        "two-ranks",
        &format!("{arguments} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=2"),
    );
    two_ranks.assert_curve_close(&uninterrupted, "train/loss", 1e-3);
}

#[test]
fn predict_drops_no_image_and_no_box_silently() {
    let directory = TestDirectory::new();
    npz_dataset::write_files(&directory, |_| {});
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    let name = &list_file_names(&directory.get_path("images"))[0];
    directory.assert_command(
        "predict images ~TRAIN.BATCH_SIZE",
        0,
        &["Wrote the predictions"],
    );
    for typo in ["imagse", "a.heic", "A.HEIC"] {
        let arguments = format!("predict images {typo} images/{name}");
        directory.assert_command(&arguments, 2, &["no such file or directory", typo]);
    }
    directory.assert_command(
        "predict images --box 500,5,600,30",
        1,
        &["box 0 lies outside"],
    );

    let assert_boxes_file = |entries: String, exit_code, expected_substrings: &[&str]| {
        fs::write(directory.get_path("boxes.json"), format!("{{{entries}}}")).unwrap();
        directory.assert_command(
            &format!("predict images/{name} --boxes boxes.json"),
            exit_code,
            expected_substrings,
        );
    };
    let format_entry = |key: String| format!("{key:?}: [[2, 2, 20, 30]]");
    assert_boxes_file(
        [name, name]
            .map(|name| format_entry(name.clone()))
            .join(",\n"),
        2,
        &[name, "one entry", "line 2"],
    );
    assert_boxes_file(format_entry(format!(".\\images\\{name}")), 0, &[]);
    let absolute_path = directory
        .get_path("images")
        .canonicalize()
        .unwrap()
        .join(name);
    assert_boxes_file(format_entry(absolute_path.display().to_string()), 0, &[]);

    // Neither an editor's lock file (a hidden dangling symlink) nor earlier overlays are inputs.
    std::os::unix::fs::symlink("nowhere", directory.get_path("images/.#lock.png")).unwrap();
    for _ in 0..2 {
        directory.assert_command("predict images --out images", 0, &["for 10 images"]);
    }
}

#[test]
fn predictions_are_independent_of_overlays_and_other_images() {
    let directory = TestDirectory::with_resnet();
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    fs::create_dir(directory.get_path("images")).unwrap();
    for (name, width) in [("a", 900), ("b", 200), ("c", 500)] {
        let compute_pixel =
            |x: u32, y: u32| image::Rgb([x * y / width, x / 4, y / 4].map(|v| v as u8));
        let input_image = image::RgbImage::from_fn(width, 600, compute_pixel);
        input_image
            .save(directory.get_path(&format!("images/{name}.jpg")))
            .unwrap();
    }
    let predict_people = |arguments: &str| {
        let boxes = "--box 0,0,150,500 --box 20,20,60,90 GENERAL.MIXED_PRECISION=false";
        directory.assert_command(&format!("predict {arguments} {boxes}"), 0, &[]);
        directory.read_predictions().pop().unwrap()["people"].take()
    };
    let with_overlays = predict_people("images");
    assert_eq!(predict_people("images --no-pictures"), with_overlays);
    let single_image = predict_people("images/c.jpg --no-pictures");
    for person in 0..2 {
        let [actual, expected] =
            [&single_image, &with_overlays].map(|people| people[person]["betas"][0].as_f64());
        assert!((actual.unwrap() - expected.unwrap()).abs() < 1e-5);
    }

    // Outside the rendered meshes, the overlay equals the input image.
    let [input_image, overlay] = ["images/a.jpg", "predictions/a-overlay.jpg"]
        .map(|name| image::open(directory.get_path(name)).unwrap().into_rgb8());
    assert_eq!(input_image.dimensions(), overlay.dimensions());
    for channel in 0..3 {
        assert!(input_image[(800, 100)][channel].abs_diff(overlay[(800, 100)][channel]) < 8);
    }
}

#[test]
fn missing_weights_are_reported() {
    let directory = TestDirectory::new();
    fs::create_dir(directory.get_path("empty")).unwrap();
    directory.assert_command(
        "eval --weights empty",
        2,
        &["directory empty contains neither"],
    );
    directory.assert_command(
        "export --weights best",
        2,
        &["checkpoints/tiny has no best checkpoint"],
    );
}

#[test]
fn best_resolves_in_the_run_given_as_config() {
    let directory = TestDirectory::new();
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1 GENERAL.RESUME=false");
    let arguments = [
        "eval",
        "--config",
        "checkpoints/tiny-2",
        "--weights",
        "best",
    ];
    let stderr = assert_exit_code(0, directory.create_command(BATON).args(arguments).output());
    assert_contains(&stderr, &["checkpoints/tiny-2/step-00000001"]);
}

#[test]
fn preview_reports_an_empty_split() {
    let directory = TestDirectory::new();
    directory.assert_command(
        "preview --val DATASETS.VAL={}",
        2,
        &["DATASETS.VAL is empty; expected at least one dataset"],
    );
}

#[test]
fn preview_colors_are_correct_in_every_color_format() {
    let directory = TestDirectory::new();
    for task in ["classify", "detect"] {
        let [rgb, bgr, gray] = ["rgb", "bgr", "gray"].map(|format| {
            let arguments =
                format!("preview --val --count 1 MODEL.TASK={task} MODEL.COLOR_FORMAT={format}");
            directory.assert_command(&arguments, 0, &[]);
            image::open(directory.get_path("preview.png"))
                .unwrap()
                .into_rgb8()
        });
        let gray_pixel_count = gray
            .pixels()
            .filter(|pixel| pixel.0 == [pixel[0]; 3])
            .count();
        assert!(rgb == bgr && rgb != gray, "{task}");
        assert!(2 * gray_pixel_count > gray.pixels().len(), "{task}");
    }
}

#[test]
fn check_lists_unused_keys() {
    let directory = TestDirectory::new();
    let text = directory.read_text("tiny.yaml") + "CUSTOM: {COLOR: red}";
    std::fs::write(directory.get_path("tiny.yaml"), text).unwrap();
    directory.assert_command("check", 0, &["nothing reads", "CUSTOM.COLOR"]);
}
