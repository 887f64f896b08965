use std::f32::consts::FRAC_PI_2;

use baton_config::{Config, Size, Split};
use baton_data::random::Rng;
use baton_data::{Image, Recipe};
use baton_people::{BODY, Crop, HAND, LabelLayout, Mocap, Person, PersonTransform, Skeleton};
use image::{Rgb, RgbImage};
use serde_json::json;

use crate::crop::create_standing_person;
use crate::support::{
    assert_close, assert_fails, create_hand_config_tree, encode_npy, parse_config, write_npz,
};

const SIZE: Size = Size::square(16);

/// The pixels and the row of a person in a small image of one color.
fn apply_transform(config: &Config, person: &Person, seed: Option<u64>) -> (Vec<u8>, Vec<f32>) {
    let transform =
        PersonTransform::new(config, Skeleton::from_config(config), Split::Train).unwrap();
    let open_mocap = |path| {
        Mocap::open(path, Skeleton::from_config(config))
            .unwrap()
            .into()
    };
    let transform = transform.with_mocap(config.datasets.mocap.as_deref().map(open_mocap));
    let image = Image::from(RgbImage::from_pixel(8, 8, Rgb([99; 3])));
    let (mut pixels, mut row) = (
        vec![0; SIZE.byte_count()],
        vec![f32::NAN; transform.label_len()],
    );
    let mut rng = seed.map(|seed| Rng::new(seed, "test", 0, 0));
    transform
        .make(&image, person, rng.as_mut(), SIZE, &mut pixels, &mut row)
        .unwrap();
    (pixels, row)
}

#[test]
fn a_box_grows_to_bbox_shape() {
    let config = parse_config(json!({"MODEL": {"BBOX_SHAPE": [192, 256]}}));
    for (extent, expansion, side) in [
        ([30.0, 60.0], None, 60.0),
        ([60.0, 60.0], None, 80.0),
        ([90.0, 10.0], None, 120.0),
        ([90.0, 10.0], Some(2.0), 180.0),
    ] {
        let mut person = Person {
            expansion,
            ..Person::unlabeled(&BODY, [0.0; 2], extent)
        };
        person.keypoints_2d[0] = [side, 0.0, 1.0];
        let (_, row) = apply_transform(&config, &person, None);
        let labels = LabelLayout::from_config(&config, Skeleton::from_config(&config)).view(&row);
        assert_close(
            &[labels.keypoints_2d[0][0], labels.expansion],
            &[1.0, side / person.longer_side()],
            1e-6,
        );
    }
}

#[test]
fn the_root_of_3d_keypoints_is_the_pelvis_or_the_midpoint_of_the_hips() {
    let config = parse_config(json!({}));
    let get_keypoints = |labeled: &[(usize, [f32; 4])]| {
        let mut person = Person::unlabeled(&BODY, [4.0; 2], [8.0; 2]);
        for &(index, point) in labeled {
            person.keypoints_3d[index] = point;
        }
        let row = apply_transform(&config, &person, None).1;
        LabelLayout::from_config(&config, Skeleton::from_config(&config))
            .view(&row)
            .keypoints_3d
            .to_vec()
    };
    let right_hip = (27, [1.0, 2.0, 5.0, 1.0]);
    let left_hip = (28, [2.0, 2.0, 6.0, 1.0]);
    let pelvis = (39, [1.25, 2.0, 5.0, 1.0]);
    assert_eq!(get_keypoints(&[right_hip, left_hip, pelvis])[39], pelvis.1);
    assert_eq!(
        get_keypoints(&[right_hip, left_hip])[39],
        [1.5, 2.0, 5.5, 0.0]
    );
    assert_eq!(get_keypoints(&[right_hip]), [[0.0; 4]; 44]);
}

#[test]
fn a_box_outside_its_image_is_an_error() {
    let config = parse_config(json!({}));
    let transform =
        PersonTransform::new(&config, Skeleton::from_config(&config), Split::Val).unwrap();
    let image = Image::from(RgbImage::new(40, 8));
    let (mut pixels, mut row) = (vec![0; SIZE.byte_count()], vec![0.0; transform.label_len()]);
    let mut make_crop = |center| {
        let person = Person::unlabeled(&BODY, center, [10.0; 2]);
        transform.make(&image, &person, None, SIZE, &mut pixels, &mut row)
    };
    for center in [[44.0, 4.0], [-5.0, 4.0], [20.0, 12.0], [20.0, -5.0]] {
        make_crop(center).unwrap();
    }
    for center in [[45.0, 4.0], [-6.0, 4.0], [20.0, 13.0], [20.0, -6.0]] {
        assert_fails(make_crop(center), &["outside the image", "40 pixels wide"]);
    }
}

#[test]
fn the_border_is_black_or_repeats_the_edge() {
    let person = Person::unlabeled(&BODY, [4.0; 2], [20.0; 2]);
    for (mode, corner) in [("constant", 0), ("replicate", 99)] {
        let config = parse_config(json!({"DATASETS": {"BORDER_MODE": mode}}));
        assert_eq!(apply_transform(&config, &person, None).0[0], corner);
    }
}

#[test]
fn a_left_hand_is_flipped() {
    // The two are mirrored about the center of the image.
    let hand = |sign: f32| Person {
        is_right: sign > 0.0,
        keypoints_2d: (0..21).map(|n| [4.0 + sign * n as f32, 3.0, 1.0]).collect(),
        keypoints_3d: (0..21)
            .map(|n| [sign * n as f32 / 100.0, 1.0, 2.0, 1.0])
            .collect(),
        pose: Some(
            (0..16)
                .map(|n| [0.1 * n as f32, sign * 0.2, sign * 0.3])
                .collect(),
        ),
        ..Person::unlabeled(&HAND, [4.0 + sign * 5.0, 4.0], [30.0; 2])
    };
    let mut tree = create_hand_config_tree();
    tree["DATASETS"] = json!({"CONFIG": {"TRANS_FACTOR": 0, "DO_FLIP": true}});
    let config = parse_config(tree);
    for seed in (0..10).map(Some).chain([None]) {
        let [left, right] = [-1.0, 1.0].map(|sign| apply_transform(&config, &hand(sign), seed).1);
        assert_close(&left, &right, 1e-5);
    }
}

#[test]
fn mocap_poses_are_appended_to_an_unchanged_row() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("mocap.npz");
    let write = |angle: f32| {
        // Row n has the betas n, and its first joint after the root turns n times `angle` about z.
        let encode_array = |width: usize, value: &dyn Fn(f32, usize) -> f32| {
            let values = (0..3 * width).map(|n| value((n / width) as f32, n % width));
            encode_npy(
                "<f4",
                &[3, width],
                &Vec::from_iter(values.flat_map(f32::to_le_bytes)),
            )
        };
        let pose = encode_array(72, &|row, column| {
            if column == 5 { row * angle } else { 0.0 }
        });
        write_npz(
            &path,
            [
                ("body_pose", pose),
                ("betas", encode_array(10, &|row, _| row)),
            ],
        );
    };
    let create_config = |weight: f64| {
        parse_config(json!({"DATASETS": {"MOCAP": path}, "LOSS_WEIGHTS": {"ADVERSARIAL": weight}}))
    };
    let (with_mocap, without_mocap, mut draw_counts) =
        (create_config(0.1), create_config(0.0), [0; 3]);
    write(FRAC_PI_2);
    for seed in 0..60 {
        let [(_, row), (_, row_without_mocap)] = [&with_mocap, &without_mocap]
            .map(|config| apply_transform(config, &create_standing_person(&[]), Some(seed)));
        assert_eq!(
            row[..LabelLayout::from_config(&with_mocap, Skeleton::from_config(&with_mocap))
                .mocap
                .start],
            row_without_mocap
        );
        for sample in row[row_without_mocap.len()..].chunks(207 + 10) {
            let (sin, cos) = (sample[207] * FRAC_PI_2).sin_cos();
            assert_close(
                &sample[..10],
                &[cos, -sin, 0.0, sin, cos, 0.0, 0.0, 0.0, 1.0, 1.0],
                1e-6,
            );
            draw_counts[sample[216] as usize] += 1;
        }
    }
    assert!(draw_counts.iter().sum::<i32>() == 120 && draw_counts.iter().all(|&count| count > 25));
    write(f32::NAN);
    assert_fails(
        Mocap::open(&path, Skeleton::from_config(&with_mocap)),
        &["mocap.npz", "row 0"],
    );
}

#[test]
fn the_required_region_tightly_contains_every_crop() {
    let mut rng = fastrand::Rng::with_seed(0);
    for round in 0..20 {
        let config = parse_config(json!({"DATASETS": {"CONFIG": {
            "SCALE_FACTOR": 0.5 * rng.f64(), "ROT_FACTOR": 40.0 * rng.f64(), "TRANS_FACTOR": 0.2 * rng.f64(),
            "EXTREME_CROP_AUG_RATE": 0.3 * f64::from(round % 2), "EXTREME_CROP_AUG_LEVEL": 1,
        }}}));
        // Some parts of the body lie outside this box.
        let person = Person {
            extent: [100.0; 2],
            ..create_standing_person(&[])
        };
        let transform =
            PersonTransform::new(&config, Skeleton::from_config(&config), Split::Train).unwrap();
        let required = transform.get_required_region(SIZE, &person, true, Size::square(256));
        let (region, mut min_margin) = (required.region, f32::INFINITY);
        for draw in 0..3000 {
            let rng = &mut Rng::new(0, "test", draw, 0);
            let crop = Crop::for_evaluation(&person, None).apply_augmentation(
                &person,
                &BODY,
                &config.datasets.config,
                rng,
            );
            assert!(round % 2 == 1 || crop.side / 256.0 >= required.downscale_factor * 0.9999);
            for corner in [[0.0, 0.0], [255.0, 0.0], [0.0, 255.0], [255.0, 255.0]] {
                let position = crop
                    .to_source(256)
                    .transform_point2(corner.into())
                    .as_vec2()
                    + 0.5;
                let margins = [
                    position.x - region.left,
                    position.y - region.top,
                    region.right - position.x,
                    region.bottom - position.y,
                ];
                min_margin = margins.into_iter().fold(min_margin, f32::min);
            }
        }
        assert!(
            (1.0..10.0).contains(&min_margin),
            "round {round}: {min_margin}"
        );
    }
}
