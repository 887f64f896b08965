//! What valid input resolves to.

use std::path::Path;

use baton_config::{DatasetKind, Optimizer, ScaleUnit};
use serde_json::json;

use crate::load_yaml;

#[test]
fn defaults_are_upstreams() {
    let expected = json!({
        "GENERAL": {
            "RESUME": true, "TIME_TO_RUN": 3300.0, "VAL_STEPS": 100, "LOG_STEPS": 100,
            "CHECKPOINT_STEPS": 20000, "CHECKPOINT_DIR": "checkpoints", "SUMMARY_DIR": "tensorboard",
            "NUM_GPUS": 1, "NUM_WORKERS": 4, "MIXED_PRECISION": true, "ALLOW_CUDA": true,
            "PIN_MEMORY": true, "DISTRIBUTED": false, "LOCAL_RANK": 0, "USE_SYNCBN": false,
            "WORLD_SIZE": 1,
        },
        "TRAIN": {
            "NUM_EPOCHS": 100, "BATCH_SIZE": 32, "SHUFFLE": true, "WARMUP": false,
            "NORMALIZE_PER_IMAGE": false, "CLIP_GRAD": false, "CLIP_GRAD_VALUE": 1.0,
        },
        "MODEL": {"IMAGE_SIZE": 224},
        "EXTRA": {"FOCAL_LENGTH": 5000.0},
        "DATASETS.CONFIG": {
            "SCALE_FACTOR": 0.3, "ROT_FACTOR": 30.0, "TRANS_FACTOR": 0.02, "COLOR_SCALE": 0.2,
            "ROT_AUG_RATE": 0.6, "TRANS_AUG_RATE": 0.5, "DO_FLIP": true, "FLIP_AUG_RATE": 0.5,
            "EXTREME_CROP_AUG_RATE": 0.1,
        },
    });
    let config = load_yaml("", &[]);
    let mut count = 0;
    for (section, keys) in expected.as_object().unwrap() {
        for (name, value) in keys.as_object().unwrap() {
            let key = format!("{section}.{name}");
            assert_eq!(
                config.get::<serde_json::Value>(&key).unwrap().as_ref(),
                Some(value),
                "{key}"
            );
            count += 1;
        }
    }
    assert_eq!(count, 34);
    assert!(config.datasets.train.is_empty() && config.list_unread_keys().is_empty());
}

#[test]
fn values_are_read_in_common_notations() {
    let config = load_yaml(
        "\u{feff}general: {Total_Steps: 1_000_000, VAL_STEPS: 30.0, LOG_STEPS: '1e3', RESUME: no, RUN_NAME: 007}\r\n\
         TRAIN:\r\n  lr: 1e-5\r\n  WARMUP: TRUE\r\n  OPTIMIZER: SGD\r\n  LR_STEPS: (10, 20,)\r\n\
         SMPL: {MODEL_PATH: None}\r\nEXTRA:\r\n",
        &[],
    );
    let (general, train) = (&config.general, &config.train);
    assert_eq!(
        (general.total_steps, general.val_steps, general.log_steps),
        (Some(1_000_000), 30, 1000)
    );
    assert_eq!((general.resume, general.run_name.as_str()), (false, "007"));
    assert_eq!(
        (train.lr, train.warmup, train.optimizer),
        (1e-5, true, Optimizer::Sgd)
    );
    assert_eq!(train.lr_steps, [10, 20]);
    assert_eq!(config.smpl.model_path, None);
}

#[test]
fn overrides_take_both_forms_and_the_last_wins() {
    let config = load_yaml(
        "GENERAL: {TOTAL_STEPS: 5}",
        &[
            "TRAIN.LR=1",
            "train.lr",
            "2",
            "TRAIN.EMA 0.5",
            "GENERAL.TOTAL_STEPS=null",
            "MODEL.WEIGHTS",
            "lr=1 #2: x",
            "MODEL.IMAGE_STD=[1, 1, .5]",
            "+MY.KEY=3",
        ],
    );
    assert_eq!(
        (
            config.train.lr,
            config.train.ema,
            config.general.total_steps
        ),
        (2.0, 0.5, None)
    );
    assert_eq!(config.model.weights.as_deref(), Some("lr=1 #2: x"));
    assert_eq!(config.model.image_std, [1.0, 1.0, 0.5]);
    assert_eq!(config.list_unread_keys(), ["MY.KEY"]);
}

#[test]
fn datasets_keep_their_order_and_can_share_an_anchor() {
    let yaml = "
DATASETS:
  TRAIN:
    zoo: &zoo {TYPE: imagedataset, DATASET_FILE: a.npz, IMG_DIR: ~/img, KEYPOINT_LIST: [0]}
    3DPW: {SCALE_UNIT: spin, KEYPOINT_LIST: [0, 1], <<: *zoo}";
    let config = load_yaml(yaml, &["DATASETS.TRAIN.ZOO.WEIGHT=2"]);
    let [zoo, pw] = &config.datasets.train[..] else {
        panic!("{config:?}")
    };
    assert_eq!(
        (zoo.name.as_str(), zoo.weight, &zoo.keypoint_list),
        ("zoo", Some(2.0), &None)
    );
    assert_eq!(zoo.img_dir, Some(std::env::home_dir().unwrap().join("img")));
    assert_eq!(
        (pw.kind, pw.scale_unit, pw.weight),
        (DatasetKind::ImageDataset, ScaleUnit::Spin, None)
    );
    assert_eq!(pw.dataset_file.as_deref(), Some(Path::new("a.npz")));
    assert_eq!(pw.keypoint_list, Some(vec![0, 1]));

    let replaced = load_yaml(yaml, &["DATASETS.TRAIN={S: {TYPE: Synthetic}}"]);
    assert_eq!(
        replaced
            .datasets
            .train
            .iter()
            .map(|entry| &entry.name)
            .collect::<Vec<_>>(),
        ["S"]
    );
}

#[test]
fn both_sets_of_clipping_keys_take_effect() {
    let get_norm = |overrides: &[&str]| {
        load_yaml("TRAIN: {CLIP_GRAD_VALUE: 2}", overrides)
            .train
            .clip_norm()
    };
    assert_eq!(get_norm(&[]), None);
    assert_eq!(get_norm(&["TRAIN.CLIP_GRAD=on"]), Some(2.0));
    assert_eq!(get_norm(&["TRAIN.GRAD_CLIP_VAL=3"]), Some(3.0));
    assert_eq!(
        get_norm(&["TRAIN.GRAD_CLIP_VAL=3", "TRAIN.CLIP_GRAD=on"]),
        Some(3.0)
    );
}

#[test]
fn custom_keys_are_typed_on_demand_and_tracked() {
    #[derive(Debug, PartialEq, serde::Deserialize)]
    enum Mode {
        Fast,
    }
    #[derive(Debug, PartialEq, serde::Deserialize)]
    struct CustomSection {
        steps: u32,
        mode: Mode,
        sizes: Vec<f32>,
        note: Option<String>,
    }
    let config = load_yaml(
        "MY: {STEPS: 1e3, Mode: fast, SIZES: [1, 2.5]}\nMYSTERY: {LR: x}\nTRAIN: {MIXUP: yes}",
        &[],
    );
    assert_eq!(
        config.list_unread_keys(),
        [
            "MY.STEPS",
            "MY.Mode",
            "MY.SIZES",
            "MYSTERY.LR",
            "TRAIN.MIXUP"
        ]
    );
    let expected = CustomSection {
        steps: 1000,
        mode: Mode::Fast,
        sizes: vec![1.0, 2.5],
        note: None,
    };
    assert_eq!(config.clone().get("my").unwrap(), Some(expected));
    assert_eq!(config.get("train.mixup").unwrap(), Some(true));
    assert_eq!(config.get::<u8>("MY.MISSING").unwrap(), None);
    assert_eq!(config.list_unread_keys(), ["MYSTERY.LR"]);
    let error = config.get::<f64>("MYSTERY.LR").unwrap_err();
    assert_eq!((error.key(), error.line()), (Some("MYSTERY.LR"), Some(2)));
}

#[test]
fn changed_keys_of_other_tasks_are_listed() {
    for (task, expected) in [
        ("hmr", "CLASSIFY.MULTI_LABEL"),
        (
            "classify",
            "DATASETS.CONFIG.DO_FLIP DATASETS.CONFIG.ROT_FACTOR",
        ),
        ("detect", "CLASSIFY.MULTI_LABEL DATASETS.CONFIG.ROT_FACTOR"),
        ("custom", ""),
    ] {
        let text =
            "{CLASSIFY: {MULTI_LABEL: true}, DATASETS: {CONFIG: {DO_FLIP: false, ROT_FACTOR: 5}}}";
        let config = baton_config::Config::from_yaml(text, &[format!("MODEL.TASK={task}")]);
        let mut keys = config.unwrap().list_other_task_keys();
        keys.sort();
        assert_eq!(keys.join(" "), expected);
    }
}

#[test]
fn a_printed_config_leaves_inherited_keys_unset() {
    let keys = [
        "MODEL.IMAGE_MEAN",
        "MODEL.IMAGE_STD",
        "MODEL.BACKBONE.NUM_HEADS",
    ];
    for (overrides, expected) in [
        (&[][..], [false; 3]),
        (
            &["MODEL.IMAGE_STD=[0.229, 0.224, 0.225]"],
            [false, true, false],
        ),
        (
            &["MODEL.IMAGE_MEAN=[0, 0, 0]", "MODEL.BACKBONE.NUM_HEADS=8"],
            [true, false, true],
        ),
    ] {
        let config = load_yaml(
            "MODEL: {BACKBONE: {TYPE: vit}}\nMY: {LABEL: '007', SEED: 007}",
            overrides,
        );
        let printed = load_yaml(&config.to_template_yaml(), &[]);
        assert_eq!(keys.map(|key| printed.is_set(key)), expected);
        assert_eq!(printed.to_yaml(), config.to_yaml());
        let saved = load_yaml(&config.to_yaml(), &[]);
        assert!(saved.is_set(keys[0]) && saved.is_set(keys[1]));
    }
}
