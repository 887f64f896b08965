use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use baton_body::export::NpzWriter;
use baton_body::{Body, KeypointSource, ModelOptions, Point};
use baton_data::npz::{Array, Npz};
use glam::Vec3;
use tempfile::tempdir;

use crate::{assert_close, sample_parameters, to_rotations};

type ModelArrays = BTreeMap<&'static str, Array>;

const EXTRA: &str = "joint_regressor_extra";

/// Written by `make_lbs.py` beside it.
fn get_fixture_path() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/lbs.npz")
}

fn read_fixture_array(name: &str) -> Array {
    let npz = Npz::open(get_fixture_path()).unwrap();
    npz.read_floats(name, &vec![None; npz.read_shape(name).unwrap().len()])
        .unwrap()
}

/// Writes the fixture's model with one change.
fn write_model(path: &Path, change: impl FnOnce(&mut ModelArrays)) {
    let names = [
        "v_template",
        "shapedirs",
        "posedirs",
        "weights",
        "J_regressor",
        "kintree_table",
        "f",
        "keypoint_vertices",
        EXTRA,
    ];
    let mut arrays = ModelArrays::from(names.map(|name| (name, read_fixture_array(name))));
    change(&mut arrays);
    let mut file = NpzWriter::create(path).unwrap();
    for (name, array) in arrays {
        file.write_array(name, &array.shape, array.values).unwrap();
    }
    file.finish().unwrap();
}

fn create_filled_array(shape: &[usize], value: f32) -> Array {
    Array {
        shape: shape.to_vec(),
        values: vec![value; shape.iter().product()],
    }
}

fn load_model(model: &Path, extra: Option<&Path>) -> anyhow::Result<Body> {
    let keypoints = extra.map_or(KeypointSource::ModelFile, KeypointSource::ExtraRegressor);
    Body::load(
        model,
        ModelOptions {
            keypoints,
            ..Default::default()
        },
    )
}

#[track_caller]
fn assert_load_fails(model: &Path, extra: Option<&Path>, expected_substrings: &[&str]) {
    let message = format!("{:#}", load_model(model, extra).map(drop).unwrap_err());
    assert!(
        expected_substrings
            .iter()
            .all(|substring| message.contains(substring)),
        "{message}"
    );
}

#[test]
fn forward_pass_matches_smplx() {
    let body = load_model(&get_fixture_path(), None).unwrap();
    let betas = read_fixture_array("betas").values;
    let posed_body = body.pose(
        &to_rotations(read_fixture_array("pose").values.as_chunks().0),
        &betas,
    );
    let read_points = |name| {
        read_fixture_array(name)
            .values
            .chunks(3)
            .map(Vec3::from_slice)
            .collect::<Vec<_>>()
    };
    assert_close(&posed_body.vertices, &read_points("expected_vertices"));
    assert_close(&posed_body.keypoints, &read_points("expected_keypoints"));
    assert_eq!(body.parents[0], None);
}

#[test]
fn save_and_load_round_trip() {
    let directory = tempdir().unwrap();
    let (pose, betas) = sample_parameters(1);
    for body in [
        Body::builtin(),
        load_model(&get_fixture_path(), None).unwrap(),
    ] {
        body.save(&directory.path().join("SMPL_FEMALE.npz"))
            .unwrap();
        let loaded = Body::load(
            directory.path(),
            ModelOptions {
                gender: Some(baton_config::Gender::Female),
                ..Default::default()
            },
        )
        .unwrap();
        assert!(loaded.faces == body.faces && loaded.pose_dirs == body.pose_dirs);
        let [actual, expected] = [loaded, body].map(|body| body.pose(&to_rotations(&pose), &betas));
        assert_close(&actual.vertices, &expected.vertices);
        assert_close(&actual.keypoints, &expected.keypoints);
    }
}

#[test]
fn extra_regressor_loads_from_a_separate_file() {
    let directory = tempdir().unwrap();
    let [model, npy, npz] =
        ["model.npz", "extra.npy", "extra.npz"].map(|name| directory.path().join(name));
    write_model(&model, |arrays| {
        drop(arrays.insert(EXTRA, create_filled_array(&[19, 12], 0.0)))
    });
    write_model(&npz, |arrays| {
        *arrays = [("arr_0", read_fixture_array(EXTRA))].into()
    });
    let mut archive = zip::ZipArchive::new(fs::File::open(&npz).unwrap()).unwrap();
    std::io::copy(
        &mut archive.by_index(0).unwrap(),
        &mut fs::File::create(&npy).unwrap(),
    )
    .unwrap();

    let expected = load_model(&get_fixture_path(), None).unwrap();
    for extra in [npy, npz, get_fixture_path()] {
        assert_eq!(
            load_model(&model, Some(&extra)).unwrap().keypoints,
            expected.keypoints
        );
    }
}

#[test]
fn smpl_sized_mesh_uses_default_keypoint_vertices() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("model.npz");
    write_model(&path, |arrays| {
        arrays.remove("keypoint_vertices");
        arrays.extend([
            ("v_template", create_filled_array(&[6890, 3], 0.0)),
            ("shapedirs", create_filled_array(&[6890, 3, 10], 0.0)),
            ("posedirs", create_filled_array(&[6890, 3, 207], 0.0)),
            ("weights", create_filled_array(&[6890, 24], 1.0 / 24.0)),
            ("J_regressor", create_filled_array(&[24, 6890], 0.0)),
            (EXTRA, create_filled_array(&[19, 6890], 0.0)),
        ]);
    });
    let body = load_model(&path, None).unwrap();
    for (keypoint, vertex) in [(0, 332), (15, 6260), (18, 583), (19, 3216), (24, 6787)] {
        assert_eq!(body.keypoints[keypoint], [(Point::Vertex(vertex), 1.0)]);
    }
}

#[test]
fn invalid_arrays_are_rejected_with_their_name() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("model.npz");
    for (name, replacement, cause) in [
        ("weights", None, "no array"),
        ("keypoint_vertices", None, "12 vertices"),
        (EXTRA, None, "SMPL.JOINT_REGRESSOR_EXTRA"),
        (
            "v_template",
            Some(create_filled_array(&[0, 3], 0.0)),
            "empty",
        ),
        (
            "v_template",
            Some(create_filled_array(&[12, 3], f32::NAN)),
            "finite",
        ),
        (
            "shapedirs",
            Some(create_filled_array(&[12, 3, 0], 0.0)),
            "at least 1",
        ),
        (
            "posedirs",
            Some(create_filled_array(&[12, 3, 135], 0.0)),
            "207",
        ),
        (
            "weights",
            Some(create_filled_array(&[12, 24], 1.0)),
            "sums to 24",
        ),
        (
            "kintree_table",
            Some(create_filled_array(&[2, 24], 1.0)),
            "earlier joint",
        ),
        (
            "f",
            Some(create_filled_array(&[1, 3], 12.0)),
            "from 0 to 11",
        ),
        (
            "keypoint_vertices",
            Some(create_filled_array(&[11], -1.0)),
            "from 0 to 11",
        ),
    ] {
        write_model(&path, |arrays| {
            arrays.remove(name);
            arrays.extend(replacement.map(|array| (name, array)));
        });
        assert_load_fails(&path, None, &["model.npz", name, cause]);
    }
}

#[test]
fn invalid_files_are_rejected_with_their_path() {
    let directory = tempdir().unwrap();
    let directory = directory.path();
    assert_load_fails(directory, None, &["contains no SMPL_NEUTRAL.pkl"]);
    assert_load_fails(&directory.join("missing.npz"), None, &["missing.npz"]);
    let pickle = directory.join("SMPL_NEUTRAL.pkl");
    fs::write(&pickle, b"(dp0").unwrap();
    for (model, extra) in [
        (directory, None),
        (&pickle, None),
        (&get_fixture_path(), Some(pickle.as_path())),
    ] {
        assert_load_fails(model, extra, &["SMPL_NEUTRAL.pkl", "not a readable pickle"]);
    }
    fs::write(
        directory.join("SMPL_NEUTRAL.npz"),
        &fs::read(get_fixture_path()).unwrap()[..1000],
    )
    .unwrap();
    assert_load_fails(directory, None, &["SMPL_NEUTRAL.npz", "not an npz"]);
}

#[test]
fn digest_depends_on_each_array_and_not_on_the_path() {
    let directory = tempdir().unwrap();
    let compute_digests = |name: &str, change: &dyn Fn(&mut ModelArrays)| {
        let path = directory.path().join(name).with_extension("npz");
        write_model(&path, change);
        let overrides = [format!("SMPL.MODEL_PATH={}", path.display())];
        let config = baton_config::Config::from_yaml("{}", &overrides).unwrap();
        Body::open(&config).unwrap().compute_digests(&config)
    };
    let original = compute_digests("original", &|_| ());
    assert_eq!(compute_digests("copy", &|_| ()), original);
    for name in [
        "v_template",
        "shapedirs",
        "posedirs",
        "weights",
        "J_regressor",
        EXTRA,
    ] {
        let changed = compute_digests(name, &|arrays| {
            arrays.get_mut(name).unwrap().values[0] += 1e-3
        });
        let changed_keys = changed.iter().filter(|pair| !original.contains(pair));
        let expected = match name {
            EXTRA => "SMPL.JOINT_REGRESSOR_EXTRA",
            _ => "SMPL.MODEL_PATH",
        };
        assert_eq!(Vec::from_iter(changed_keys.map(|(key, _)| key)), [expected]);
    }
}
