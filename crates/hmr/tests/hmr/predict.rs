use baton_data::{Image, Region};
use baton_trainer::{PredictionInput, PredictionResult};
use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::build_task;

const MODEL: &str = "MODEL: {IMAGE_SIZE: 64, BBOX_SHAPE: [192, 256], BACKBONE: {NUM_LAYERS: 18}}";
/// 120 wide and 100 high, so its crop has a side of 1.2 * 120 * 4 / 3 = 192.
const BOX: Region = Region {
    left: 300.0,
    top: 50.0,
    right: 420.0,
    bottom: 150.0,
};

fn create_input(boxes: Option<Vec<Region>>) -> PredictionInput {
    PredictionInput {
        boxes,
        ..PredictionInput::default()
    }
}

/// The output of `infer` for an upright body in the rest pose, with `camera`.
fn create_output_row(camera: [f32; 3]) -> Vec<f32> {
    let mut row = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0].repeat(24);
    (row[4], row[8]) = (-1.0, -1.0);
    [&row[..], &[0.0; 10], &camera].concat()
}

fn flatten_numbers(value: &Value) -> Vec<f64> {
    match value {
        Value::Array(items) => items.iter().flat_map(flatten_numbers).collect(),
        number => vec![number.as_f64().unwrap()],
    }
}

/// Asserts that a camera with `focal_length`, at the center of 640 x 480 pixels, gives `keypoints_2d`.
#[track_caller]
fn assert_keypoints_reproject(result: &PredictionResult, focal_length: f64) {
    let [points, pixels, translation] = ["keypoints_3d", "keypoints_2d", "translation"]
        .map(|name| flatten_numbers(&result.fields["people"][0][name]));
    for (point, pixel) in points.chunks(3).zip(pixels.chunks(2)) {
        for (axis, principal_point) in [320.0, 240.0].into_iter().enumerate() {
            let ray = (point[axis] + translation[axis]) / (point[2] + translation[2]);
            let projected = focal_length * ray + principal_point;
            assert!(
                (projected - pixel[axis]).abs() < 1e-3,
                "{projected} {pixel:?}"
            );
        }
    }
}

#[test]
fn the_crop_is_the_padded_square_around_a_box() {
    let (task, _) = build_task(MODEL).unwrap();
    let is_inside = |x, y| (300..420).contains(&x) && (50..150).contains(&y);
    let image = Image::from(RgbImage::from_fn(640, 480, |x, y| {
        Rgb([255 * u8::from(is_inside(x, y)); 3])
    }));
    let count_crops = |boxes| task.views(&create_input(boxes), &image).unwrap().len();
    assert_eq!(
        [
            count_crops(None),
            count_crops(Some(vec![])),
            count_crops(Some(vec![BOX; 2]))
        ],
        [1, 0, 2]
    );

    let view = task
        .views(&create_input(Some(vec![BOX])), &image)
        .unwrap()
        .remove(0);
    let (mut area, mut moment) = (0.0, 0.0);
    for (index, pixel) in view.chunks(3).enumerate() {
        area += f64::from(pixel[0]) / 255.0;
        moment += f64::from(pixel[0]) / 255.0 * (index % 64) as f64;
    }
    assert!((area - 120.0 * 100.0 / 9.0).abs() < 10.0, "{area}");
    // Upstream maps the midpoint 360 to column 32. The centroid of the box's pixels is 359.5.
    let (centroid, expected) = (moment / area, 32.0 - 0.5 / 3.0);
    assert!((centroid - expected).abs() < 0.05, "{centroid}");
}

#[test]
fn predictions_are_converted_to_the_full_image_camera() {
    let (task, _) = build_task(MODEL).unwrap();
    let image = Image::from(RgbImage::new(640, 480));
    let predict = |input: &PredictionInput| {
        task.answer(input, &image, &[create_output_row([0.8, 0.1, -0.2])], true)
            .unwrap()
    };
    let get_field =
        |result: &PredictionResult, name: &str| flatten_numbers(&result.fields["people"][0][name]);
    let result = predict(&create_input(Some(vec![BOX])));

    // (x + (2 cx - W) / (b s), y + (2 cy - H) / (b s), 2 F / (b s)), with F = 5000 / 64 * 640.
    let (focal, scaled_side) = (50_000.0, 192.0 * 0.8);
    let translation = get_field(&result, "translation");
    for (actual, expected) in translation.iter().zip([
        0.1 + 80.0 / scaled_side,
        -0.2 - 280.0 / scaled_side,
        2.0 * focal / scaled_side,
    ]) {
        assert!((actual / expected - 1.0).abs() < 1e-5, "{translation:?}");
    }
    assert!((get_field(&result, "global_orient")[0].abs() - std::f64::consts::PI).abs() < 1e-5);
    assert_eq!(get_field(&result, "body_pose"), [0.0; 69]);
    assert_keypoints_reproject(&result, focal);
    let [x, y] = get_field(&result, "keypoints_2d")[2 * 39..][..2] else {
        unreachable!()
    };
    let visualization = result.overlay.as_ref().unwrap();
    assert!(
        visualization[(x as u32, y as u32)] != Rgb([0; 3])
            && visualization[(320, 240)] == Rgb([0; 3])
    );

    let (name, obj) = &result.files[0];
    let count_lines = |kind: &str| {
        str::from_utf8(obj)
            .unwrap()
            .lines()
            .filter(|line| line.starts_with(kind))
            .count()
    };
    let body = baton_body::Body::builtin();
    assert_eq!(
        (name.as_str(), count_lines("v "), count_lines("f ")),
        ("-0.obj", body.template.len(), body.faces.len())
    );

    let near = predict(&PredictionInput {
        focal_length: Some(500.0),
        ..create_input(Some(vec![BOX]))
    });
    assert!((get_field(&near, "translation")[2] - 1000.0 / scaled_side).abs() < 1e-4);
    assert_keypoints_reproject(&near, 500.0);
    assert_eq!(
        get_field(&near, "crop_camera_keypoints_2d"),
        get_field(&result, "crop_camera_keypoints_2d")
    );
}

#[test]
fn the_nearer_mesh_occludes_the_farther_one_in_either_order() {
    let (task, _) = build_task(MODEL).unwrap();
    let image = Image::from(RgbImage::new(640, 480));
    let draw = |rows: &[Vec<f32>]| {
        let result = task.answer(
            &create_input(Some(vec![BOX; rows.len()])),
            &image,
            rows,
            true,
        );
        result.unwrap().overlay.unwrap()
    };
    let (near, far) = (
        create_output_row([1.0, 0.0, 0.0]),
        create_output_row([0.7, 0.2, 0.0]),
    );
    let (near_only, combined) = (
        draw(std::slice::from_ref(&near)),
        draw(&[near.clone(), far.clone()]),
    );
    assert!(combined == draw(&[far, near]) && combined != near_only);
    assert!(
        near_only
            .pixels()
            .zip(combined.pixels())
            .all(|(near_only, combined)| near_only == combined || *near_only == Rgb([0; 3]))
    );
}
