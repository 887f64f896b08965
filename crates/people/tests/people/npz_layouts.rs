//! The layouts of BEDLAM and HumanData, from the files of `fixtures/make_layouts.py`.

use anyhow::Result;
use baton_config::{DatasetEntry, DatasetKind, Gender, Size};
use baton_people::{BODY, Intrinsics, Person, SMPL_X, Skeleton, find_keypoint_index, open_npz};

use crate::support::{assert_fails, create_entry, create_rules, get_label_fixture_path};

const INTRINSICS: Option<Intrinsics> = Some(Intrinsics {
    focal_lengths: [500.0, 510.0],
    principal_point: [30.0, 20.0],
});

fn create_layout_entry(layout: &str) -> DatasetEntry {
    create_entry(
        DatasetKind::ImageDataset,
        get_label_fixture_path(&format!("layout-{layout}.npz")),
    )
}

fn load_people(entry: &DatasetEntry, skeleton: &'static Skeleton) -> Result<[Person; 2]> {
    let source = open_npz(entry, create_rules(skeleton))?;
    Ok([0, 1].map(|row| source.load(row, Size::square(8)).unwrap().1))
}

/// The file's column of each named 2D keypoint, if it is labeled.
fn find_columns<const N: usize>(person: &Person, names: [&str; N]) -> [Option<u8>; N] {
    names.map(|name| {
        let [x, _, confidence] = person.keypoints_2d[find_keypoint_index(&BODY, name).unwrap()];
        (confidence == 1.0).then_some(x as u8)
    })
}

#[test]
fn bedlam_gives_the_pose_and_the_translation_in_the_camera_frame() {
    let [first, second] = load_people(&create_layout_entry("bedlam"), &BODY).unwrap();
    assert_eq!((first.center, first.extent), ([20.0, 21.0], [40.0; 2]));
    assert_eq!(
        (first.pose, first.betas),
        (Some(vec![[0.1; 3]; 24]), Some(vec![0.5; 10]))
    );
    assert_eq!(
        (first.intrinsics, first.translation),
        (INTRINSICS, Some([1.0, 2.0, 6.0]))
    );
    assert_eq!(
        (second.intrinsics, second.gender),
        (None, Some(Gender::Female))
    );
    assert_eq!(
        second.keypoints_2d,
        Vec::from_iter((0..44).map(|index| [index as f32, 1.0, 1.0]))
    );
}

#[test]
fn bedlams_smplx_labels_need_smplx_or_explicit_keys() {
    let mut entry = create_layout_entry("bedlam-smplx");
    let [person, _] = load_people(&entry, &SMPL_X).unwrap();
    let columns = find_columns(
        &person,
        [
            "nose",
            "mid_hip",
            "op_left_wrist",
            "right_heel",
            "left_wrist",
        ],
    );
    assert_eq!(columns, [Some(55), Some(0), Some(20), Some(65), None]);
    assert_eq!(person.pose.unwrap().len(), 55);

    assert!(format!("{:#}", load_people(&entry, &BODY).unwrap_err()).contains("USE_POSE=true"));
    (entry.use_pose, entry.use_betas) = (Some(true), Some(false));
    let [person, _] = load_people(&entry, &BODY).unwrap();
    assert_eq!(
        (person.pose, person.betas),
        (Some(vec![[0.1; 3]; 24]), None)
    );
}

#[test]
fn rotate_images_rotates_clockwise() {
    let mut entry = create_layout_entry("bedlam");
    let [stored, rotated] = [None, Some(true)].map(|rotates_images| {
        entry.rotate_images = rotates_images;
        let source = open_npz(&entry, create_rules(&BODY)).unwrap();
        let (image, _) = source.load(0, Size::square(8)).unwrap();
        image.to_rgb().unwrap()
    });
    assert_eq!(rotated.dimensions(), (stored.height(), stored.width()));
    assert!(
        (stored.enumerate_pixels())
            .all(|(x, y, pixel)| rotated[(stored.height() - 1 - y, x)] == *pixel)
    );
}

#[test]
fn human_data_gives_masked_keypoints_parameters_and_the_camera() {
    let [first, second] = load_people(&create_layout_entry("human-data"), &BODY).unwrap();
    assert_eq!((first.center, first.extent), ([20.0, 21.0], [30.0, 40.0]));
    let columns = find_columns(
        &first,
        [
            "right_ankle",
            "right_knee",
            "left_hip",
            "head",
            "nose",
            "op_right_knee",
        ],
    );
    assert_eq!(
        columns,
        [Some(8), None, Some(145), Some(152), Some(55), Some(163)]
    );
    assert_eq!(
        (second.keypoints_3d[39], second.keypoints_3d[26][3]),
        ([1.48, 1.0, 1.0, 1.0], 0.0)
    );
    assert_eq!(first.pose.unwrap()[..2], [[0.1; 3], [0.2; 3]]);
    assert_eq!(
        (first.intrinsics, first.translation),
        (INTRINSICS, Some([1.0, 2.0, 6.0]))
    );
    assert_eq!(
        (first.gender, first.betas),
        (Some(Gender::Male), Some(vec![0.5; 10]))
    );
    assert_eq!(
        (second.gender, second.pose, second.betas),
        (Some(Gender::Female), None, None)
    );
}

#[test]
fn human_data_gives_smplx_its_hands() {
    let mut entry = create_layout_entry("human-data-smplx");
    assert_fails(load_people(&entry, &SMPL_X), &["FLAT_HAND_MEAN"]);
    entry.flat_hand_mean = Some(false);
    let mut rules = create_rules(&SMPL_X);
    assert_fails(open_npz(&entry, rules), &["hands_meanl"]);
    rules.hand_mean_pose = Some([[0.25; 45], [-0.25; 45]].concat().leak());
    let source = open_npz(&entry, rules).unwrap();
    let (_, person) = source.load(0, Size::square(8)).unwrap();
    assert_eq!(
        [25, 54].map(|joint| person.pose.as_ref().unwrap()[joint][0]),
        [0.3 + 0.25, 0.4 - 0.25]
    );
    rules.has_posed_keypoints = false;
    assert_fails(open_npz(&entry, rules), &["EXTRA.PELVIS_IND"]);

    entry.flat_hand_mean = Some(true);
    let [person, _] = load_people(&entry, &SMPL_X).unwrap();
    assert_eq!(
        find_columns(&person, ["op_right_knee", "right_knee"]),
        [Some(5), None]
    );
    let pose = person.pose.unwrap();
    assert_eq!(
        [0, 21, 22, 25, 54].map(|joint| pose[joint][0]),
        [0.1, 0.2, 0.0, 0.3, 0.4]
    );
    assert_eq!(
        (person.intrinsics, person.gender),
        (None, Some(Gender::Male))
    );
    assert!(
        format!("{:#}", load_people(&entry, &BODY).unwrap_err()).contains("parameters in `smplx`")
    );
}
