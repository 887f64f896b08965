//! Digests, whose values checkpoints and packs store.

use std::fs;

use baton_config::DatasetKind;
use baton_people::{BODY, ShardReader, open_npz};
use serde_json::json;

use crate::support::{
    create_entry, create_rules, create_shard_entry, get_label_fixture_path, parse_config,
};

// The expected values are from Python's `xxhash`, `zipfile` and `tarfile`, with
// `field = lambda data: struct.pack("<Q", len(data)) + data`.

#[test]
fn an_npz_digest_is_stable() {
    let entry = create_entry(
        DatasetKind::ImageDataset,
        get_label_fixture_path("variant-plain.npz"),
    );
    let source = open_npz(&entry, create_rules(&BODY)).unwrap();
    assert_eq!(
        source.compute_digest().unwrap(),
        "ce0c10359a95589d141498a07a7ff2c2"
    );
}

#[test]
fn a_shard_digest_covers_labels_and_order_but_not_paths() {
    let directory = tempfile::tempdir().unwrap();
    let mut reader = ShardReader::new(&parse_config(json!({})), &BODY).unwrap();
    reader.cache = Some(directory.path().join("cache"));
    for (name, copy_name) in [("people-00.tar", "a.tar"), ("people-01.tar", "b.tar")] {
        fs::copy(
            get_label_fixture_path(name),
            directory.path().join(copy_name),
        )
        .unwrap();
    }
    let compute_digest = |pattern: &str| {
        let entry = create_shard_entry(&directory.path().join(pattern));
        reader
            .open(&entry, create_rules(&BODY))
            .unwrap()
            .compute_digest()
            .unwrap()
    };
    // The second call reads the cached indices.
    for _ in 0..2 {
        assert_eq!(
            compute_digest("{a,b}.tar"),
            "56126903fb939343d155514df245af0a"
        );
    }
    assert_ne!(compute_digest("{b,a}.tar"), compute_digest("{a,b}.tar"));
}
