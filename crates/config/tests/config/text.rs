//! Strings are unchanged by a round trip through a saved config.

use baton_config::Config;
use fastrand::Rng;
use serde_json::json;

use crate::load_yaml;

/// Text that YAML, OmegaConf, a shell or Baton's loader gives a meaning to.
#[rustfmt::skip]
const FRAGMENTS: &[&str] = &[
    "${TRAIN.LR}", "${oc.env:HOME}", "${", "}", "$HOME", "\\", "~", "~/", "'", "\"", "\n", "\r", "\t", "\0", " ", ".",
    "a", "A", "é", "ß", "猫", "\u{a0}", "\u{85}", "\u{2028}", "\u{feff}", "\u{7f}", "```", ": ", ":", "=", "#", "- ", "[", ",",
    "<<", "*", "!!str", "null", "None", "none", "true", "1", "007", "1e3", "1.10", "1_0", "train", "defaults",
];

fn generate_text(rng: &mut Rng) -> String {
    let fragment_count = rng.usize(1..4);
    (0..fragment_count)
        .map(|_| FRAGMENTS[rng.usize(..FRAGMENTS.len())])
        .collect()
}

#[test]
fn any_name_round_trips() {
    let mut rng = Rng::with_seed(9);
    let base = load_yaml("MODEL: {TASK: classify}", &[]);
    for _ in 0..400 {
        let [class, weights, dataset, directory, shard, custom] =
            [(); 6].map(|()| generate_text(&mut rng));
        let datasets = json!({
            "TRAIN": {&dataset: {"TYPE": "ImageFolder", "IMG_DIR": directory, "CLASS_MAP": {&class: 0}}},
            "VAL": {&dataset: {"TYPE": "ImageDataset", "URLS": [shard]}},
        });
        let model = json!({"TASK": "classify", "CLASSES": [class], "WEIGHTS": weights});
        let saved = (base.with("DATASETS", datasets))
            .and_then(|config| config.with("MODEL", model))
            .and_then(|config| config.with("MINE", json!({"NOTE": custom})))
            .unwrap()
            .to_yaml();
        let results = [
            Config::from_saved(&saved, "config.yaml", &[]),
            Config::from_yaml(&saved, &[]),
        ];
        for result in results {
            let config = result.unwrap_or_else(|error| panic!("{error}\n{:?}", (&class, &dataset)));
            let (train, val) = (&config.datasets.train[0], &config.datasets.val[0]);
            assert_eq!(config.model.classes, [class.as_str()]);
            assert_eq!(config.model.weights.as_ref(), Some(&weights));
            assert_eq!((&train.name, &val.name), (&dataset, &dataset));
            assert_eq!(train.img_dir.as_ref().unwrap().to_str(), Some(&*directory));
            assert_eq!(train.class_map.as_ref().unwrap().0, [(class.clone(), 0)]);
            assert_eq!(val.urls.as_ref().unwrap().0, [shard.as_str()]);
            assert_eq!(config.get("MINE.NOTE").unwrap(), Some(custom.clone()));
        }
    }
}

#[test]
fn an_untagged_saved_config_is_not_expanded_again() {
    let saved = "MODEL: {CLASSES: ['${price}', '${TRAIN.LR}'], WEIGHTS: '~'}";
    let config = Config::from_saved(saved, "config.yaml", &[]).unwrap();
    assert_eq!(config.model.classes, ["${price}", "${TRAIN.LR}"]);
    assert_eq!(config.model.weights.as_deref(), Some("~"));
}

#[test]
fn user_text_can_be_escaped() {
    let yaml = r"MODEL: {CLASSES: ['\${a}', !!str '${b}'], WEIGHTS: '\${c}/${TRAIN.BATCH_SIZE}'}";
    let config = load_yaml(yaml, &["GENERAL.RUN_NAME=!!str '~'"]);
    assert_eq!(config.model.classes, ["${a}", "${b}"]);
    assert_eq!(config.model.weights.as_deref(), Some("${c}/32"));
    assert_eq!(config.general.run_name, "~");
}

#[test]
fn an_override_reaches_a_dataset_whose_name_has_dots() {
    let yaml = "DATASETS: {TRAIN: {coco: {TYPE: Synthetic}, Coco.v1.2: {TYPE: Synthetic}}}";
    let config = load_yaml(yaml, &["DATASETS.TRAIN.coco.v1.2.WEIGHT=3"]);
    let entries = config.datasets.train.iter();
    let weights = Vec::from_iter(entries.map(|entry| (entry.name.as_str(), entry.weight)));
    assert_eq!(weights, [("coco", None), ("Coco.v1.2", Some(3.0))]);
}

#[test]
fn a_printed_name_may_have_a_no_break_space() {
    for name in ["\u{a0}a", "a=\u{a0}b", "a:\u{a0}b", "\u{a0}it's", "a\u{a0}"] {
        let entry = json!({"TYPE": "ImageFolder", "IMG_DIR": name, "CLASS_MAP": {name: 0}});
        let config = (load_yaml("", &[]).with("DATASETS.TRAIN", json!({name: entry})))
            .and_then(|config| config.with("MINE", json!([{name: [name]}])))
            .unwrap();
        assert_eq!(
            load_yaml(&config.to_template_yaml(), &[]),
            config,
            "{name:?}"
        );
    }
}
