//! The camera's labels under augmentation.

use baton_config::{Size, Split};
use baton_data::random::Rng;
use baton_data::{Image, Recipe};
use baton_people::{BODY, Intrinsics, LabelLayout, Person, PersonTransform};
use glam::{Mat2, Vec2, Vec3};
use image::RgbImage;
use serde_json::json;

use crate::support::parse_config;

const CROP_SIZE: Size = Size {
    height: 8,
    width: 8,
};

/// Returns the label row of `person` in a blank image of 160 x 120 pixels.
fn make_row(person: &Person, rng: Option<&mut Rng>) -> anyhow::Result<(LabelLayout, Vec<f32>)> {
    let augmentation = json!({"ROT_FACTOR": 90, "TRANS_FACTOR": 0.3, "EXTREME_CROP_AUG_RATE": 0.3, "EXTREME_CROP_AUG_LEVEL": 1});
    let config = parse_config(json!({"DATASETS": {"CONFIG": augmentation}}));
    let (layout, image) = (
        LabelLayout::from_config(&config, &BODY),
        Image::from(RgbImage::new(160, 120)),
    );
    let (mut pixels, mut row) = (vec![0; CROP_SIZE.byte_count()], vec![0.0; layout.row_len()]);
    PersonTransform::new(&config, &BODY, Split::Train)?.make(
        &image,
        person,
        rng,
        CROP_SIZE,
        &mut pixels,
        &mut row,
    )?;
    Ok((layout, row))
}

/// Random points and their projections by a camera with unequal focal lengths.
fn sample_person(rng: &mut Rng) -> Person {
    let focal_lengths = Vec2::new(1.0, rng.range(0.8, 1.2)) * rng.range(80.0, 600.0);
    let [principal_point, center] =
        [(); 2].map(|()| Vec2::new(rng.range(0.0, 160.0), rng.range(0.0, 120.0)));
    let translation =
        ((center - principal_point) / focal_lengths).extend(1.0) * rng.range(2.0, 9.0);
    let points: Vec<_> = (0..BODY.keypoint_count())
        .map(|_| Vec3::from([(); 3].map(|()| rng.range(-0.8, 0.8))))
        .collect();
    let project = |point: Vec3| point.truncate() / point.z * focal_lengths + principal_point;
    Person {
        keypoints_2d: points
            .iter()
            .map(|point| project(point + translation).extend(0.5).into())
            .collect(),
        keypoints_3d: points
            .iter()
            .map(|point| point.extend(1.0).into())
            .collect(),
        intrinsics: Some(Intrinsics {
            focal_lengths: focal_lengths.into(),
            principal_point: principal_point.into(),
        }),
        translation: Some(translation.into()),
        ..Person::unlabeled(
            &BODY,
            center.into(),
            [2.0 * focal_lengths.x / translation.z; 2],
        )
    }
}

#[test]
fn labeled_3d_points_project_onto_the_labeled_2d_points_after_any_augmentation() {
    for seed in 0..300 {
        let rng = &mut Rng::new(seed, "camera", 0, 0);
        let person = sample_person(rng);
        let (layout, row) = make_row(&person, Some(rng)).unwrap();
        let labels = layout.view(&row);
        let (center_ray, focal_matrix) = (
            Vec2::from_slice(&labels.box_conditioning),
            Mat2::from_cols_array(&labels.focal_matrix),
        );
        let side = labels.expansion * person.longer_side();
        let focal_ratio = person.intrinsics.unwrap().focal_lengths[0] / side;
        assert!(
            (labels.box_conditioning[2] * focal_ratio - 1.0).abs() < 1e-5,
            "seed {seed}"
        );
        for index in 0..BODY.keypoint_count() {
            let point = Vec3::from_slice(&labels.keypoints_3d[index]) + labels.translation.unwrap();
            let ray = point.truncate() / point.z;
            let projected = (focal_matrix * (ray - center_ray)).extend(0.5);
            let context = format!("seed {seed}, keypoint {index}");
            assert!(
                projected.abs_diff_eq(labels.keypoints_2d[index].into(), 1e-4),
                "{context}"
            );
            assert!(
                ray.extend(0.5 * focal_ratio)
                    .abs_diff_eq(labels.keypoint_rays[index].into(), 1e-4),
                "{context}"
            );
        }
    }
}

#[test]
fn an_unknown_camera_has_the_diagonal_as_its_focal_length() {
    let person = Person {
        translation: Some([0.0, 0.0, 5.0]),
        ..Person::unlabeled(&BODY, [120.0, 40.0], [50.0; 2])
    };
    let (layout, row) = make_row(&person, None).unwrap();
    let labels = layout.view(&row);
    assert_eq!(
        (labels.box_conditioning, labels.translation),
        ([0.2, -0.1, 0.25], None)
    );
}

#[test]
fn implausible_intrinsics_are_rejected() {
    for (focal_length, principal_point, expected) in [
        (200.0, [60.0, 80.0], "ROTATE_IMAGES"),
        (0.9, [0.5, 0.5], "expected pixels"),
        (200.0, [f32::NAN, 0.0], "expected pixels"),
    ] {
        let person = Person {
            intrinsics: Some(Intrinsics {
                focal_lengths: [focal_length; 2],
                principal_point,
            }),
            ..Person::unlabeled(&BODY, [80.0, 60.0], [50.0; 2])
        };
        let error = make_row(&person, None).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
