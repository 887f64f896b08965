use std::collections::BTreeMap;

use anyhow::Result;
use baton_config::{DatasetEntry, DatasetKind, LengthUnit, ScaleUnit, Size};
use baton_people::{
    BODY, BUILTIN_BETAS_MARKER, HAND, LabelRules, Person, ShapeSpace, Skeleton, open_npz,
};

use crate::support::{assert_fails, create_entry, create_rules, encode_npy, write_npz};

/// The arrays of an npz file with two rows.
#[derive(Clone)]
struct NpzBuilder(BTreeMap<&'static str, Vec<u8>>);

impl NpzBuilder {
    fn new(scale: f32) -> Self {
        Self([("imgname", encode_npy("|S9", &[2], b"photo.pnggrey.jpg\0"))].into())
            .with_array("center", &[2], |n| n as f32)
            .with_array("scale", &[], |_| scale)
    }

    /// `value` is given the index into the flattened array.
    fn with_array(
        mut self,
        name: &'static str,
        row_shape: &[usize],
        value: impl Fn(usize) -> f32,
    ) -> Self {
        let shape = [&[2], row_shape].concat();
        let data: Vec<u8> = (0..shape.iter().product())
            .flat_map(|n| value(n).to_le_bytes())
            .collect();
        self.0.insert(name, encode_npy("<f4", &shape, &data));
        self
    }

    fn with_betas(self) -> Self {
        self.with_array("betas", &[10], index_plus_one)
            .with_array("has_betas", &[], index_plus_one)
    }

    fn load_with(self, change: impl FnOnce(&mut DatasetEntry)) -> Result<Vec<Person>> {
        self.load_as(&BODY, change)
    }

    fn load_as(
        self,
        skeleton: &'static Skeleton,
        change: impl FnOnce(&mut DatasetEntry),
    ) -> Result<Vec<Person>> {
        let directory = tempfile::tempdir()?;
        let path = directory.path().join("people.npz");
        write_npz(&path, self.0);
        let mut entry = create_entry(DatasetKind::ImageDataset, path);
        change(&mut entry);
        let source = open_npz(&entry, create_rules(skeleton))?;
        Ok((0..source.len())
            .map(|row| source.load(row, Size::square(64)).unwrap().1)
            .collect())
    }

    fn load(self) -> Result<Vec<Person>> {
        self.load_with(|_| ())
    }
}

fn index_plus_one(n: usize) -> f32 {
    n as f32 + 1.0
}

#[test]
fn reads_the_spin_layout() {
    let people = NpzBuilder::new(0.5)
        .with_array("part", &[24, 3], |n| {
            if n / 3 == 19 { 0.0 } else { index_plus_one(n) }
        })
        .with_array("openpose", &[25, 3], |_| 0.5)
        .with_array("S", &[24, 4], |n| index_plus_one(n) / 64.0)
        .with_array("pose", &[72], index_plus_one)
        .with_array("shape", &[10], index_plus_one)
        .with_array("has_smpl", &[], |row| row as f32)
        .load()
        .unwrap();
    let [first, second] = &people[..] else {
        panic!("two rows")
    };
    assert_eq!((second.center, second.longer_side()), ([2.0, 3.0], 100.0));
    assert_eq!(first.keypoints_2d[25], [1.0, 2.0, 3.0]);
    // The annotated left eye replaces OpenPose's, and the unannotated nose does not.
    assert_eq!(
        (first.keypoints_2d[16], first.keypoints_2d[0]),
        ([61.0, 62.0, 63.0], [0.5; 3])
    );
    assert_eq!(
        second.keypoints_3d[26],
        [101.0, 102.0, 103.0, 104.0].map(|n| n / 64.0)
    );
    assert_eq!((&first.pose, &first.betas), (&None, &None));
    assert_eq!(
        (
            second.pose.as_ref().unwrap()[1],
            second.betas.as_ref().unwrap()[0]
        ),
        ([76.0, 77.0, 78.0], 11.0)
    );
}

#[test]
fn reads_the_prohmr_layout() {
    let table = NpzBuilder::new(0.0)
        .with_array("scale", &[2], |n| [30.0, 40.0, 60.0, 50.0][n])
        .with_array("body_keypoints_2d", &[25, 3], index_plus_one)
        .with_array("extra_keypoints_2d", &[19, 3], index_plus_one)
        .with_array("part", &[24, 3], |_| 9.0)
        .with_array("body_keypoints_3d", &[25, 4], |_| 1.0)
        .with_array("extra_keypoints_3d", &[19, 4], |n| {
            if n % 76 < 4 { 0.0 } else { 1.0 }
        })
        .with_array("body_pose", &[72], index_plus_one)
        .with_array("betas", &[10], |n| if n < 10 { f32::NAN } else { 2.0 })
        .with_array("has_body_pose", &[], |_| 1.0)
        .with_array("has_betas", &[1], |row| row as f32);
    let people = table.clone().load().unwrap();
    let [first, second] = &people[..] else {
        panic!("two rows")
    };
    assert_eq!((first.longer_side(), second.longer_side()), (40.0, 60.0));
    assert_eq!(
        (second.keypoints_2d[0], second.keypoints_2d[25]),
        ([76.0, 77.0, 78.0], [58.0, 59.0, 60.0])
    );
    assert_eq!(
        [0, 1, 14, 15, 25].map(|keypoint_index| first.keypoints_3d[keypoint_index][3]),
        [1.0, 0.0, 0.0, 1.0, 0.0]
    );
    assert_eq!(first.pose.as_ref().unwrap()[0], [1.0, 2.0, 3.0]);
    assert_eq!((&first.betas, &second.betas), (&None, &Some(vec![2.0; 10])));
    assert_eq!(
        table
            .load_with(|entry| entry.num_samples = Some(1))
            .unwrap(),
        people[..1]
    );
}

#[test]
fn a_rejected_fit_is_not_a_label() {
    let table = NpzBuilder::new(0.5)
        .with_array("pose", &[72], index_plus_one)
        .with_array("shape", &[10], index_plus_one)
        .with_array("valid_fit", &[], |row| row as f32);
    for table in [table.clone(), table.with_array("has_smpl", &[], |_| 1.0)] {
        let people = table.load().unwrap();
        let is_labeled = |row: usize| [people[row].pose.is_some(), people[row].betas.is_some()];
        assert_eq!([0, 1].map(is_labeled), [[false; 2], [true; 2]]);
    }
}

#[test]
fn keypoints_3d_in_another_unit_need_the_key() {
    for (unit, per_meter) in [
        (LengthUnit::Millimeters, 1000.0),
        (LengthUnit::Centimeters, 100.0),
    ] {
        let value = |n: usize| {
            if n % 4 == 3 {
                1.0
            } else {
                (n / 4 % 3) as f32 / 2.0 * per_meter
            }
        };
        let table = NpzBuilder::new(0.5).with_array("S", &[24, 4], value);
        assert_fails(
            table.clone().load(),
            &["people.npz row 0", "KEYPOINTS_3D_UNIT"],
        );
        let people = table.load_with(|entry| entry.keypoints_3d_unit = Some(unit));
        assert_eq!(people.unwrap()[0].keypoints_3d[26], [0.5, 0.5, 0.5, 1.0]);
    }
}

#[test]
fn openpose_limbs_in_3d_are_used_without_the_extra_set_and_need_their_own_root() {
    let table = NpzBuilder::new(50.0).with_array("body_keypoints_3d", &[25, 4], |_| 1.0);
    assert_fails(table.clone().load(), &["people.npz", "EXTRA.PELVIS_IND"]);
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("people.npz");
    write_npz(&path, table.0);
    let source = open_npz(
        &create_entry(DatasetKind::ImageDataset, path),
        LabelRules {
            root_index: 8,
            ..create_rules(&BODY)
        },
    )
    .unwrap();
    let (_, person) = source.load(0, Size::square(64)).unwrap();
    assert_eq!(person.keypoints_3d[..25], [[1.0; 4]; 25]);
}

#[test]
fn reads_the_hamer_layout() {
    let table = NpzBuilder::new(50.0)
        .with_array("right", &[], |row| row as f32)
        .with_array("hand_keypoints_2d", &[21, 3], index_plus_one)
        .with_array("hand_keypoints_3d", &[21, 4], |n| index_plus_one(n) / 64.0)
        .with_array("hand_pose", &[48], index_plus_one)
        .with_array("has_hand_pose", &[], |row| row as f32);
    let hands = table.clone().load_as(&HAND, |_| ()).unwrap();
    assert_eq!(
        (hands[0].is_right, hands[1].is_right, hands[0].expansion),
        (false, true, Some(2.0))
    );
    assert_eq!(hands[0].keypoints_2d[20], [61.0, 62.0, 63.0]);
    assert_eq!(
        hands[0].keypoints_3d[1],
        [5.0, 6.0, 7.0, 8.0].map(|n| n / 64.0)
    );
    assert_eq!(
        (&hands[0].pose, hands[1].pose.as_ref().unwrap()[0]),
        (&None, [49.0, 50.0, 51.0])
    );
    let padded = table
        .clone()
        .load_as(&HAND, |entry| entry.name = "FreiHAND-VAL".into());
    assert_eq!(padded.unwrap()[0].expansion, None);
    for (name, is_padded, expected) in [("FreiHAND", false, Some(2.0)), ("MINE", true, None)] {
        let hands = (table.clone()).load_as(&HAND, |entry| {
            (entry.name, entry.padded_boxes) = (name.into(), Some(is_padded))
        });
        assert_eq!(hands.unwrap()[0].expansion, expected);
    }

    assert_fails(table.load(), &["`hand_pose`", "no MANO"]);
    let bodies = NpzBuilder::new(50.0).with_array("body_pose", &[72], index_plus_one);
    assert_fails(bodies.load_as(&HAND, |_| ()), &["`body_pose`", "MANO"]);
}

#[test]
fn the_unit_of_scale_is_never_inferred() {
    let spin = |scale| NpzBuilder::new(scale).with_array("shape", &[10], index_plus_one);
    let prohmr = |scale| NpzBuilder::new(scale).with_betas();
    for (table, unit, side) in [
        (NpzBuilder::new(50.0), ScaleUnit::Pixels, 50.0),
        (spin(1.5).with_betas(), ScaleUnit::Spin, 300.0),
        (spin(150.0), ScaleUnit::Pixels, 150.0),
        (prohmr(1.5), ScaleUnit::Spin, 300.0),
    ] {
        let unlabeled = table
            .clone()
            .load_with(|entry| entry.allow_unlabeled = true);
        assert_fails(unlabeled, &["people.npz", "SCALE_UNIT"]);
        assert_eq!(
            table
                .load_with(|entry| (entry.scale_unit, entry.allow_unlabeled) = (unit, true))
                .unwrap()[0]
                .longer_side(),
            side
        );
    }
    assert_fails(
        spin(1.5).load_with(|entry| entry.scale_unit = ScaleUnit::Pixels),
        &["1.5 pixels", "SCALE_UNIT"],
    );
}

#[test]
fn invalid_files_fail_on_opening() {
    let create_valid_table = || NpzBuilder::new(50.0).with_betas();
    let nan_at = |nan_index| move |n| if n == nan_index { f32::NAN } else { 1.0 };
    for (table, expected_substrings) in [
        (
            create_valid_table().with_array("body_pose", &[69], index_plus_one),
            ["`body_pose`", "[2, 69], expected [2, 72]"],
        ),
        (
            create_valid_table().with_array("has_body_pose", &[], index_plus_one),
            ["no array", "`body_pose`"],
        ),
        (
            create_valid_table().with_array("extra_keypoints_2d", &[19, 3], nan_at(57)),
            ["row 1", "right_ankle"],
        ),
        (
            create_valid_table()
                .with_array("body_pose", &[72], nan_at(72))
                .with_array("has_body_pose", &[], index_plus_one),
            ["row 1", "pose"],
        ),
        (
            create_valid_table().with_array("center", &[2], nan_at(0)),
            ["row 0", "center"],
        ),
        (
            create_valid_table().with_array("scale", &[], |row| 50.0 * row as f32),
            ["row 0", "scale"],
        ),
        (
            create_valid_table().with_array("pose_cam", &[165], index_plus_one),
            ["`pose_cam` has 165", "SMPL.MODEL_PATH"],
        ),
    ] {
        assert_fails(
            table.load(),
            &["people.npz", expected_substrings[0], expected_substrings[1]],
        );
    }
    let mut table = create_valid_table();
    table.0.remove("center");
    assert_fails(table.load(), &["no array `center`"]);

    let directory = tempfile::tempdir().unwrap();
    assert_fails(
        create_valid_table()
            .load_with(|entry| entry.img_dir = Some(directory.path().join("absent"))),
        &["IMG_DIR", "not a directory"],
    );
    let unlabeled = create_valid_table().with_array("extra_keypoints_2d", &[19, 3], |n| {
        [f32::NAN, 0.0, 0.0, 1.0, 1.0, 1.0][n % 6]
    });
    assert_eq!(
        unlabeled.load().unwrap()[0].keypoints_2d[25..27],
        [[0.0; 3], [1.0; 3]]
    );
}

#[test]
fn a_pose_or_shape_without_its_flags_needs_the_key() {
    let table = NpzBuilder::new(50.0).with_array("extra_keypoints_2d", &[19, 3], index_plus_one);
    let posed = table.clone().with_array("body_pose", &[72], index_plus_one);
    assert_fails(
        posed.clone().load(),
        &["people.npz", "`has_body_pose`", "USE_POSE"],
    );
    let shaped = table.clone().with_array("betas", &[10], index_plus_one);
    assert_fails(shaped.clone().load(), &["`has_betas`", "USE_BETAS"]);
    for is_used in [false, true] {
        let people = posed
            .clone()
            .load_with(|entry| entry.use_pose = Some(is_used));
        assert_eq!(people.unwrap()[1].pose.is_some(), is_used);
        let people = shaped
            .clone()
            .load_with(|entry| entry.use_betas = Some(is_used));
        assert_eq!(people.unwrap()[1].betas.is_some(), is_used);
    }
    assert_eq!(
        table
            .with_array("body_pose", &[72], |_| 0.0)
            .load()
            .unwrap()[0]
            .pose,
        None
    );
}

#[test]
fn an_unflagged_row_of_zeros_is_not_a_label() {
    let table = NpzBuilder::new(0.5).with_array("pose", &[72], |index| (index / 72) as f32);
    let people = table.load().unwrap();
    assert_eq!([0, 1].map(|row| people[row].pose.is_some()), [false, true]);
}

#[test]
fn a_file_without_labels_needs_the_key() {
    let table = NpzBuilder::new(0.5)
        .with_array("part", &[24, 3], |_| 0.0)
        .with_array("joints_2d", &[24, 3], index_plus_one);
    assert_fails(table.clone().load(), &["people.npz", "ALLOW_UNLABELED"]);
    assert_eq!(
        table
            .load_with(|entry| entry.allow_unlabeled = true)
            .unwrap()
            .len(),
        2
    );
}

#[test]
fn shape_values_must_be_those_of_the_body() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("people.npz");
    let smpl_table = NpzBuilder::new(50.0).with_betas().with_array(
        "extra_keypoints_2d",
        &[19, 3],
        index_plus_one,
    );
    let builtin_table = smpl_table
        .clone()
        .with_array(BUILTIN_BETAS_MARKER, &[], index_plus_one);
    for (table, label_space, other_space) in [
        (smpl_table, ShapeSpace::Smpl, ShapeSpace::Builtin),
        (builtin_table, ShapeSpace::Builtin, ShapeSpace::Smpl),
    ] {
        write_npz(&path, table.0);
        let has_betas = |space, use_betas| {
            let entry = DatasetEntry {
                use_betas,
                ..create_entry(DatasetKind::ImageDataset, path.clone())
            };
            let rules = LabelRules {
                shape_space: Some(space),
                ..create_rules(&BODY)
            };
            anyhow::Ok(
                open_npz(&entry, rules)?
                    .load(0, Size::square(8))?
                    .1
                    .betas
                    .is_some(),
            )
        };
        assert!(has_betas(label_space, None).unwrap());
        assert_fails(
            has_betas(other_space, None),
            &["people.npz", "SMPL.MODEL_PATH", "USE_BETAS"],
        );
        assert!(has_betas(other_space, Some(true)).unwrap());
        assert!(!has_betas(other_space, Some(false)).unwrap());
    }
}
