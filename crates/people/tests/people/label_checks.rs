//! The checks on a dataset's labels when a mix opens it, from its files or from a pack.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use baton_config::{Config, Split};
use baton_data::{Dataset, Mix};
use baton_people::{BODY, LabelRules, PersonTransform, ShapeSpace, Skeleton, open_npz};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{assert_fails, encode_npy, get_fixture_path, write_npz};

const ROW_COUNT: usize = 3;

/// The name, the shape of one row, and values that are repeated to fill all rows.
type ArraySpec<'a> = (&'static str, &'a [usize], &'a [f32]);

/// Has `people.npz`, and receives its pack.
struct TestDirectory(TempDir);

impl TestDirectory {
    /// `arrays` may override the default `center`.
    fn new(arrays: &[ArraySpec]) -> Self {
        let defaults: [ArraySpec; 2] = [("center", &[2], &[30.0, 22.0]), ("scale", &[], &[40.0])];
        let encode_array = |&(name, row_shape, values): &ArraySpec| {
            let shape = [&[ROW_COUNT], row_shape].concat();
            let values = values.iter().cycle().take(shape.iter().product());
            let bytes = Vec::from_iter(values.flat_map(|value| value.to_le_bytes()));
            (name, encode_npy("<f4", &shape, &bytes))
        };
        let mut members: std::collections::BTreeMap<_, _> =
            defaults.iter().chain(arrays).map(encode_array).collect();
        members.insert(
            "imgname",
            encode_npy("|S9", &[ROW_COUNT], &b"photo.png".repeat(ROW_COUNT)),
        );
        let directory = tempfile::tempdir().unwrap();
        write_npz(&directory.path().join("people.npz"), members);
        Self(directory)
    }

    fn open_dataset(
        &self,
        overrides: &[&str],
        shape_space: Option<ShapeSpace>,
    ) -> Result<Arc<dyn Dataset>> {
        let entry = json!({"TYPE": "ImageDataset", "DATASET_FILE": self.0.path().join("people.npz"), "IMG_DIR": get_fixture_path("")});
        let tree = json!({"MODEL": {"IMAGE_SIZE": 16}, "DATASETS": {"TRAIN": {"A": entry}}});
        let config = Config::from_yaml(
            &tree.to_string(),
            &Vec::from_iter(overrides.iter().map(ToString::to_string)),
        )?;
        let rules = LabelRules {
            shape_space,
            ..LabelRules::new(&BODY, config.extra.pelvis_ind)
        };
        let transform =
            PersonTransform::new(&config, Skeleton::from_config(&config), Split::Train)?
                .with_label_rules(rules);
        Mix::open(&config, Split::Train, transform, |entry| {
            open_npz(entry, rules)
        })
        .map(Option::unwrap)
    }
}

#[test]
fn a_pack_is_checked_like_its_original_labels() {
    let keypoints_3d: ArraySpec = (
        "body_keypoints_3d",
        &[25, 4],
        &[0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0, 1.0],
    );
    let (betas, has_betas): (ArraySpec, ArraySpec) =
        (("betas", &[10], &[0.5]), ("has_betas", &[], &[1.0]));
    // Each case is valid with its overrides and no shape space, and invalid with neither.
    let cases: [(&[ArraySpec], &[&str], &str); 4] = [
        (&[keypoints_3d], &["EXTRA.PELVIS_IND=8"], "EXTRA.PELVIS_IND"),
        (&[betas, has_betas], &[], "SMPL.MODEL_PATH"),
        (
            &[("body_pose", &[72], &[0.1])],
            &["DATASETS.TRAIN.A.USE_POSE=true"],
            "USE_POSE",
        ),
        (
            &[("extra_keypoints_2d", &[19, 3], &[0.0])],
            &["DATASETS.TRAIN.A.ALLOW_UNLABELED=true"],
            "ALLOW_UNLABELED",
        ),
    ];
    for (arrays, overrides, key) in cases {
        let directory = TestDirectory::new(arrays);
        let dataset = directory.open_dataset(overrides, None).unwrap();
        dataset
            .write_pack(0, directory.0.path(), &|_, _| {})
            .unwrap();
        fs::remove_file(directory.0.path().join("people.npz")).unwrap();

        let packs_override = format!("DATASETS.PACKS={}", directory.0.path().display());
        directory
            .open_dataset(&[overrides, &[&packs_override]].concat(), None)
            .unwrap();
        assert_fails(
            directory.open_dataset(&[&packs_override], Some(ShapeSpace::Builtin)),
            &["TRAIN-A.index", key],
        );
    }
}

#[test]
fn labels_in_an_implausible_unit_are_rejected() {
    let keypoints_2d: ArraySpec = (
        "extra_keypoints_2d",
        &[19, 3],
        &[20.0, 10.0, 1.0, 40.0, 30.0, 1.0],
    );
    let keypoints_3d: ArraySpec = (
        "extra_keypoints_3d",
        &[19, 4],
        &[0.0, 0.0, 0.0, 1.0, 0.5, 1.5, 0.2, 1.0],
    );
    let plausible_arrays = [
        keypoints_2d,
        keypoints_3d,
        ("body_pose", &[72], &[2.0]),
        ("has_body_pose", &[], &[1.0]),
    ];
    let plausible_directory = TestDirectory::new(&plausible_arrays);
    plausible_directory.open_dataset(&[], None).unwrap();
    assert_fails(
        plausible_directory.open_dataset(&["DATASETS.TRAIN.A.KEYPOINTS_3D_UNIT=mm"], None),
        &["span 0.0015 m", "KEYPOINTS_3D_UNIT"],
    );

    let cases: [(ArraySpec, [&str; 2]); 5] = [
        (("center", &[2], &[0.5]), ["`center`", "DATASET_FILE"]),
        (
            ("extra_keypoints_2d", &[19, 3], &[0.3, 0.6, 1.0]),
            ["2D keypoints", "normalized"],
        ),
        (
            ("extra_keypoints_2d", &[19, 3], &[300.0, 200.0, 1.0]),
            ["outside its box", "DATASET_FILE"],
        ),
        (("body_pose", &[72], &[40.0]), ["degrees", "USE_POSE"]),
        (
            ("extra_keypoints_3d", &[19, 4], &[0.0, 0.0, 0.0, 1.0]),
            ["at one point", "confidence 0"],
        ),
    ];
    for (array, expected_substrings) in cases {
        let directory = TestDirectory::new(&[&plausible_arrays[..], &[array]].concat());
        assert_fails(directory.open_dataset(&[], None), &expected_substrings);
    }
}

#[test]
fn one_implausible_row_does_not_reject_a_dataset() {
    let centers = [0.5, 0.5, 30.0, 22.0, 30.0, 22.0];
    let directory = TestDirectory::new(&[
        ("center", &[2], &centers),
        ("body_keypoints_2d", &[25, 3], &[30.0, 20.0, 1.0]),
    ]);
    directory.open_dataset(&[], None).unwrap();
}
