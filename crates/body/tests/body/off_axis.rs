//! Synthetic people with `FIELD_OF_VIEW`.

use std::sync::Arc;

use baton_body::{Body, Synthetic};
use baton_config::{Config, Size, Split};
use baton_data::random::Rng;
use baton_data::{Recipe, Source};
use baton_people::{BODY, Crop, LabelLayout, PersonTransform};
use glam::{Mat2, Mat3, Vec2, Vec3};

const SIZE: Size = Size {
    height: 16,
    width: 16,
};

#[test]
fn the_posed_labels_project_onto_the_keypoints_after_augmentation() {
    let (body, config) = (
        Arc::new(Body::builtin()),
        Config::from_yaml("{}", &[]).unwrap(),
    );
    let source = Synthetic::new(body.clone(), Split::Train, 0, 100, 1.0)
        .with_field_of_view(Some([30.0, 110.0]));
    let (layout, transform) = (
        LabelLayout::from_config(&config, &BODY),
        PersonTransform::new(&config, &BODY, Split::Train).unwrap(),
    );
    let (mut pixels, mut row) = (vec![0; SIZE.byte_count()], vec![0.0; layout.row_len()]);
    let (mut min, mut max) = (Vec3::INFINITY, Vec3::NEG_INFINITY);
    for index in 0..source.len() {
        let (image, person) = source.load(index, SIZE).unwrap();
        let create_rng = || Rng::new(0, "test", index as u64, 0);
        transform
            .make(
                &image,
                &person,
                Some(&mut create_rng()),
                SIZE,
                &mut pixels,
                &mut row,
            )
            .unwrap();
        let crop = Crop::for_evaluation(&person, None).apply_augmentation(
            &person,
            body.skeleton,
            &config.datasets.config,
            &mut create_rng(),
        );
        let labels = layout.view(&row);
        (min, max) = (
            min.min(labels.box_conditioning.into()),
            max.max(labels.box_conditioning.into()),
        );

        let rotations = labels
            .rotations
            .iter()
            .map(|rows| Mat3::from_cols_array(rows).transpose());
        let posed_body = body.pose(&rotations.collect::<Vec<_>>(), labels.betas);
        // Keypoint 8 is the root joint, about which the body rotates.
        let root = posed_body.keypoints[8];
        let rotated_root = Mat3::from_rotation_z(-crop.rotation_degrees.to_radians()) * root;
        for (keypoint, label) in posed_body.keypoints.iter().zip(labels.keypoints_2d) {
            let point = keypoint - root + rotated_root + labels.translation.unwrap();
            let offset = point.truncate() / point.z - Vec2::from_slice(&labels.box_conditioning);
            let projected = Mat2::from_cols_array(&labels.focal_matrix) * offset;
            assert!(
                projected.abs_diff_eq(Vec2::from_slice(label), 1e-3),
                "sample {index}: {projected} != {label:?}"
            );
        }
    }
    assert!(
        min.cmplt(Vec3::new(-0.5, -0.5, 0.1)).all() && max.cmpgt(Vec3::new(0.5, 0.5, 1.0)).all(),
        "{min} to {max}"
    );
}
