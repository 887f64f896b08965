//! Lookup, formats, bases and the registry.

use std::fs;
use std::path::Path;

use baton_config::{Config, Error};
use tempfile::TempDir;

use crate::{assert_error, load_yaml, to_strings};

pub fn create_directory(files: &[(&str, &str)]) -> TempDir {
    let directory = TempDir::new().unwrap();
    for (name, text) in files {
        let path = directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    directory
}

pub fn load_from_directory(
    directory: &TempDir,
    name: &str,
    overrides: &[&str],
) -> Result<Config, Error> {
    Config::load(&directory.path().join(name), &to_strings(overrides))
}

#[test]
fn every_shipped_config_is_built_in() {
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/presets")).unwrap() {
        let file = file.unwrap();
        let name = file.file_name().into_string().unwrap();
        if name.ends_with(".yaml") {
            let preset = Config::load(Path::new(&name), &[]).expect("it is valid");
            assert_eq!(preset.source(), format!("built-in {name}"));
            assert_eq!(preset, Config::load(&file.path(), &[]).unwrap());
            assert_eq!(preset.list_unread_keys(), [""; 0]);
        }
    }
    assert_error(
        Config::load(Path::new("missing.yaml"), &[]),
        &["missing.yaml", "`hmr.yaml`"],
    );
}

#[test]
fn toml_means_the_same_as_yaml() {
    let toml = "\u{feff}[train]\r\nlr = 1e-3\r\nlr_steps = [1_000, 0x1000]\r\n\
                [datasets.train]\r\nZ = { type = 'Synthetic' }\r\nA.type = 'Synthetic'\r\n";
    let yaml = "TRAIN: {LR: 0.001, LR_STEPS: [1000, 4096]}\nDATASETS: {TRAIN: {Z: {TYPE: Synthetic}, A: {TYPE: Synthetic}}}";
    let directory = create_directory(&[
        ("run.toml", toml),
        ("bad.toml", "[train]\n\nlr = 'fast'"),
        ("twice.toml", "a = 1\na = 2"),
    ]);
    assert_eq!(
        load_from_directory(&directory, "run.toml", &[]).unwrap(),
        load_yaml(yaml, &[])
    );
    assert_error(
        load_from_directory(&directory, "bad.toml", &[]),
        &["bad.toml:3: TRAIN.LR"],
    );
    assert_error(
        load_from_directory(&directory, "twice.toml", &[]),
        &["twice.toml:2", "`a`", "duplicate"],
    );
}

#[test]
fn a_file_is_merged_over_its_base() {
    let base = "TRAIN: {LR: 1, EMA: 0.5}\nEXTRA: {PELVIS_IND: 8}\nGENERAL: {TOTAL_STEPS: 9}\n\
                DATASETS: {TRAIN: {A: {TYPE: Synthetic}}, VAL: {V: {TYPE: Synthetic}}}";
    let directory = create_directory(&[
        ("base.yaml", base),
        (
            "middle.toml",
            "base = 'base.yaml'\ntrain.lr = 2\ngeneral.total_steps = 'none'",
        ),
        (
            "top.yaml",
            "BASE: middle.toml\nEXTRA:\nDATASETS: {TRAIN: {B: {TYPE: Synthetic}}}",
        ),
    ]);
    let config = load_from_directory(&directory, "top.yaml", &[]).unwrap();
    assert_eq!(
        (config.train.lr, config.train.ema, config.extra.pelvis_ind),
        (2.0, 0.5, 8)
    );
    assert_eq!(
        (config.general.run_name.as_str(), config.general.total_steps),
        ("top", None)
    );
    let entries = config.datasets.train.iter().chain(&config.datasets.val);
    assert_eq!(
        entries.map(|entry| &entry.name).collect::<Vec<_>>(),
        ["B", "V"]
    );
    drop(directory);
    assert_eq!(load_yaml(&config.to_yaml(), &[]), config);
}

#[test]
fn a_file_can_build_on_the_preset_of_the_same_name() {
    let directory = create_directory(&[("hmr.yaml", "BASE: hmr.yaml\nTRAIN: {LR: 7}")]);
    let preset = Config::load(Path::new("hmr.yaml"), &to_strings(&["TRAIN.LR=7"])).unwrap();
    assert_eq!(
        load_from_directory(&directory, "hmr.yaml", &[]).unwrap(),
        preset
    );
}

#[test]
fn invalid_bases_are_reported() {
    let directory = create_directory(&[
        ("a.yaml", "BASE: b.yaml"),
        ("b.yaml", "BASE: ./a.yaml"),
        ("missing-base.yaml", "\nBASE: missing.yaml"),
        ("child.yaml", "BASE: wrong.yaml\nTRAIN: {EMA: 0}"),
        ("wrong.yaml", "TRAIN:\n  LR: fast"),
    ]);
    assert_error(
        load_from_directory(&directory, "a.yaml", &[]),
        &["b.yaml:1: BASE", "cycle"],
    );
    assert_error(
        load_from_directory(&directory, "missing-base.yaml", &[]),
        &["missing-base.yaml:2: BASE", "missing.yaml"],
    );
    assert_error(
        load_from_directory(&directory, "child.yaml", &[]),
        &["wrong.yaml:2: TRAIN.LR"],
    );

    fs::write(directory.path().join("0.yaml"), "").unwrap();
    for i in 1..=17 {
        fs::write(
            directory.path().join(format!("{i}.yaml")),
            format!("BASE: {}.yaml", i - 1),
        )
        .unwrap();
    }
    assert!(load_from_directory(&directory, "16.yaml", &[]).is_ok());
    assert_error(
        load_from_directory(&directory, "17.yaml", &[]),
        &["more than 16 bases"],
    );
}

#[test]
fn the_registry_fills_in_datasets() {
    let registry = "COCO-VAL: {TYPE: ImageDataset, DATASET_FILE: v.npz, IMG_DIR: old, USE_HIPS: true}\n\
                    VIEWS: {TYPE: BatchedImageDataset}";
    let run = "DATASETS:\n  TRAIN:\n    coco-val: {WEIGHT: 2, IMG_DIR: new}\n  VAL:\n    COCO-VAL:";
    let directory = create_directory(&[("registry.yaml", registry), ("run.yaml", run)]);
    let registry = format!(
        "DATASETS.REGISTRY={}",
        directory.path().join("registry.yaml").display()
    );
    let load_with = |argument| load_from_directory(&directory, "run.yaml", &[&registry, argument]);

    assert_error(
        load_with("DATASETS.VAL.COCO-VAK.WEIGHT=1"),
        &["did you mean `COCO-VAL`"],
    );
    assert_error(
        load_with("DATASETS.VAL.VIEWS.WEIGHT=1"),
        &["registry.yaml:2: DATASETS.VAL.VIEWS.TYPE"],
    );
    assert_error(
        load_with("DATASETS.REGISTRY=missing.yaml"),
        &["missing.yaml", "working directory"],
    );

    let config = load_with("DATASETS.VAL.OWN.TYPE=Synthetic").unwrap();
    let (train, val) = (&config.datasets.train[0], &config.datasets.val[0]);
    assert_eq!((train.name.as_str(), train.weight), ("coco-val", Some(2.0)));
    assert_eq!(
        (&train.dataset_file, &train.img_dir),
        (&Some("v.npz".into()), &Some("new".into()))
    );
    assert_eq!(val.img_dir, Some("old".into()));
    drop(directory);
    assert_eq!(load_yaml(&config.to_yaml(), &[]), config);
}
