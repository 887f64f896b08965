//! Skeletons with any number of betas, and the optional labels of packs.

use baton_config::{DatasetKind, Gender, Size};
use baton_people::{BODY, Crop, LabelLayout, Person, Skeleton, open_npz};

use crate::support::{create_entry, create_rules, get_label_fixture_path};

#[test]
fn records_of_version_1_are_read_and_optional_labels_round_trip() {
    let unlabeled = Person::unlabeled(&BODY, [3.0; 2], [1.0; 2]);
    for betas in [None, Some([0.5f32; 10])] {
        let Person {
            center,
            extent,
            expansion,
            is_right,
            keypoints_2d,
            keypoints_3d,
            pose,
            ..
        } = &unlabeled;
        let fields = (
            center,
            extent,
            expansion,
            is_right,
            keypoints_2d,
            keypoints_3d,
            pose,
            betas,
        );
        let actual: Person = postcard::from_bytes(&postcard::to_vec(&fields).unwrap()).unwrap();
        let expected = Person {
            betas: betas.map(Vec::from),
            ..unlabeled.clone()
        };
        assert_eq!(actual, expected);
    }
    for betas in [None, Some(vec![0.5; 10]), Some(vec![0.5; 16])] {
        for gender in [None, Some(Gender::Neutral), Some(Gender::Female)] {
            let expected = Person {
                betas: betas.clone(),
                gender,
                ..unlabeled.clone()
            };
            let actual: Person =
                postcard::from_bytes(&postcard::to_vec(&expected).unwrap()).unwrap();
            assert_eq!(actual, expected);
        }
    }
}

#[test]
fn the_skeleton_determines_the_beta_count_of_sources_and_rows() {
    const FOUR_BETAS: Skeleton = Skeleton {
        beta_count: 4,
        ..BODY
    };
    let entry = create_entry(
        DatasetKind::ImageDataset,
        get_label_fixture_path("variant-plain.npz"),
    );
    let [actual, reference] = [&FOUR_BETAS, &BODY].map(|skeleton| {
        let source = open_npz(&entry, create_rules(skeleton)).unwrap();
        source.load(0, Size::square(8)).unwrap().1
    });
    let layout = LabelLayout::new(&FOUR_BETAS, 0);
    let mut row = vec![0.0; layout.row_len()];
    Crop::for_evaluation(&actual, None).write_labels(&actual, &layout, &mut row);
    assert_eq!(layout.view(&row).betas, &reference.betas.unwrap()[..4]);
}
