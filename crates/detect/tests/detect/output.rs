//! The `DetectionOutput` layer.

use baton_detect::{
    BoxCoder, CodeType, Corners, DetectionOutput, DetectionRow, Parameters, compute_iou,
};
use image::RgbImage;
use serde::Deserialize;
use serde_json::Value;

use crate::support::{assert_error_contains, assert_near, generate_random_box, load_fixture};

#[derive(Deserialize)]
struct OpenCvFixture {
    loc: Vec<f32>,
    conf: Vec<f32>,
    priors: Vec<f32>,
    cases: Vec<Value>,
    adaptive: Vec<Value>,
}

fn get_field<T: for<'a> Deserialize<'a>>(case: &Value, key: &str) -> T {
    T::deserialize(&case[key]).unwrap()
}

fn run_layer(
    parameters: Parameters,
    loc: &[f32],
    conf: &[f32],
    priors: &[f32],
) -> Vec<DetectionRow> {
    DetectionOutput::new(parameters)
        .unwrap()
        .forward(loc, conf, priors)
        .unwrap()
}

/// Runs the layer with `boxes` as priors and zero offsets.
fn run_on_boxes(parameters: Parameters, boxes: &[Corners], conf: &[f32]) -> Vec<DetectionRow> {
    let priors = [boxes.as_flattened(), &vec![0.1; 4 * boxes.len()]].concat();
    let loc = vec![0.0; 4 * conf.len() / parameters.num_classes];
    run_layer(parameters, &loc, conf, &priors)
}

#[test]
fn detection_output_matches_opencv() {
    let OpenCvFixture {
        loc,
        conf,
        priors,
        cases,
        adaptive,
    } = load_fixture("output.json");
    assert_eq!(cases.len(), 24);
    for case in &cases {
        let parameters = Parameters {
            share_location: get_field(case, "share_location"),
            code_type: get_field::<i64>(case, "code_type").try_into().unwrap(),
            variance_encoded_in_target: get_field(case, "variance_encoded_in_target"),
            background_label_id: get_field(case, "background_label_id"),
            keep_top_k: get_field(case, "keep_top_k"),
            confidence_threshold: get_field(case, "confidence_threshold"),
            nms_threshold: get_field(case, "nms_threshold"),
            top_k: get_field(case, "top_k"),
            ..Parameters::new(3)
        };
        println!("{parameters:?}");
        let loc = &loc[..loc.len() / 3 * parameters.boxes_per_prior()];
        let rows = run_layer(parameters, loc, &conf, &priors);
        assert_near(
            rows.as_flattened(),
            get_field::<Vec<DetectionRow>>(case, "rows").as_flattened(),
            2e-6,
        );
    }
    for case in &adaptive {
        let parameters = Parameters {
            nms_threshold: 0.9,
            eta: get_field(case, "eta"),
            confidence_threshold: 0.0,
            ..Parameters::new(3)
        };
        let rows = run_on_boxes(
            parameters,
            priors[..priors.len() / 2].as_chunks().0,
            &conf[..conf.len() / 2],
        );
        let scores: Vec<_> = rows
            .iter()
            .filter(|row| row[1] == 1.0)
            .map(|row| row[2])
            .collect();
        assert_near(&scores, &get_field::<Vec<f32>>(case, "scores"), 0.0);
    }
}

#[test]
fn each_code_type_decodes_its_worked_example_and_encodes_it_back() {
    let (prior, variance, loc) = (
        [0.2, 0.2, 0.6, 0.6],
        [0.1, 0.1, 0.2, 0.2],
        [1.0, -1.0, 0.5, 0.0],
    );
    for (code_type, expected) in [
        (CodeType::Corner, [0.3, 0.1, 0.7, 0.6]),
        (CodeType::CenterSize, [0.218966, 0.16, 0.661034, 0.56]),
        (CodeType::CornerSize, [0.24, 0.16, 0.64, 0.6]),
    ] {
        let rows = run_layer(
            Parameters {
                code_type,
                ..Parameters::new(2)
            },
            &loc,
            &[0.1, 0.9],
            &[prior, variance].concat(),
        );
        assert_near(
            rows.as_flattened(),
            &[&[0.0, 1.0, 0.9], &expected[..]].concat(),
            1e-6,
        );
        assert_near(&code_type.encode(prior, variance, expected), &loc, 1e-4);
    }
}

#[test]
fn eta_lowers_the_threshold_after_each_kept_box() {
    let boxes = [[0.0, 0.0, 0.4, 0.4], [0.1, 0.0, 0.5, 0.4]];
    for (eta, expected_count) in [(1.0, 2), (0.8, 1)] {
        let parameters = Parameters {
            nms_threshold: 0.7,
            eta,
            ..Parameters::new(2)
        };
        assert_eq!(
            run_on_boxes(parameters, &boxes, &[0.1, 0.9, 0.2, 0.8]).len(),
            expected_count
        );
    }
}

#[test]
fn only_a_batch_without_any_detection_gets_rows_of_minus_one() {
    let parameters = Parameters {
        confidence_threshold: 0.5,
        ..Parameters::new(2)
    };
    let compute_rows =
        |conf: [f32; 4]| run_on_boxes(parameters.clone(), &[[0.0, 0.0, 1.0, 1.0]], &conf);
    let empty_row = |image| [image, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0];
    assert_eq!(
        compute_rows([0.9, 0.5, 0.9, f32::NAN]),
        [empty_row(0.0), empty_row(1.0)]
    );
    assert_eq!(
        compute_rows([0.9, 0.1, 0.2, 0.8]),
        [[1.0, 1.0, 0.8, 0.0, 0.0, 1.0, 1.0]]
    );
}

/// Caffe's algorithm for one image: suppression per label, then `keep_top_k`.
fn suppress_per_label(
    parameters: &Parameters,
    boxes: &[Corners],
    conf: &[f32],
) -> Vec<DetectionRow> {
    let (label_count, mut kept_indices) = (parameters.num_classes, Vec::new());
    let get_score = |index: &usize| conf[*index];
    for label in (0..label_count).filter(|&label| label as i64 != parameters.background_label_id) {
        let mut candidates: Vec<_> = (label..conf.len()).step_by(label_count).collect();
        candidates.retain(|index| get_score(index) > parameters.confidence_threshold);
        candidates.sort_by(|a, b| get_score(b).total_cmp(&get_score(a)));
        candidates.truncate(parameters.top_k as usize);
        let (mut threshold, mut label_indices) = (parameters.nms_threshold, Vec::<usize>::new());
        for index in candidates {
            if label_indices.iter().all(|other| {
                compute_iou(boxes[index / label_count], boxes[other / label_count]) <= threshold
            }) {
                label_indices.push(index);
                threshold *= if threshold > 0.5 { parameters.eta } else { 1.0 };
            }
        }
        kept_indices.extend(label_indices);
    }
    kept_indices.sort_by(|a, b| get_score(b).total_cmp(&get_score(a)).then(a.cmp(b)));
    kept_indices.truncate(parameters.keep_top_k as usize);
    kept_indices.sort_by_key(|index| index % label_count);
    let create_row = |index: usize| {
        let [left, top, right, bottom] = boxes[index / label_count];
        [
            0.0,
            (index % label_count) as f32,
            conf[index],
            left,
            top,
            right,
            bottom,
        ]
    };
    let rows: Vec<_> = kept_indices.into_iter().map(create_row).collect();
    if rows.is_empty() {
        vec![[0.0, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0]]
    } else {
        rows
    }
}

#[test]
fn single_pass_suppression_equals_per_label_suppression() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for _ in 0..200 {
        let label_count = rng.usize(1..12);
        let parameters = Parameters {
            background_label_id: rng.i64(-1..label_count as i64),
            nms_threshold: rng.choice([0.0, 0.25, 0.5, 0.9]).unwrap(),
            eta: rng.choice([1.0, 0.97]).unwrap(),
            top_k: rng.choice([-1, -1, 0, 3, 400]).unwrap(),
            keep_top_k: rng.choice([-1, -1, 0, 7, 200]).unwrap(),
            confidence_threshold: rng.choice([f32::MIN, 0.0, 0.75]).unwrap(),
            ..Parameters::new(label_count)
        };
        let mut boxes: Vec<_> = (0..rng.usize(1..900))
            .map(|_| generate_random_box(rng))
            .collect();
        boxes[0].reverse();
        let conf: Vec<_> = (0..boxes.len() * label_count)
            .map(|_| f32::from(rng.i8(-20..=64)) / 64.0)
            .collect();
        let expected = suppress_per_label(&parameters, &boxes, &conf);
        assert!(
            run_on_boxes(parameters.clone(), &boxes, &conf) == expected,
            "{parameters:?}"
        );
    }
}

#[test]
fn errors_name_the_invalid_parameter_or_input() {
    let assert_rejected = |modify: fn(&mut Parameters), substring: &str| {
        let mut parameters = Parameters {
            visualize: true,
            ..Parameters::new(3)
        };
        modify(&mut parameters);
        assert_error_contains(DetectionOutput::new(parameters), &[substring, "expected"]);
    };
    assert_rejected(|p| p.num_classes = 0, "num_classes is 0");
    assert_rejected(|p| p.background_label_id = 3, "background_label_id is 3");
    assert_rejected(|p| p.background_label_id = -2, "background_label_id is -2");
    assert_rejected(|p| p.nms_threshold = -0.1, "nms_threshold is -0.1");
    assert_rejected(|p| p.eta = 0.0, "eta is 0");
    assert_rejected(|p| p.eta = 1.5, "eta is 1.5");
    assert_rejected(|p| p.top_k = -2, "top_k is -2");
    assert_rejected(|p| p.keep_top_k = -5, "keep_top_k is -5");
    assert_rejected(
        |p| p.confidence_threshold = f32::NAN,
        "confidence_threshold is NaN",
    );
    assert_rejected(
        |p| p.visualize_threshold = f32::NAN,
        "visualize_threshold is NaN",
    );
    assert_rejected(|p| p.save_file = Some("out.avi".into()), "no video");
    assert_error_contains(
        CodeType::try_from(4).map_err(anyhow::Error::from),
        &["code_type is 4"],
    );

    let layer = DetectionOutput::new(Parameters {
        code_type: CodeType::CenterSize,
        ..Parameters::new(3)
    })
    .unwrap();
    let run_with_lengths =
        |loc, conf, priors| layer.forward(&vec![0.5; loc], &vec![0.5; conf], &vec![0.5; priors]);
    assert_error_contains(run_with_lengths(4, 3, 4), &["priors has 4 values"]);
    assert_error_contains(run_with_lengths(4, 4, 8), &["conf has 4 values"]);
    assert_error_contains(run_with_lengths(4, 6, 8), &["loc has 4 values", "2 images"]);
    assert_error_contains(run_with_lengths(4, 3, 8), &["prior 0", "a width"]);
}

#[test]
fn visualize_draws_rows_above_the_threshold_and_saves_numbered_frames() {
    let directory = tempfile::tempdir().unwrap();
    let rows = [
        [0.0, 1.0, 0.59, 0.2, 0.2, 0.8, 0.8],
        [1.0, 1.0, 0.6, 0.2, 0.2, 0.8, 0.8],
    ];
    let blank = RgbImage::new(100, 50);
    for visualize in [false, true] {
        let save_file = Some(directory.path().join("new/out.png"));
        let layer = DetectionOutput::new(Parameters {
            visualize,
            save_file,
            ..Parameters::new(2)
        })
        .unwrap();
        let mut images = [blank.clone(), blank.clone()];
        layer.visualize(&rows, &mut images, &[]).unwrap();
        assert!(images[0] == blank);
        assert_eq!(
            [(20, 30), (79, 30), (50, 30)].map(|position| images[1][position].0 != [0; 3]),
            [visualize, visualize, false]
        );
        let saved = image::open(directory.path().join("new/out-000001.png")).ok();
        assert!(saved.map(|saved| saved.into_rgb8()) == visualize.then(|| images[1].clone()));
    }
}
