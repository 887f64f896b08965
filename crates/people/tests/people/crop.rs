use baton_config::Augmentation;
use baton_data::random::Rng;
use baton_people::{BODY, Crop, LabelLayout, Person};

use crate::support::{assert_close, create_disabled_augmentation, read_expected_array};
use crate::warp::read_fixture_crops;

const DRAW_COUNT: u64 = 4000;

fn draw_crops(person: &Person, config: Augmentation) -> Vec<Crop> {
    (0..DRAW_COUNT)
        .map(|n| {
            Crop::for_evaluation(person, None).apply_augmentation(
                person,
                &BODY,
                &config,
                &mut Rng::new(0, "crop", n, 0),
            )
        })
        .collect()
}

fn build_label_row(crop: &Crop, person: &Person) -> Vec<f32> {
    let layout = LabelLayout::new(&BODY, 0);
    let mut row = vec![f32::NAN; layout.row_len()];
    crop.write_labels(person, &layout, &mut row);
    row
}

#[track_caller]
fn assert_fraction(crops: &[Crop], fraction: f32, predicate: impl Fn(&Crop) -> bool) {
    assert_close(
        &[crops.iter().filter(|crop| predicate(crop)).count() as f32 / DRAW_COUNT as f32],
        &[fraction],
        0.025,
    );
}

#[test]
fn a_90_degree_rotation_moves_a_point_below_the_center_to_its_right() {
    let mut person = Person::unlabeled(&BODY, [100.0, 150.0], [200.0; 2]);
    person.keypoints_2d[0] = [100.0, 200.0, 0.5];
    person.keypoints_2d[1] = [f32::NAN, 3.0, 0.0];
    let crop = Crop {
        rotation_degrees: 90.0,
        ..Crop::for_evaluation(&person, None)
    };
    let row = build_label_row(&crop, &person);
    let labels = LabelLayout::new(&BODY, 0).view(&row);
    assert_close(
        labels.keypoints_2d[..2].as_flattened(),
        &[0.25, 0.0, 0.5, 0.0, 0.0, 0.0],
        1e-6,
    );
    let source = crop.to_source(256).transform_point2([192.0, 128.0].into());
    assert_close(&source.as_vec2().to_array(), &[100.0, 200.0], 1e-4);
    assert_eq!((labels.has_pose, labels.has_betas), (0.0, 0.0));
    assert_eq!(
        labels.rotations[0],
        [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]
    );
}

#[test]
fn labels_agree_with_numpy() {
    fn array<T: bytemuck::Pod>(name: &str) -> Vec<T> {
        bytemuck::cast_slice(&read_expected_array(name)).to_vec()
    }
    let person = Person {
        keypoints_2d: array("keypoints_2d"),
        keypoints_3d: array("keypoints_3d"),
        pose: Some(array("pose")),
        betas: Some(read_expected_array("betas")),
        ..Person::unlabeled(&BODY, [0.0; 2], [1.0; 2])
    };
    let labels: Vec<_> = read_fixture_crops()
        .iter()
        .flat_map(|crop| {
            build_label_row(crop, &person)[..LabelLayout::new(&BODY, 0).expansion.start].to_vec()
        })
        .collect();
    assert_close(&labels, &read_expected_array("labels"), 1e-5);
}

#[test]
fn flipping_swaps_left_and_right_and_is_its_own_inverse() {
    for (name, &flipped) in BODY.keypoint_names.iter().zip(BODY.keypoint_flip) {
        let swapped = name
            .replace("left", "<")
            .replace("right", "left")
            .replace('<', "right");
        assert_eq!(BODY.keypoint_names[flipped], swapped);
    }
    assert!((0..24).all(|joint| BODY.joint_flip[BODY.joint_flip[joint]] == joint));
}

#[test]
fn each_setting_draws_from_its_distribution() {
    let person = Person::unlabeled(&BODY, [0.0; 2], [100.0; 2]);
    let disabled = create_disabled_augmentation;
    assert_fraction(&draw_crops(&person, disabled()), 1.0, |crop| {
        *crop == Crop::for_evaluation(&person, None)
    });

    // A standard normal is beyond 1 with probability 0.317, and beyond 2 with 0.046.
    let crops = draw_crops(
        &person,
        Augmentation {
            scale_factor: 0.25,
            ..disabled()
        },
    );
    assert!(crops.iter().all(|crop| (75.0..=125.0).contains(&crop.side)));
    assert_fraction(&crops, 0.317, |crop| (crop.side - 100.0).abs() == 25.0);

    let crops = draw_crops(
        &person,
        Augmentation {
            rot_factor: 30.0,
            rot_aug_rate: 0.6,
            ..disabled()
        },
    );
    assert!(crops.iter().all(|crop| crop.rotation_degrees.abs() <= 60.0));
    assert_fraction(&crops, 0.4, |crop| crop.rotation_degrees == 0.0);
    assert_fraction(&crops, 0.6 * 0.317, |crop| {
        crop.rotation_degrees.abs() > 30.0
    });

    // The shift is a fraction of the side before that is scaled.
    let crops = draw_crops(
        &person,
        Augmentation {
            trans_factor: 0.25,
            trans_aug_rate: 0.7,
            scale_factor: 0.3,
            ..disabled()
        },
    );
    assert_fraction(&crops, 0.3, |crop| crop.center == [0.0; 2]);
    assert_fraction(&crops, 0.7 * 0.317 * 0.317, |crop| {
        crop.center.map(f32::abs) == [25.0; 2]
    });

    let crops = draw_crops(
        &person,
        Augmentation {
            color_scale: 0.2,
            ..disabled()
        },
    );
    assert!(
        crops
            .iter()
            .flat_map(|crop| crop.gain)
            .all(|gain| (0.8..=1.2).contains(&gain))
    );
    assert_fraction(&crops, 0.75 * 0.75, |crop| {
        crop.gain[0] > 0.9 && crop.gain[2] < 1.1
    });

    for (do_flip, fraction) in [(true, 0.3), (false, 0.0)] {
        assert_fraction(
            &draw_crops(
                &person,
                Augmentation {
                    do_flip,
                    flip_aug_rate: 0.3,
                    ..disabled()
                },
            ),
            fraction,
            |crop| crop.flip,
        );
    }
}

/// A person 180 pixels tall with the 14 keypoints of LSP, except those in `unlabeled_indices`.
pub fn create_standing_person(unlabeled_indices: &[usize]) -> Person {
    #[rustfmt::skip]
    let points = [
        [-15, 180], [-12, 140], [-10, 100], [10, 100], [12, 140], [15, 180],
        [-40, 90], [-30, 60], [-20, 30], [20, 30], [30, 60], [40, 90], [0, 20], [0, 0],
    ];
    let mut person = Person::unlabeled(&BODY, [0.0, 90.0], [216.0; 2]);
    for (keypoint_index, [x, y]) in (25..).zip(points) {
        person.keypoints_2d[keypoint_index] = [
            x as f32,
            y as f32,
            (!unlabeled_indices.contains(&keypoint_index)).into(),
        ];
    }
    person
}

#[test]
fn extreme_crops_select_each_body_part_with_its_probability() {
    // Center, and side before the padding of 1.2.
    let hips = [0.0, 50.0, 110.0];
    let shoulders = [0.0, 15.0, 48.0];
    let head = [0.0, 10.0, 26.0];
    let torso = [0.0, 60.0, 88.0];
    let [right_arm, left_arm] = [-30.0, 30.0].map(|x| [x, 60.0, 66.0]);
    let [legs, right_leg, left_leg] = [0.0, -12.5, 12.5].map(|x| [x, 140.0, 88.0]);
    let boxes = [
        hips, shoulders, head, torso, right_arm, left_arm, legs, right_leg, left_leg,
    ];
    let (upper, no_wrist, no_head_top) = ([25, 26, 29, 30], [31], [38]);
    for (unlabeled_indices, level, deciles) in [
        (&[][..], 0, [7u8, 2, 1, 0, 0, 0, 0, 0, 0]),
        (&[], 1, [2, 1, 1, 1, 1, 1, 1, 1, 1]),
        (&upper, 0, [0, 9, 1, 0, 0, 0, 0, 0, 0]),
        (&upper, 1, [0, 2, 2, 2, 2, 2, 0, 0, 0]),
        (&no_wrist, 1, [0; 9]),
    ] {
        let config = Augmentation {
            extreme_crop_aug_rate: 0.8,
            extreme_crop_aug_level: level,
            ..create_disabled_augmentation()
        };
        let crops = draw_crops(&create_standing_person(unlabeled_indices), config);
        for ([x, y, side], deciles) in boxes.into_iter().zip(deciles) {
            let fraction = 0.08 * f32::from(deciles);
            assert_fraction(&crops, fraction, |crop| {
                crop.center == [x, y] && (crop.side - 1.2 * side).abs() < 1e-3
            });
        }
    }
    // The head is then one point, which gives no box.
    let crops = draw_crops(
        &create_standing_person(&no_head_top),
        Augmentation {
            extreme_crop_aug_rate: 1.0,
            ..create_disabled_augmentation()
        },
    );
    assert_fraction(&crops, 0.1, |crop| crop.side == 216.0);
}
