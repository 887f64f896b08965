//! The labels that only evaluation reads.

use baton_config::{DatasetKind, Size, Split};
use baton_data::{Image, Recipe};
use baton_people::{
    BODY, Intrinsics, LabelLayout, LabelSummary, Person, PersonTransform, SMPL_X, open_npz,
};
use glam::Vec3;
use image::RgbImage;
use serde_json::json;

use crate::support::{create_entry, create_rules, get_label_fixture_path, parse_config};

#[test]
fn a_summary_without_genders_is_read_and_reports_them_as_missing() {
    let path = get_label_fixture_path("layout-human-data.npz");
    let source = open_npz(
        &create_entry(DatasetKind::ImageDataset, path),
        create_rules(&BODY),
    );
    let mut summary = source.unwrap().summarize_labels().unwrap();
    let read_genders = |summary| {
        serde_json::from_value::<LabelSummary>(summary)
            .unwrap()
            .genders
    };
    assert!(read_genders(summary.clone()).is_ok());
    summary.as_object_mut().unwrap().remove("genders");
    assert!(read_genders(summary).unwrap_err().contains("baton pack"));
}

#[test]
fn the_translation_of_smpl_labels_is_dropped_for_another_body_model() {
    let config = parse_config(
        json!({"DATASETS": {"VAL": {"A": {"TYPE": "Synthetic", "PROTOCOL": "emdb"}}}}),
    );
    let person = Person {
        pose: Some(vec![[0.1; 3]; BODY.joint_count()]),
        betas: Some(vec![0.5; BODY.beta_count]),
        translation: Some([1.0, 2.0, 3.0]),
        intrinsics: Some(Intrinsics {
            focal_lengths: [20.0; 2],
            principal_point: [8.0; 2],
        }),
        ..Person::unlabeled(&BODY, [8.0; 2], [16.0; 2])
    };
    let (image, size) = (Image::from(RgbImage::new(16, 16)), Size::square(8));
    for (skeleton, expected) in [(&BODY, Some(Vec3::new(1.0, 2.0, 3.0))), (&SMPL_X, None)] {
        let layout = LabelLayout::from_config(&config, skeleton);
        let (mut pixels, mut row) = (vec![0; size.byte_count()], vec![0.0; layout.row_len()]);
        let transform = PersonTransform::new(&config, skeleton, Split::Val).unwrap();
        transform
            .make(&image, &person, None, size, &mut pixels, &mut row)
            .unwrap();
        let labels = layout.view(&row);
        assert_eq!(labels.translation, expected);
        assert!(labels.smpl_parameters.is_some());
    }
}
