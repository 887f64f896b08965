//! Seeded random input.

use baton_config::Config;
use fastrand::Rng;
use serde_json::{Value, json};

use crate::load_yaml;

/// Text that YAML gives a meaning to.
const FRAGMENTS: &[&str] = &[
    "a", "é", " ", "\n", "\t", ": ", "#", "- ", "'", "\"", "\\", "[", "]", "{", "}", ",", "&a ",
    "*a", "<<", "!", "|", ">", "%", "~", "0", "7", "_", ".", "e3", "0x", "yes", "Off", "null",
    "None", "---", "? ",
];

fn generate_text(rng: &mut Rng) -> String {
    (0..rng.usize(..4))
        .map(|_| FRAGMENTS[rng.usize(..FRAGMENTS.len())])
        .collect()
}

fn generate_value(rng: &mut Rng, depth: usize) -> Value {
    match rng.usize(..if depth == 0 { 6 } else { 8 }) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i64(..).into(),
        3 => f64::from_bits(rng.u64(..)).into(),
        4 | 5 => generate_text(rng).into(),
        6 => (0..rng.usize(..4))
            .map(|_| generate_value(rng, depth - 1))
            .collect(),
        _ => (0..rng.usize(..4))
            .map(|_| {
                (
                    generate_text(rng).to_lowercase(),
                    generate_value(rng, depth - 1),
                )
            })
            .collect(),
    }
}

#[test]
fn a_saved_config_loads_back_equal() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..1000 {
        let (custom, seed, lr) = (generate_value(&mut rng, 3), rng.u64(..), rng.f64().powi(9));
        let file = json!({
            "GENERAL": {"SEED": seed},
            "TRAIN": {"LR": lr},
            "DATASETS": {"VAL": {generate_text(&mut rng): {"TYPE": "Synthetic"}}},
            "MY": custom,
        });
        let config = load_yaml(&file.to_string(), &[]);
        for saved in [config.to_yaml(), config.to_json()] {
            let reloaded =
                Config::from_yaml(&saved, &[]).unwrap_or_else(|error| panic!("{error}\n{file}"));
            assert_eq!(reloaded.list_differences(&config), [], "{file}");
            assert_eq!((reloaded.general.seed, reloaded.train.lr), (seed, lr));
            assert_eq!(
                reloaded.get::<Value>("MY").unwrap().unwrap_or_default(),
                custom
            );
        }
    }
}

#[test]
fn a_corrupt_file_loads_or_is_rejected_at_a_line() {
    let mut rng = Rng::with_seed(2);
    let valid = load_yaml("DATASETS: {TRAIN: {A: {TYPE: Synthetic}}}", &[]).to_yaml();
    let mut rejected_count = 0;
    for _ in 0..1000 {
        let mut corrupt = valid.clone();
        let start = rng.usize(..valid.len() - 8);
        corrupt.replace_range(start..start + rng.usize(..8), &generate_text(&mut rng));
        match Config::from_yaml(&corrupt, &[]) {
            Ok(config) => assert_eq!(
                load_yaml(&config.to_yaml(), &[]).list_differences(&config),
                []
            ),
            Err(error) => {
                assert!(error.line().is_some(), "{error}");
                rejected_count += 1;
            }
        }
    }
    assert!(rejected_count > 500, "only {rejected_count} were rejected");
}

#[test]
fn a_typo_in_any_key_is_detected() {
    let mut rng = Rng::with_seed(3);
    let tree: Value = serde_json::from_str(&load_yaml("", &[]).to_json()).unwrap();
    for (section, keys) in tree.as_object().unwrap() {
        for name in keys.as_object().unwrap().keys() {
            let mut misspelled = name.clone();
            misspelled.insert(rng.usize(..=name.len()), 'Q');
            let error = Config::from_yaml("", &[format!("{section}.{misspelled}=1")]).unwrap_err();
            assert!(
                error
                    .to_string()
                    .contains(&format!("mean `{section}.{name}`")),
                "{error}"
            );
        }
    }
}
