//! The shapes and dtypes in which converters store the same labels.

use baton_config::{DatasetKind, Size, Split};
use baton_data::random::Rng;
use baton_data::{Image, Recipe};
use baton_people::{BODY, LabelLayout, Mocap, Person, PersonTransform, Skeleton, open_npz};
use serde_json::json;

use crate::support::{
    assert_close, create_entry, create_rules, get_fixture_path, get_label_fixture_path,
    parse_config,
};

fn load_people(variant: &str) -> Vec<Person> {
    let entry = create_entry(
        DatasetKind::ImageDataset,
        get_label_fixture_path(&format!("variant-{variant}.npz")),
    );
    let source = open_npz(&entry, create_rules(&BODY)).unwrap();
    let load_person = |row| source.load(row, Size::square(8)).unwrap().1;
    (0..source.len()).map(load_person).collect()
}

#[test]
fn every_variant_gives_the_same_people() {
    let expected_people = load_people("plain");
    for variant in ["objects", "axes", "smplx"] {
        let people = load_people(variant);
        assert_eq!(people.len(), 2);
        for (mut person, mut expected) in people.into_iter().zip(expected_people.clone()) {
            let [pose, expected_pose] =
                [&mut person, &mut expected].map(|person| person.pose.take().unwrap());
            assert_close(pose.as_flattened(), expected_pose.as_flattened(), 1e-5);
            assert_eq!(person, expected, "{variant}");
        }
    }
}

#[test]
fn every_variant_gives_the_same_mocap() {
    let draw_mocap = |variant: &str| {
        let path = get_label_fixture_path(&format!("variant-{variant}.npz"));
        let config = parse_config(
            json!({"DATASETS": {"MOCAP": path}, "LOSS_WEIGHTS": {"ADVERSARIAL": 1}, "TRAIN": {"NUM_TRAIN_SAMPLES": 8}}),
        );
        let transform =
            PersonTransform::new(&config, Skeleton::from_config(&config), Split::Train).unwrap();
        let transform = transform.with_mocap(Some(Mocap::open(&path, &BODY).unwrap().into()));
        let (size, person) = (
            Size::square(8),
            Person::unlabeled(&BODY, [20.0; 2], [20.0; 2]),
        );
        let (mut pixels, mut row) = (vec![0; size.byte_count()], vec![0.0; transform.label_len()]);
        let image = Image::open(&get_fixture_path("photo.png")).unwrap();
        let rng = &mut Rng::new(0, "test", 0, 0);
        (transform.make(&image, &person, Some(rng), size, &mut pixels, &mut row)).unwrap();
        row[LabelLayout::from_config(&config, Skeleton::from_config(&config)).mocap].to_vec()
    };
    let expected = draw_mocap("plain");
    assert_eq!(expected.len(), 8 * (23 * 9 + 10));
    for variant in ["objects", "axes", "smplx", "spin-mocap"] {
        assert_close(&draw_mocap(variant), &expected, 1e-5);
    }
}
