//! Every key that `baton config` prints has a test.
//!
//! An optional section that is unset, such as `MODEL.FLOW`, counts as one key. The keys of a
//! dataset entry are out of scope.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::Value;

use super::task_keys::TASK_OVERRIDES;
use super::{AUGMENTATION_OVERRIDES, INPUT_OVERRIDES};
use crate::test_directory::TestDirectory;

/// The keys that no table of overrides covers. See the file for its format.
const KEY_TESTS: &str = include_str!("key_tests.txt");

/// A test function, and the keys that it covers.
struct KeyTest {
    file: &'static str,
    function: &'static str,
    keys: Vec<&'static str>,
}

fn parse_key_tests() -> Vec<KeyTest> {
    let mut tests = Vec::new();
    let lines = KEY_TESTS.lines().filter(|line| !line.starts_with('#'));
    for token in lines.flat_map(str::split_whitespace) {
        match token.split_once("::") {
            Some((file, function)) => tests.push(KeyTest {
                file,
                function,
                keys: Vec::new(),
            }),
            None => tests.last_mut().unwrap().keys.push(token),
        }
    }
    tests
}

/// The dotted paths of the leaves of `node`, each after `prefix`.
fn list_leaf_keys(node: &Value, prefix: &str) -> Vec<String> {
    let list_child_keys = |(name, child): (&String, &Value)| match child {
        Value::Object(_) => list_leaf_keys(child, &format!("{prefix}{name}.")),
        _ => vec![format!("{prefix}{name}")],
    };
    node.as_object()
        .unwrap()
        .iter()
        .flat_map(list_child_keys)
        .collect()
}

#[test]
fn every_key_has_a_test() {
    let directory = TestDirectory::new();
    let mut command =
        directory.create_baton_command("config --json DATASETS.TRAIN={} DATASETS.VAL={}");
    let config = serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
    let config_keys = BTreeSet::from_iter(list_leaf_keys(&config, ""));

    let augmentations = AUGMENTATION_OVERRIDES.concat();
    let overrides = (INPUT_OVERRIDES.iter().map(|entry| entry.0))
        .chain(
            TASK_OVERRIDES
                .iter()
                .flat_map(|entry| entry.1.split_whitespace()),
        )
        .map(String::from)
        .chain(
            augmentations
                .iter()
                .map(|suffix| format!("DATASETS.CONFIG.{suffix}")),
        );
    let tested_keys: BTreeSet<_> = overrides
        .map(|text| text.split_once('=').unwrap().0.to_owned())
        .chain(
            parse_key_tests()
                .into_iter()
                .flat_map(|test| test.keys)
                .map(String::from),
        )
        .collect();

    let untested_keys = Vec::from_iter(config_keys.difference(&tested_keys));
    assert!(
        untested_keys.is_empty(),
        "add a test for {untested_keys:?}, and list it in key_tests.txt"
    );
    let unknown_keys = Vec::from_iter(tested_keys.difference(&config_keys));
    assert!(
        unknown_keys.is_empty(),
        "the config has no {unknown_keys:?}"
    );
}

#[test]
fn every_listed_test_exists_and_its_file_mentions_its_keys() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let mut errors = Vec::new();
    for KeyTest {
        file,
        function,
        keys,
    } in parse_key_tests()
    {
        let source = fs::read_to_string(repository.join(file)).unwrap_or_default();
        let definitions = [
            format!("#[test]\nfn {function}("),
            format!("\ndef {function}("),
        ];
        if !definitions
            .iter()
            .any(|definition| source.contains(definition))
        {
            errors.push(format!("{file} has no test {function}"));
            continue;
        }
        let uppercase_source = source.to_uppercase();
        let identifiers =
            BTreeSet::from_iter(uppercase_source.split(|c: char| !c.is_alphanumeric() && c != '_'));
        for key in keys {
            if !identifiers.contains(key.rsplit('.').next().unwrap()) {
                errors.push(format!("{file} does not mention {key}"));
            }
        }
    }
    assert!(
        errors.is_empty(),
        "key_tests.txt is out of date: {errors:#?}"
    );
}
