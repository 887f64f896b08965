use std::fs::{self, File};
use std::path::Path;

use anyhow::Result;
use baton_config::{DatasetEntry, LengthUnit, Size};
use baton_data::Source;
use baton_data::tar::expand_pattern;
use baton_people::{BODY, LabelRules, Person, ShapeSpace, ShardReader, Skeleton};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::support::{
    assert_close, assert_fails, create_hand_config_tree, create_rules, create_shard_entry,
    get_fixture_path, get_label_fixture_path, parse_config,
};

const SIZE: Size = Size::square(8);

fn open_shards(tree: Value, pattern: &Path, cache: &Path) -> Result<Box<dyn Source<Person>>> {
    let config = parse_config(tree);
    let mut reader = ShardReader::new(&config, Skeleton::from_config(&config))?;
    reader.cache = Some(cache.into());
    reader.open(
        &create_shard_entry(pattern),
        create_rules(Skeleton::from_config(&config)),
    )
}

fn load_people(tree: Value, pattern: &Path, cache: &Path) -> Result<Vec<Person>> {
    let source = open_shards(tree, pattern, cache)?;
    (0..source.len())
        .map(|index| Ok(source.load(index, SIZE)?.1))
        .collect()
}

/// Each person's number, then `p` if they have a pose and `b` if they have betas.
fn summarize_people(people: Result<Vec<Person>>) -> String {
    let describe = |person: Person| {
        let pose = if person.pose.is_some() { "p" } else { "" };
        format!(
            "{}{pose}{}",
            person.center[0],
            person.betas.as_ref().map_or("", |_| "b")
        )
    };
    Vec::from_iter(people.unwrap().into_iter().map(describe)).join(" ")
}

#[test]
fn braces_expand_as_in_python() {
    for (pattern, paths) in [
        (
            "a/{000000..00002}.tar",
            "a/000000.tar a/000001.tar a/000002.tar",
        ),
        (
            "../v1.2/s-{9..10}.v2.tar",
            "../v1.2/s-9.v2.tar ../v1.2/s-10.v2.tar",
        ),
        ("{x,é}/{08..09}.tar", "x/08.tar x/09.tar é/08.tar é/09.tar"),
        ("a,b/3dpw_2.{000..000}.tar", "a,b/3dpw_2.000.tar"),
        ("one,1..2.tar", "one,1..2.tar"),
    ] {
        assert_eq!(
            expand_pattern(pattern).unwrap(),
            Vec::from_iter(paths.split(' ').map(Path::new))
        );
    }
    for (pattern, expected_substring) in [
        ("a/{0..3.tar", "braces"),
        ("{3..1}.tar", "upwards"),
        ("{0..99999999999}.tar", "more than"),
        ("s3://bucket/0.tar", "not a file"),
    ] {
        assert_fails(expand_pattern(pattern), &[pattern, expected_substring]);
    }
}

#[test]
fn records_give_their_people_and_images() {
    let cache = tempdir().unwrap();
    let source = open_shards(
        json!({}),
        &get_label_fixture_path("people-{00..01}.tar"),
        cache.path(),
    )
    .unwrap();
    let (image, person) = source.load(2, SIZE).unwrap();
    assert_eq!(source.read_label(2).as_ref(), Some(&person));
    assert_eq!(
        image.to_rgb().unwrap(),
        image::open(get_fixture_path("photo.png"))
            .unwrap()
            .into_rgb8()
    );
    assert_eq!((person.center, person.extent), ([3.0, 20.0], [25.0, 50.0]));
    assert_close(&person.keypoints_2d[5], &[1.6, 1.7, 0.2], 1e-6);
    // Unlike in an npz file, OpenPose's limbs count in 3D.
    assert_close(&person.keypoints_3d[1], &[0.05, 0.06, 0.07, 0.08], 1e-6);
    assert_close(&person.pose.unwrap()[23], &[0.7, 0.71, 0.72], 1e-6);
    assert_close(&person.betas.as_ref().unwrap()[9..], &[-3.5], 1e-6);
    let expected_suffix = format!("people-00.tar: \"{}b.png\", person 1", "long/".repeat(30));
    assert!(
        source.describe(3).ends_with(&expected_suffix),
        "{}",
        source.describe(3)
    );
    assert!(
        source
            .describe(6)
            .ends_with("people-01.tar: \"v1.2/é.JPEG\", person 1")
    );
}

#[test]
fn filters_apply_in_order() {
    let cache = tempdir().unwrap();
    let people = |keys| {
        load_people(
            json!({"DATASETS": keys}),
            &get_label_fixture_path("people-{00..01}.tar"),
            cache.path(),
        )
    };
    for (keys, expected) in [
        (json!({}), "0pb 1pb 3pb 4b 5p 6pb 7pb"),
        (json!({"FILTER_NUM_KP": 0}), "0pb 1pb 2pb 3pb 4b 5p 6pb 7pb"),
        (
            json!({"SUPPRESS_KP_CONF_THRESH": 0.3}),
            "0pb 3pb 4b 5p 6pb 7pb",
        ),
        (
            json!({"SUPPRESS_KP_CONF_THRESH": 0.2}),
            "0pb 1pb 3pb 4b 5p 6pb 7pb",
        ),
        (
            json!({"FILTER_NUM_KP_THRESH": 0.2}),
            "0pb 3pb 4b 5p 6pb 7pb",
        ),
        (
            json!({"SUPPRESS_BETAS_THRESH": 3}),
            "0pb 1pb 3p 4b 5p 6pb 7pb",
        ),
        (
            json!({"POSES_BETAS_SIMULTANEOUS": true}),
            "0pb 1pb 3pb 4 5 6pb 7pb",
        ),
        (json!({"FILTER_NO_POSES": true}), "0pb 1pb 3pb 5p 6pb 7pb"),
        (
            json!({"FILTER_REPROJ_THRESH": 31000}),
            "0pb 1pb 3pb 4b 5p 7pb",
        ),
        (json!({"FILTER_MIN_BBOX_SIZE": 20}), "0pb 1pb 3pb 4b 5p 6pb"),
        (
            json!({"SUPPRESS_BETAS_THRESH": 3, "POSES_BETAS_SIMULTANEOUS": true, "FILTER_NO_POSES": true}),
            "0pb 1pb 6pb 7pb",
        ),
        (
            json!({"SUPPRESS_BETAS_THRESH": 3, "POSES_BETAS_SIMULTANEOUS": true, "BETAS_REG": true}),
            "0pb 1pb 3b 4b 5b 6pb 7pb",
        ),
    ] {
        assert_eq!(summarize_people(people(keys.clone())), expected, "{keys}");
    }
    let suppressing_keys =
        json!({"SUPPRESS_BETAS_THRESH": 3, "BETAS_REG": true, "SUPPRESS_KP_CONF_THRESH": 0.3});
    let person = &people(suppressing_keys).unwrap()[1];
    assert_eq!(
        (person.betas.clone(), person.keypoints_2d[5][2]),
        (Some(vec![0.0; 10]), 0.0)
    );
    assert_fails(people(json!({"FILTER_NUM_KP": 9})), &["FILTER_NUM_KP"]);
    assert_fails(
        people(json!({"SUPPRESS_BAD_POSES": true})),
        &["Set it to false", "POSE_HISTOGRAM", "amass_poses_hist100"],
    );
}

#[test]
fn hand_records_have_a_side() {
    let cache = tempdir().unwrap();
    let actual = load_people(
        create_hand_config_tree(),
        &get_label_fixture_path("hands.tar"),
        cache.path(),
    )
    .unwrap();
    assert_eq!(
        (
            actual[0].is_right,
            actual[1].is_right,
            actual[0].longer_side()
        ),
        (true, false, 50.0)
    );
    assert_close(
        &actual[1].pose.as_ref().unwrap()[15],
        &[0.46, 0.47, 0.48],
        1e-6,
    );
    assert_eq!(summarize_people(Ok(actual)), "30p 30p");
    assert_fails(
        load_people(
            json!({}),
            &get_label_fixture_path("hands.tar"),
            cache.path(),
        ),
        &["`keypoints_2d`", "[21, 3], expected [44, 3]"],
    );
}

#[test]
fn a_corrupt_record_is_one_failing_sample() {
    let cache = tempdir().unwrap();
    let source = open_shards(
        json!({}),
        &get_label_fixture_path("broken.tar"),
        cache.path(),
    )
    .unwrap();
    assert_eq!(source.len(), 6);
    assert_eq!(source.load(4, SIZE).unwrap().1.center[0], 4.0);
    for (index, name, expected_substring) in [
        (0, "cut.jpg", "data.pyd"),
        (1, "unseen.data.pyd", "no jpg"),
        (2, "unlabelled.jpg", "no data.pyd"),
        (3, "mixed.jpg", "`betas`"),
        (5, "blank.jpg", "image"),
    ] {
        assert_fails(
            source
                .load(index, SIZE)
                .and_then(|(image, _)| image.to_rgb()),
            &[expected_substring],
        );
        assert!(source.describe(index).contains(name));
    }
}

#[test]
fn a_missing_or_truncated_shard_is_named() {
    let directory = tempdir().unwrap();
    let (shard, original_bytes) = (
        directory.path().join("0.tar"),
        fs::read(get_label_fixture_path("people-01.tar")).unwrap(),
    );
    let open_shards = |path: &Path| open_shards(json!({}), path, &directory.path().join("cache"));
    assert_fails(
        open_shards(&get_label_fixture_path("people-{00..02}.tar")),
        &["cannot open", "people-02.tar"],
    );
    let last = original_bytes.iter().rposition(|&byte| byte != 0).unwrap();
    for len in (0..last).step_by(256) {
        fs::write(&shard, &original_bytes[..len]).unwrap();
        assert_fails(open_shards(&shard), &["0.tar", "truncated"]);
    }
    fs::write(&shard, [0x1f, 0x8b, 8, 0]).unwrap();
    assert_fails(open_shards(&shard), &["0.tar", "gunzip"]);
    fs::write(&shard, b"\xfd7zXZ\0").unwrap();
    assert_fails(open_shards(&shard), &["0.tar", "unxz"]);
}

#[test]
fn records_after_a_block_of_zeros_are_an_error() {
    let directory = tempdir().unwrap();
    let (shard, original_bytes) = (
        directory.path().join("0.tar"),
        fs::read(get_label_fixture_path("people-01.tar")).unwrap(),
    );
    let followed_by = |rest: &[u8]| {
        fs::write(&shard, [&original_bytes, rest].concat()).unwrap();
        open_shards(json!({}), &shard, &directory.path().join("cache"))
    };
    assert_eq!(followed_by(&vec![0; 2 << 20]).unwrap().len(), 2);
    assert_fails(followed_by(&original_bytes), &["0.tar", "joined by `cat`"]);
    assert_fails(followed_by(&vec![0; 5 << 20]), &["not copied completely"]);
}

#[test]
fn an_index_is_reused_until_it_or_its_shard_changes() {
    let directory = tempdir().unwrap();
    let (shard, cache) = (
        directory.path().join("0.tar"),
        directory.path().join("cache"),
    );
    let len = |cache: &Path| open_shards(json!({}), &shard, cache).map(|source| source.len());
    fs::copy(get_label_fixture_path("people-00.tar"), &shard).unwrap();
    assert_eq!(len(&cache).unwrap(), 5);
    assert_eq!(
        len(&shard.join("no directory can be made here")).unwrap(),
        5
    );

    // Zeros of the same size and date show that the shard is not read again.
    let metadata = fs::metadata(&shard).unwrap();
    let file = File::create(&shard).unwrap();
    file.set_len(metadata.len()).unwrap();
    file.set_modified(metadata.modified().unwrap()).unwrap();
    assert_eq!(len(&cache).unwrap(), 5);

    fs::copy(get_label_fixture_path("people-01.tar"), &shard).unwrap();
    assert_eq!(len(&cache).unwrap(), 2);
    let index = fs::read_dir(&cache)
        .unwrap()
        .next()
        .unwrap()
        .unwrap()
        .path();
    let original_bytes = fs::read(&index).unwrap();
    let mut corrupt = original_bytes.clone();
    *corrupt.last_mut().unwrap() ^= 1;
    fs::write(&index, corrupt).unwrap();
    assert_eq!(len(&cache).unwrap(), 2);
    assert_eq!(fs::read(&index).unwrap(), original_bytes);
}

#[test]
fn corrupt_shards_never_panic() {
    let directory = tempdir().unwrap();
    let (mut rng, mut loaded) = (fastrand::Rng::with_seed(0), 0);
    for round in 0..400 {
        let mut bytes = fs::read(get_label_fixture_path(
            ["people-00.tar", "people-01.tar"][round % 2],
        ))
        .unwrap();
        for _ in 0..4 {
            let offset = rng.usize(..bytes.len());
            bytes[offset] = rng.u8(..);
        }
        let shard = directory.path().join(format!("{round}.tar"));
        fs::write(&shard, bytes).unwrap();
        if let Ok(source) = open_shards(json!({}), &shard, directory.path()) {
            for index in 0..source.len() {
                loaded += usize::from(source.load(index, SIZE).is_ok());
                assert!(source.describe(index).contains(".tar"));
            }
        }
    }
    assert!(loaded > 100, "{loaded}");
}

fn open_for_builtin_body(change: impl FnOnce(&mut DatasetEntry)) -> Result<Person> {
    let mut reader = ShardReader::new(&parse_config(json!({})), &BODY)?;
    let cache = tempdir()?;
    reader.cache = Some(cache.path().into());
    let mut entry = create_shard_entry(&get_label_fixture_path("people-00.tar"));
    change(&mut entry);
    let rules = LabelRules {
        shape_space: Some(ShapeSpace::Builtin),
        ..create_rules(&BODY)
    };
    Ok(reader.open(&entry, rules)?.load(0, SIZE)?.1)
}

#[test]
fn smpl_betas_in_shards_need_smpl_or_the_key() {
    assert_fails(
        open_for_builtin_body(|_| ()),
        &["SMPL.MODEL_PATH", "USE_BETAS"],
    );
    for (use_pose, use_betas) in [(true, false), (false, true)] {
        let person = open_for_builtin_body(|entry| {
            (entry.use_pose, entry.use_betas) = (Some(use_pose), Some(use_betas))
        })
        .unwrap();
        assert_eq!(
            (person.pose.is_some(), person.betas.is_some()),
            (use_pose, use_betas)
        );
    }
}

#[test]
fn keypoints_3d_in_shards_are_converted_to_meters() {
    for (unit, expected) in [
        (LengthUnit::Meters, [0.05, 0.06, 0.07, 0.08]),
        (LengthUnit::Centimeters, [5e-4, 6e-4, 7e-4, 0.08]),
        (LengthUnit::Millimeters, [5e-5, 6e-5, 7e-5, 0.08]),
    ] {
        let person = open_for_builtin_body(|entry| {
            (entry.keypoints_3d_unit, entry.use_betas) = (Some(unit), Some(false))
        });
        assert_close(&person.unwrap().keypoints_3d[1], &expected, 1e-8);
    }
}

#[test]
fn a_shard_is_not_reopened_for_each_sample() {
    let directory = tempdir().unwrap();
    let shard = directory.path().join("shard.tar");
    fs::copy(get_label_fixture_path("people-00.tar"), &shard).unwrap();
    let expected = load_people(json!({}), &shard, directory.path()).unwrap();
    let source = open_shards(json!({}), &shard, directory.path()).unwrap();
    source.load(0, SIZE).unwrap();
    // Only an open file is still readable.
    fs::remove_file(&shard).unwrap();
    assert!(expected.len() > 1);
    for (index, person) in expected.iter().enumerate() {
        assert_eq!(&source.load(index, SIZE).unwrap().1, person);
    }
}
