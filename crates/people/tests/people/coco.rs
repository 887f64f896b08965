use anyhow::Result;
use baton_config::{Config, DatasetEntry, DatasetKind, HandSide, Size, Split};
use baton_data::random::Rng;
use baton_data::{Recipe, Source};
use baton_people::{
    BODY, HAND, LabelLayout, Person, PersonTransform, Skeleton, find_keypoint_index, open_coco,
};
use serde_json::{Value, json};

use crate::support::{assert_close, assert_fails, create_entry, parse_config, read_expected_array};

fn create_coco_json() -> Value {
    let keypoints = json!([40, 30, 2, 5, 5, 0, 25, 20, 1, 9, 9, 2]);
    json!({
        "images": [{"id": 7, "file_name": "photo.png"}, {"id": "b", "file_name": "grey.jpg"}],
        "categories": [
            {"id": 1, "name": "person", "keypoints": ["left_wrist", "RKnee", "nose", "racket"]},
            {"id": 2, "name": "dog", "keypoints": ["nose"]},
        ],
        "annotations": [
            {"image_id": 7, "category_id": 1, "keypoints": keypoints, "bbox": [20, 17, 20, 10], "iscrowd": 0},
            {"image_id": 7, "category_id": 1, "keypoints": keypoints, "iscrowd": 1, "segmentation": {}},
            {"image_id": 7, "category_id": 1, "keypoints": vec![0; 12], "bbox": [0, 0, 9, 9]},
            {"image_id": 7, "category_id": 2, "keypoints": [1, 1, 2], "bbox": [0, 0, 9, 9]},
            {"image_id": "b", "category_id": 1, "keypoints": keypoints},
        ],
    })
}

fn open_body_file(file: &impl ToString) -> Result<Box<dyn Source<Person>>> {
    open_with_names(file, &BODY, None)
}

fn open_with_names(
    file: &impl ToString,
    skeleton: &'static Skeleton,
    keypoint_names: Option<&str>,
) -> Result<Box<dyn Source<Person>>> {
    let names = keypoint_names.map(|names| names.split(' ').map(String::from).collect());
    open_with(file, skeleton, |entry| entry.keypoint_names = names)
}

fn open_with(
    file: &impl ToString,
    skeleton: &'static Skeleton,
    change: impl FnOnce(&mut DatasetEntry),
) -> Result<Box<dyn Source<Person>>> {
    let directory = tempfile::tempdir()?;
    let path = directory.path().join("people.json");
    std::fs::write(&path, file.to_string())?;
    let mut entry = create_entry(DatasetKind::CocoKeypoints, path);
    change(&mut entry);
    open_coco(&entry, skeleton)
}

fn load_people(source: Result<Box<dyn Source<Person>>>) -> Vec<Person> {
    let source = source.unwrap();
    let load = |index| source.load(index, Size::square(64)).unwrap().1;
    (0..source.len()).map(load).collect()
}

#[test]
fn other_ways_to_name_the_keypoints_give_the_same_people() {
    let expected = load_people(open_body_file(&create_coco_json()));

    let mut label_studio = create_coco_json();
    label_studio["categories"][0]["name"] = json!("default");
    (label_studio["categories"].as_array_mut().unwrap()).push(json!({"id": 3, "name": "person"}));
    assert_eq!(load_people(open_body_file(&label_studio)), expected);

    let mut unnamed = create_coco_json();
    unnamed["categories"][0]["keypoints"] = json!([]);
    assert_fails(open_body_file(&unnamed), &["people.json", "KEYPOINT_NAMES"]);
    let names = Some("lwri rkne nose racket");
    assert_eq!(
        load_people(open_with_names(&unnamed, &BODY, names)),
        expected
    );

    let mut more_names = create_coco_json();
    more_names["categories"][0]["keypoints"] =
        json!(["lwri", "rkne", "nose", "racket", "neck", "jaw"]);
    assert_eq!(load_people(open_body_file(&more_names)), expected);
    more_names["annotations"][0]["keypoints"] = json!(vec![20; 12]);
    assert_fails(open_body_file(&more_names), &["annotations[0]", "6 names"]);
}

#[test]
fn hands_have_keypoint_names_and_a_side() {
    let names = [
        "pinky_finger4",
        "Wrist",
        "forefinger1",
        "middle_finger2",
        "thumb3",
    ];
    let keypoints: Vec<_> = (1..=5).flat_map(|x| [x, 9, 1]).collect();
    let annotate = |category_id: u8, hand_type: Option<&str>| json!({"image_id": 7, "category_id": category_id, "hand_type": hand_type, "bbox": [0, 0, 20, 10], "keypoints": keypoints});
    let mut file = create_coco_json();
    file["categories"] = json!([
        {"id": 1, "name": "hand", "keypoints": names},
        {"id": 2, "name": "Left hand", "keypoints": names},
        {"id": 3, "name": "person"},
    ]);
    file["annotations"] = json!([
        annotate(1, Some("right")),
        annotate(1, Some("Left")),
        annotate(2, None),
        annotate(1, None)
    ]);
    assert_fails(
        open_with_names(&file, &HAND, None),
        &["annotations[3]", "HAND_SIDE"],
    );
    let sided = load_people(open_with(&file, &HAND, |entry| {
        entry.hand_side = Some(HandSide::Left)
    }));
    assert_eq!([0, 3].map(|index| sided[index].is_right), [true, false]);
    file["annotations"][3]["attributes"] = json!({"occluded": false, "Side": "Right"});
    let hands = load_people(open_with_names(&file, &HAND, None));
    assert_eq!(
        [0, 1, 2, 3].map(|index| hands[index].is_right),
        [true, false, false, true]
    );
    let positions =
        [20, 0, 5, 10, 3].map(|keypoint_index| hands[0].keypoints_2d[keypoint_index][0]);
    assert_eq!(positions, [1.0, 2.0, 3.0, 4.0, 5.0]);
    assert_eq!(
        (hands[0].longer_side(), hands[0].expansion),
        (20.0, Some(2.0))
    );

    file["annotations"][1]["hand_type"] = json!("interacting");
    assert_fails(
        open_with_names(&file, &HAND, None),
        &["annotations[1]", "`hand_type`"],
    );
}

#[test]
fn keypoint_names_map_to_their_indices() {
    let find_indices = |names: &str| {
        names
            .split(' ')
            .map(|name| find_keypoint_index(&BODY, name).unwrap())
            .collect::<Vec<_>>()
    };
    let coco = "nose left_eye right_eye left_ear right_ear left_shoulder right_shoulder left_elbow \
        right_elbow left_wrist right_wrist left_hip right_hip left_knee right_knee left_ankle right_ankle";
    assert_eq!(
        find_indices(coco),
        [
            0, 16, 15, 18, 17, 34, 33, 35, 32, 36, 31, 28, 27, 29, 26, 30, 25
        ]
    );
    let mpii = "rank rkne rhip lhip lkne lank pelvis thorax upper_neck head-top rwri relb rsho lsho lelb lwri";
    assert_eq!(
        find_indices(mpii),
        [
            25, 26, 27, 28, 29, 30, 39, 40, 37, 38, 31, 32, 33, 34, 35, 36
        ]
    );
    assert_eq!(
        find_indices("LEar REar ankle.L WristRight Hip MidHip RBigToe"),
        [18, 17, 30, 31, 39, 8, 22]
    );
    assert!(
        find_indices(&BODY.keypoint_names.join(" "))
            .into_iter()
            .eq(0..44)
    );
    assert_eq!(
        ["", "ear", "knee", "left_nose"].map(|name| find_keypoint_index(&BODY, name)),
        [None; 4]
    );
}

#[test]
fn only_labeled_people_are_samples() {
    let source = open_body_file(&create_coco_json()).unwrap();
    assert_eq!(source.len(), 2);
    let (_, with_box) = source.load(0, Size::square(64)).unwrap();
    let mut keypoints = vec![[0.0; 3]; 44];
    (keypoints[36], keypoints[0]) = ([40.0, 30.0, 1.0], [25.0, 20.0, 1.0]);
    assert_eq!(
        (
            with_box.center,
            with_box.longer_side(),
            &with_box.keypoints_2d
        ),
        ([30.0, 22.0], 24.0, &keypoints)
    );
    let (_, without_box) = source.load(1, Size::square(64)).unwrap();
    assert_eq!(
        (
            without_box.center,
            without_box.longer_side(),
            &without_box.keypoints_2d
        ),
        ([32.5, 25.0], 18.0, &keypoints)
    );
    assert!(
        source
            .describe(1)
            .ends_with("people.json annotations[4] (image \"grey.jpg\")")
    );
}

#[test]
fn invalid_files_fail_on_opening() {
    for (pointer, value, expected_substring) in [
        (
            "/annotations/4/keypoints",
            json!([1, 2, 2]),
            "annotations[4]: `keypoints` has 3 numbers",
        ),
        (
            "/annotations/4/keypoints/0",
            json!("x"),
            "annotations[4].keypoints[0]: invalid type",
        ),
        (
            "/annotations/0/keypoints/0",
            json!(1e30),
            "annotations[0]: 2D keypoint 36 (left_wrist)",
        ),
        ("/annotations/4/image_id", json!(8), "no image has id 8"),
        (
            "/annotations/0/category_id",
            json!(3),
            "no category has id 3",
        ),
        ("/annotations/0/bbox", json!([0, 0, -1, 5]), "`bbox`"),
        ("/annotations", json!([]), "none of its 0 annotations"),
        ("/images/1/id", json!(7), "the same id 7"),
        (
            "/categories/0/keypoints",
            json!(["1", "2"]),
            "no known `keypoints`",
        ),
        (
            "/categories/0/keypoints/1",
            json!("LWrist"),
            "the same keypoint",
        ),
    ] {
        let mut file = create_coco_json();
        *file.pointer_mut(pointer).unwrap() = value;
        assert_fails(open_body_file(&file), &["people.json", expected_substring]);
    }
}

#[test]
fn pythons_nan_is_an_error_only_where_it_is_a_label() {
    let to_python_json = |file: &Value| {
        let text = file.to_string().replace("\"?\"", "NaN");
        text.replace("\"+\"", "Infinity")
            .replace("\"-\"", "-Infinity")
    };
    let mut with_nan = create_coco_json();
    with_nan["images"][0]["note"] = json!(["\\", "?", "\" NaN", "+"]);
    with_nan["images"][1]["file_name"] = json!("NaN -Infinity.jpg");
    with_nan["annotations"][0]["keypoints"] =
        json!([40, 30, 2, "?", "-", 0, 25, 20, 1, "?", "?", "?"]);
    with_nan["annotations"][0]["iscrowd"] = json!("?");
    let sources = [
        to_python_json(&with_nan),
        to_python_json(&create_coco_json()),
    ]
    .map(|text| open_body_file(&text).unwrap());
    let [actual, without_nan] =
        (sources.each_ref()).map(|source| source.load(0, Size::square(8)).unwrap().1);
    assert_eq!(actual, without_nan);
    assert!(sources[0].describe(1).contains("NaN -Infinity.jpg"));

    for (pointer, expected_substring) in [
        (
            "/annotations/0/keypoints/1",
            "annotations[0]: 2D keypoint 36 (left_wrist) [40.0, NaN, 1.0]",
        ),
        (
            "/annotations/0/bbox/0",
            "annotations[0]: `bbox` is [NaN, 17.0",
        ),
        (
            "/annotations/4/image_id",
            "annotations[4].image_id: an id must be",
        ),
    ] {
        let mut file = create_coco_json();
        *file.pointer_mut(pointer).unwrap() = json!("?");
        assert_fails(
            open_body_file(&to_python_json(&file)),
            &["people.json", expected_substring],
        );
    }
    assert_fails(
        open_body_file(&"NaNaN"),
        &["expected an object with `images`"],
    );
}

#[test]
fn deep_nesting_is_skipped_or_rejected() {
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let with = |key: &str| {
        let member = format!("\"{key}\":{deep},\"file_name\"");
        open_body_file(
            &create_coco_json()
                .to_string()
                .replace("\"file_name\"", &member),
        )
    };
    assert_eq!(with("unread").unwrap().len(), 2);
    assert_fails(with("width"), &["images[0].width", "recursion limit"]);
}

#[test]
fn an_image_must_have_the_size_that_the_file_states() {
    for (width, is_accepted) in [
        (json!(61), true),
        (json!(0), true),
        (json!("?"), true),
        (json!(122), false),
        (json!(122.0), false),
        (json!("122"), false),
    ] {
        let mut file = create_coco_json();
        (file["images"][0]["width"], file["images"][0]["height"]) = (width, json!(45));
        let source = open_body_file(&file).unwrap();
        let (image, _) = source.load(0, Size::square(8)).unwrap();
        assert_eq!(
            image.apply_config(&parse_config(json!({}))).is_ok(),
            is_accepted
        );
    }
}

#[test]
fn a_dataset_crops_the_image_and_its_labels_together() {
    let source = open_body_file(&create_coco_json()).unwrap();
    let always_flip = "DATASETS: {CONFIG: {FLIP_AUG_RATE: 1, SCALE_FACTOR: 0, ROT_FACTOR: 0, \
        TRANS_FACTOR: 0, COLOR_SCALE: 0}}";
    let config = Config::from_yaml(always_flip, &[]).unwrap();
    let (transform, layout) = (
        PersonTransform::new(&config, Skeleton::from_config(&config), Split::Train).unwrap(),
        LabelLayout::from_config(&config, Skeleton::from_config(&config)),
    );
    let load = |mut augment: Option<Rng>| {
        let size = Size::square(24);
        let (image, person) = source.load(0, size).unwrap();
        let (mut pixels, mut row) = (
            vec![0; size.byte_count()],
            vec![f32::NAN; transform.label_len()],
        );
        transform
            .make(
                &image,
                &person,
                augment.as_mut(),
                size,
                &mut pixels,
                &mut row,
            )
            .unwrap();
        (pixels, row)
    };

    let (unflipped, row) = load(None);
    assert_close(
        &unflipped,
        &read_expected_array("images")[..unflipped.len()],
        0.0,
    );
    assert_close(
        &layout.view(&row).keypoints_2d[36],
        &[10.0 / 24.0, 8.0 / 24.0, 1.0],
        1e-6,
    );

    // The left wrist at column 22 becomes a right wrist at column 2, and its pixel moves with it.
    let (flipped, row) = load(Some(Rng::new(0, "augment", 0, 0)));
    assert_close(
        &layout.view(&row).keypoints_2d[31],
        &[-10.0 / 24.0, 8.0 / 24.0, 1.0],
        1e-6,
    );
    assert_eq!(
        flipped[(20 * 24 + 2) * 3..][..3],
        unflipped[(20 * 24 + 22) * 3..][..3]
    );
}

#[test]
fn the_exports_of_labeling_tools_give_the_same_people_and_digest() {
    let mut roboflow = create_coco_json();
    roboflow["categories"][0]["name"] = json!("player");
    roboflow["categories"][0]["supercategory"] = json!("person");
    (roboflow["categories"].as_array_mut().unwrap())
        .push(json!({"id": 0, "name": "person", "supercategory": "none"}));
    roboflow["annotations"][0]["bbox"] = json!([20, 17, "20.00", "10.00"]);
    let mut mmpose = create_coco_json();
    mmpose["annotations"][0]["keypoints"] = json!([[40, 30, 2], [5, 5, 0], [25, 20, 1], [9, 9, 2]]);
    let compute_digest = |file: &Value| open_body_file(file).unwrap().compute_digest().unwrap();
    for export in [roboflow, mmpose] {
        assert_eq!(
            load_people(open_body_file(&export)),
            load_people(open_body_file(&create_coco_json()))
        );
        assert_eq!(compute_digest(&export), compute_digest(&create_coco_json()));
    }
    for (pointer, value) in [
        ("/annotations/0/keypoints/0", json!(39)),
        ("/annotations/0/bbox/0", json!(19)),
        ("/images/0/file_name", json!("other.png")),
        ("/categories/0/keypoints/0", json!("right_wrist")),
    ] {
        let mut changed = create_coco_json();
        *changed.pointer_mut(pointer).unwrap() = value;
        assert_ne!(
            compute_digest(&changed),
            compute_digest(&create_coco_json()),
            "{pointer}"
        );
    }
}

#[test]
fn label_studio_states_neither_a_local_path_nor_the_orientation() {
    let mut file = create_coco_json();
    file["info"] = json!({"contributor": "Label Studio"});
    file["images"][0] =
        json!({"id": 7, "file_name": "../../media/upload/3/turned.jpg", "width": 61, "height": 45});
    let source = open_body_file(&file).unwrap();
    let configure = |value: Value| {
        let config = parse_config(json!({"DATASETS": {"EXIF_ORIENTATION": value}}));
        anyhow::Ok(
            source
                .load(0, Size::square(8))?
                .0
                .apply_config(&config)?
                .size()
                .width,
        )
    };
    assert_fails(configure(Value::Null), &["EXIF_ORIENTATION"]);
    assert_eq!(configure(json!(true)).unwrap(), 45);
}

/// 21 keypoints on a line, from the wrist at x = 10.
fn list_hand_keypoints() -> Vec<[usize; 3]> {
    (10..31).map(|x| [x, 9, 1]).collect()
}

#[test]
fn coco_whole_body_gives_each_valid_hand() {
    let mut file = create_coco_json();
    let keypoints = list_hand_keypoints().concat();
    let annotate = |is_left_valid: bool| {
        json!({
            "image_id": 7, "category_id": 1, "keypoints": vec![1; 12],
            "lefthand_valid": is_left_valid, "lefthand_box": [0, 0, 10, 10], "lefthand_kpts": keypoints,
            "righthand_valid": true, "righthand_box": [10, 0, 20, 10], "righthand_kpts": keypoints,
        })
    };
    file["annotations"] = json!([annotate(true), annotate(false)]);
    let hands = load_people(open_with_names(&file, &HAND, None));
    let boxes = Vec::from_iter(hands.iter().map(|hand| (hand.is_right, hand.center[0])));
    assert_eq!(boxes, [(false, 5.0), (true, 20.0), (true, 20.0)]);
    assert_eq!(hands[0].keypoints_2d[20], [30.0, 9.0, 1.0]);
}

#[test]
fn fingers_in_reverse_order_need_their_names() {
    let mut keypoints = list_hand_keypoints();
    keypoints[1..].chunks_mut(4).for_each(<[_]>::reverse);
    let mut file = create_coco_json();
    file["categories"] = json!([{"id": 1, "name": "hand", "keypoints": HAND.keypoint_names}]);
    file["annotations"] =
        json!([{"image_id": 7, "category_id": 1, "hand_type": "left", "keypoints": keypoints}]);
    assert_fails(
        open_with_names(&file, &HAND, None),
        &["people.json", "KEYPOINT_NAMES"],
    );
    let mut names = HAND.keypoint_names.to_vec();
    names[1..].chunks_mut(4).for_each(<[_]>::reverse);
    let hands = load_people(open_with_names(&file, &HAND, Some(&names.join(" "))));
    assert_eq!(hands[0].keypoints_2d[4], [14.0, 9.0, 1.0]);
}

#[test]
fn read_label_returns_the_label_that_load_returns() {
    let source = open_body_file(&create_coco_json()).unwrap();
    assert_eq!(
        source.read_label(1),
        Some(source.load(1, Size::square(8)).unwrap().1)
    );
}

#[test]
fn a_category_with_the_keypoint_names_of_person_is_used() {
    let mut two_categories = create_coco_json();
    let child = json!({"id": 3, "name": "child", "keypoints": create_coco_json()["categories"][0]["keypoints"]});
    two_categories["categories"]
        .as_array_mut()
        .unwrap()
        .push(child);
    two_categories["annotations"][4]["category_id"] = json!(3);
    assert_eq!(
        load_people(open_body_file(&two_categories)),
        load_people(open_body_file(&create_coco_json()))
    );
}

#[test]
fn a_person_category_without_keypoints_excludes_no_other_category() {
    let mut cvat = create_coco_json();
    cvat["categories"][0]["name"] = json!("body");
    cvat["categories"][1] = json!({"id": 2, "name": "person"});
    cvat["annotations"][3]["keypoints"] = Value::Null;
    assert_eq!(
        load_people(open_body_file(&cvat)),
        load_people(open_body_file(&create_coco_json()))
    );
}

#[test]
fn a_box_of_zeros_is_replaced_by_the_box_of_the_keypoints() {
    let mut zero_box = create_coco_json();
    zero_box["annotations"][4]["bbox"] = json!([0, 0, 0, 0]);
    assert_eq!(
        load_people(open_body_file(&zero_box)),
        load_people(open_body_file(&create_coco_json()))
    );
}
