//! A request takes effect or is an error.

use baton_config::{Config, Devices, Error, InputKind, Split};

use crate::files::{create_directory, load_from_directory};
use crate::{assert_error, load_yaml, to_strings};

fn check_requests(config: Config) -> Result<Config, Error> {
    config.check_declared_requests()?;
    config.check_custom_requests()?;
    Ok(config)
}

pub fn load_checked(yaml: &str, overrides: &str) -> Result<Config, Error> {
    let overrides = Vec::from_iter(overrides.split_whitespace());
    check_requests(Config::from_yaml(yaml, &to_strings(&overrides))?)
}

#[test]
fn a_request_without_effect_is_an_error_that_names_its_key() {
    const FLOW: &str = "MODEL: {FLOW: {}}";
    const DECODER: &str = "MODEL: {SMPL_HEAD: {}}";
    #[rustfmt::skip]
    let cases = [
        ("", "MINE.COLOR=red", "MINE.COLOR", "not one of Baton's keys"),
        ("paths: {root_dir: a}", "paths.root_dir=b", "paths.root_dir", "Remove the override"),
        ("", "trainer.strategy=fsdp", "trainer.strategy", "nothing reads"),
        ("", "tags=[a]", "tags", "nothing reads"),
        ("", "DATASETS.CONFIG.ALB_PROB=1", "DATASETS.CONFIG.ALB_PROB", "USE_ALB: true"),
        ("", "DATASETS.CONFIG.OCCLUSION_AUG_RATE=1", "DATASETS.CONFIG.OCCLUSION_AUG_RATE", "OCCLUDERS"),
        ("", "MODEL.TASK=detect DATASETS.CONFIG.ERASE_AUG_RATE=1", "DATASETS.CONFIG.ERASE_AUG_RATE", "MODEL.TASK: hmr"),
        ("", "DETECT.TOP_K=400", "DETECT.TOP_K", "MODEL.TASK: detect"),
        ("", "MODEL.TASK=classify DATASETS.CONFIG.DO_FLIP=false", "DATASETS.CONFIG.DO_FLIP", "CLASSIFY.FLIP_RATE"),
        ("", "MODEL.TASK=detect EXTRA.FOCAL_LENGTH=9", "EXTRA.FOCAL_LENGTH", "MODEL.TASK: hmr"),
        (FLOW, "MODEL.HEAD.DROPOUT=0", "MODEL.HEAD.DROPOUT", "regressor"),
        (DECODER, "MODEL.FLOW.NUM_LAYERS=2", "MODEL.FLOW.NUM_LAYERS", "neither MODEL.SMPL_HEAD"),
        ("", "MODEL.BACKBONE.DEPTH=2", "MODEL.BACKBONE.DEPTH", "TYPE: vit"),
        ("", "GENERAL.BEST_MODE=max", "GENERAL.BEST_MODE", "GENERAL.BEST_METRIC"),
        ("", "SMPL.DATA_DIR=data", "SMPL.DATA_DIR", "no path refers"),
        ("", "GENERAL.TOTAL_STEPS=5 TRAIN.NUM_EPOCHS=1", "TRAIN.NUM_EPOCHS", "TOTAL_STEPS: null"),
        ("", "GENERAL.TOTAL_STEPS=5 trainer.max_steps=6", "trainer.max_steps", "contradicts"),
        ("LOSS_WEIGHTS: {NORMALS: 0.5}", "", "LOSS_WEIGHTS.NORMALS", "'~LOSS_WEIGHTS.NORMALS'"),
        ("TRAIN: {MESH_LOSS_WEIGHT: 2}", "", "TRAIN.MESH_LOSS_WEIGHT", "no such loss term"),
        ("LOSS_WEIGHTS: {NLL: 0.001}", "", "LOSS_WEIGHTS.NLL", "MODEL.FLOW"),
        ("LOSS_WEIGHTS: {BETAS_EXP: 1}", "MODEL.FLOW={} TRAIN.NUM_TRAIN_SAMPLES=1", "LOSS_WEIGHTS.BETAS_EXP", "above 1"),
        ("LOSS_WEIGHTS: {BETAS_MODE: 1}", "MODEL.TASK=classify", "LOSS_WEIGHTS.BETAS", "MODEL.TASK: hmr"),
        ("DETECT: {LOC_WEIGHT: 2}", "", "DETECT.LOC_WEIGHT", "MODEL.TASK: detect"),
        ("TRAIN: {MOMENTUM: 0.9}", "", "TRAIN.MOMENTUM", "OPTIMIZER: sgd"),
        ("TRAIN: {OPTIMIZER: adamw, NESTEROV: true}", "", "TRAIN.NESTEROV", "OPTIMIZER: sgd"),
        ("TRAIN: {SCHEDULE: cosine, LR_STEPS: [5]}", "", "TRAIN.LR_STEPS", "SCHEDULE: step"),
        ("TRAIN: {WARMUP_STEPS: 500}", "", "TRAIN.WARMUP_STEPS", "WARMUP: true"),
        ("TRAIN: {CLIP_GRAD_VALUE: 2}", "", "TRAIN.CLIP_GRAD_VALUE", "CLIP_GRAD: true"),
        ("TRAIN: {GRAD_CLIP_VAL: 2}", "TRAIN.CLIP_GRAD=false", "TRAIN.CLIP_GRAD", "GRAD_CLIP_VAL: 0"),
        ("TRAIN: {OPTIMIZER: sgd, ADAM_BETAS: [0.9, 0.95]}", "", "TRAIN.ADAM_BETAS", "OPTIMIZER: adamw"),
        ("TRAIN: {MIN_LR: 1e-6}", "", "TRAIN.MIN_LR", "SCHEDULE: cosine or step"),
        ("MODEL: {BACKBONE: {FREEZE: true}}\nTRAIN: {LAYER_DECAY: 0.8}", "", "TRAIN.LAYER_DECAY", "FREEZE: false"),
        ("MODEL: {BACKBONE: {FREEZE: true}}", "MODEL.BACKBONE.FREEZE_STEPS=5", "MODEL.BACKBONE.FREEZE_STEPS", "FREEZE: false"),
        ("", "TRAIN.MAX_MEMORY_GB=4", "TRAIN.MAX_MEMORY_GB", "ACCUMULATE: auto"),
        ("DATASETS: {VAL: {A: {TYPE: Synthetic, LOSS_WEIGHT: 2}}}", "", "DATASETS.VAL.A.LOSS_WEIGHT", "DATASETS.TRAIN"),
        ("TRAIN: {AMSGRAD: true}", "", "TRAIN.AMSGRAD", "optimizer"),
        ("TRAIN: {DAMPENING: 0.1}", "", "TRAIN.DAMPENING", "optimizer"),
        ("SOLVER: {NAME: lamb}", "", "SOLVER.NAME", "optimizer"),
        ("TRAIN: {LOSS_REDUCTION: sum}", "", "TRAIN.LOSS_REDUCTION", "means"),
        ("ckpt_path: last.ckpt", "", "ckpt_path", "MODEL.WEIGHTS"),
        ("trainer: {precision: 64}", "", "trainer.precision", "Lightning"),
        ("trainer: {limit_train_batches: 0.1}", "", "trainer.limit_train_batches", "Lightning"),
    ];
    for (yaml, overrides, key, cause) in cases {
        assert_error(
            load_checked(yaml, overrides),
            &[&format!(": {key}: "), cause],
        );
        // A run that 0.2.0 started with such a key still opens.
        let config = load_yaml(yaml, &Vec::from_iter(overrides.split_whitespace()));
        check_requests(Config::from_saved(&config.to_yaml(), "config.yaml", &[]).unwrap()).unwrap();
    }
}

#[test]
fn aliases_of_optimizer_keys_take_effect() {
    let yaml = "TRAIN: {BETAS: [0.8, 0.95], EPS: 1e-6, SCHEDULE: cosine, ETA_MIN: 1e-7, LAYER_DECAY: 0.5}\n\
                MODEL: {BACKBONE: {LR_MULT: 0.1}}";
    let config = load_checked(yaml, "MODEL.BACKBONE.LAYER_DECAY=0.8").unwrap();
    let train = &config.train;
    assert_eq!((train.adam_betas, train.adam_epsilon), ([0.8, 0.95], 1e-6));
    let factors = [
        train.min_lr,
        train.backbone_lr_multiplier,
        train.layer_decay,
    ];
    assert_eq!(factors, [1e-7, 0.1, 0.8]);
    assert!(config.list_unread_keys().is_empty());
}

#[test]
fn keys_that_are_disabled_or_custom_are_accepted() {
    #[rustfmt::skip]
    let cases = [
        ("MINE: {LR: 1}\nTRAIN: {MIXUP: true}\nDETECT: {TOP_K: 5}", ""),
        ("LOSS_WEIGHTS: {NORMALS: 0, NLL: 0.0}", ""),
        ("LOSS_WEIGHTS: {NORMALS: 1, NLL: 1}", "~LOSS_WEIGHTS.NORMALS LOSS_WEIGHTS.NLL=0"),
        ("TRAIN: {WARMUP: false, WARMUP_STEPS: 9}", ""),
        ("TRAIN: {OPTIMIZER: sgd, MOMENTUM: 0.5}", "TRAIN.OPTIMIZER=adamw"),
        ("TRAIN: {NUM_EPOCHS: 5}", "GENERAL.TOTAL_STEPS=5"),
        ("ROOT: a\nSMPL: {DATA_DIR: '${ROOT}', MODEL_PATH: '${.DATA_DIR}/smpl'}", "ROOT=b"),
        ("SMPL: {MODEL_PATH: '${SMPL.DATA_DIR}/smpl'}", "SMPL.DATA_DIR=b"),
        ("MODEL: {TASK: custom}", "LOSS_WEIGHTS.NLL=1 DETECT.TOP_K=1"),
        ("trainer: {max_steps: -1, strategy: ddp, enable_progress_bar: true}", "exp_name=a"),
        ("", "task_name=x trainer.strategy=ddp"),
        ("", "trainer.strategy=ddp_find_unused_parameters_true"),
    ];
    for (yaml, overrides) in cases {
        load_checked(yaml, overrides).unwrap_or_else(|error| panic!("{error}"));
    }
}

#[test]
fn each_preset_and_its_printed_form_are_accepted() {
    let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/../../configs");
    let files = Vec::from_iter(std::fs::read_dir(directory).unwrap());
    assert!(files.len() >= 8);
    for file in files {
        let preset = check_requests(Config::load(&file.unwrap().path(), &[]).unwrap()).unwrap();
        assert_eq!(load_checked(&preset.to_yaml(), "").unwrap(), preset);
    }
}

#[test]
fn a_read_on_any_copy_satisfies_a_custom_request() {
    let config = load_yaml("LOSS_WEIGHTS: {MARGIN_TERM: 2}", &["MINE.SIZE=3"]);
    let copy = config.with("TRAIN.LR", 1.into()).unwrap();
    assert_eq!(copy.get("MINE.SIZE").unwrap(), Some(3));
    assert_error(check_requests(config.clone()), &["MARGIN_TERM"]);
    assert_eq!(copy.get("LOSS_WEIGHTS.MARGIN_TERM").unwrap(), Some(2));
    check_requests(config).unwrap();
}

#[test]
fn unsupported_models_are_reported_before_any_other_error() {
    #[rustfmt::skip]
    let cases = [
        ("exp_name: WiLoR\nMODEL: {MANO_HEAD: {}}", "WiLoR"),
        ("exp_name: wilor_v2\ndefaults: [missing]", "WiLoR"),
        ("TRAIN: {NUM_WORKERS: 2}\nMODEL: {DENOISING_MODEL: {POSE_DIM: 144}}", "ScoreHMR"),
        ("MODEL: {FLOW: {DIM: 144}}\nLOSS_WEIGHTS: {V2V_MODE: 0.5}", "EgoHMR"),
        ("SMAL: {MODEL_PATH: smal.pkl}", "AniMer"),
        ("GENERAL: {SEED: '${missing}'}\nMODEL: {SMPL_HEAD: {TYPE: token}}", "TokenHMR"),
        ("MODEL: {FACE_HEAD: {DEPTH: 2}}", "the head FACE_HEAD"),
    ];
    for (yaml, model) in cases {
        let expected = [&format!("asks for {model}"), "Baton does not have"];
        assert_error(load_checked(yaml, "exp_name=mine"), &expected);
    }
    load_yaml("exp_name: hamer_vs_wilor", &[]);
    load_yaml(
        "MODEL: {TASK: custom, DENOISING_MODEL: {POSE_DIM: 144}}",
        &[],
    );
    Config::from_saved("exp_name: 'WiLoR'", "config.yaml", &[]).unwrap();
}

#[test]
fn a_missing_hydra_file_is_an_error_unless_optional_or_removed() {
    let directory = create_directory(&[(
        "train.yaml",
        "defaults: [default.yaml, data: mix, optional local: mine]",
    )]);
    let load_file = |overrides| load_from_directory(&directory, "train.yaml", overrides);
    assert_error(
        load_file(&[]),
        &["train.yaml:1: defaults: `default.yaml`", "'~default.yaml'"],
    );
    assert_error(load_file(&["~default.yaml"]), &["`data/mix`", "'~data'"]);
    load_file(&["~default.yaml", "~data"]).unwrap();
}

#[test]
fn exp_name_names_the_run() {
    for (yaml, overrides, expected) in [
        ("exp_name: null", "", "run"),
        ("exp_name: 007", "", "007"),
        ("exp_name: first", "exp_name=second", "second"),
        ("exp_name: first", "GENERAL.RUN_NAME=second", "second"),
        ("exp_name: first\nGENERAL: {RUN_NAME: second}", "", "second"),
        ("GENERAL: {RUN_NAME: first}", "exp_name=second", "second"),
    ] {
        let config = load_checked(yaml, overrides).unwrap();
        assert_eq!(config.general.run_name, expected, "{yaml} {overrides}");
    }
}

#[test]
fn devices_determine_the_gpus_and_their_count() {
    let create_devices = |indices: &[usize]| Some(Devices::Indices(indices.into()));
    const PAIR: &str = "trainer: {devices: [2, 3]}";
    for (yaml, overrides, devices, gpu_count) in [
        (PAIR, "", create_devices(&[2, 3]), 2),
        (PAIR, "GENERAL.NUM_GPUS=1", create_devices(&[2]), 1),
        (PAIR, "trainer.devices=4", None, 4),
        (
            "GENERAL: {NUM_GPUS: 8}",
            "trainer.devices=3,1",
            create_devices(&[3, 1]),
            2,
        ),
        (
            "GENERAL: {NUM_GPUS: 8}",
            "trainer.devices=-1",
            Some(Devices::Auto),
            1,
        ),
        ("trainer: {devices: auto}", "", Some(Devices::Auto), 1),
        ("trainer: {devices: auto}", "GENERAL.NUM_GPUS=1", None, 1),
    ] {
        let config = load_checked(yaml, overrides).unwrap();
        let actual = (config.general.devices.clone(), config.general.num_gpus);
        assert_eq!(actual, (devices, gpu_count), "{yaml} {overrides}");
        assert_eq!(load_yaml(&config.to_yaml(), &[]), config);
    }
    assert_error(
        load_checked(PAIR, "GENERAL.NUM_GPUS=3"),
        &["lists 2 GPU(s)"],
    );
    assert_error(
        load_checked(PAIR, "GENERAL.LOCAL_RANK=2"),
        &["has no index"],
    );
    assert_error(load_checked("", "trainer.devices=[1,1]"), &["distinct"]);
}

#[test]
fn epochs_replace_the_steps_of_an_earlier_layer() {
    let directory = create_directory(&[
        (
            "steps.yaml",
            "GENERAL: {TOTAL_STEPS: 6}\ntrainer: {max_steps: '${GENERAL.TOTAL_STEPS}'}",
        ),
        (
            "lightning.yaml",
            "BASE: classify.yaml\ntrainer: {max_epochs: 2}",
        ),
        (
            "over_epochs.yaml",
            "BASE: long.yaml\ntrainer: {max_epochs: 2}",
        ),
        (
            "long.yaml",
            "TRAIN: {NUM_EPOCHS: 100}\nGENERAL: {TOTAL_STEPS: 6}",
        ),
        ("max_steps.yaml", "trainer: {max_steps: 6}"),
        ("mixed.yaml", "BASE: max_steps.yaml\nTRAIN: {NUM_EPOCHS: 2}"),
        (
            "unlimited.yaml",
            "BASE: classify.yaml\ntrainer: {max_epochs: -1}",
        ),
        ("epochs.yaml", "BASE: hmr.yaml\nTRAIN: {NUM_EPOCHS: 2}"),
    ]);
    for (file, overrides) in [
        ("steps.yaml", &["TRAIN.NUM_EPOCHS=2"][..]),
        ("steps.yaml", &["trainer.max_epochs=2"]),
        ("epochs.yaml", &[]),
        ("lightning.yaml", &[]),
        ("mixed.yaml", &[]),
        ("over_epochs.yaml", &[]),
    ] {
        let config =
            check_requests(load_from_directory(&directory, file, overrides).unwrap()).unwrap();
        assert_eq!(
            (config.general.total_steps, config.train.num_epochs),
            (None, 2)
        );
    }
    let unlimited = load_from_directory(&directory, "unlimited.yaml", &[]).unwrap();
    assert_eq!(unlimited.general.total_steps, Some(300));
}

#[test]
fn upstream_configs_get_the_behavior_of_upstreams_code() {
    const HMR2: &str =
        "MODEL: {SMPL_HEAD: {}}\nTRAIN: {LOSS_REDUCTION: mean, BATCH_SIZE: 16, GRAD_CLIP_VAL: 4}";
    let get_scales = |config: &Config| {
        (
            config.train.summed_batch_size.unwrap(),
            config.train.clip_norm(),
        )
    };
    let config = load_yaml(HMR2, &[]);
    assert_eq!(get_scales(&config), (16, Some(0.25)));
    assert_eq!(load_yaml(&config.to_yaml(), &[]), config);
    let accumulated = load_yaml(HMR2, &["TRAIN.BATCH_SIZE=8", "TRAIN.ACCUMULATE=2"]);
    assert_eq!(get_scales(&accumulated), (16, Some(0.25)));
    assert_eq!(
        get_scales(&load_yaml(HMR2, &["TRAIN.BATCH_SIZE=4"])),
        (16, Some(1.0))
    );
    let baton_config = load_yaml(&HMR2.replace("LOSS_REDUCTION: mean,", ""), &[]);
    assert_eq!(get_scales(&baton_config), (48, Some(0.25)));

    // As 0.2.0 saved it.
    let saved = Config::from_saved(HMR2, "config.yaml", &[]).unwrap();
    assert_eq!(get_scales(&saved), (48, Some(4.0)));
    let changes = Vec::from_iter(
        config
            .list_differences(&saved)
            .iter()
            .map(ToString::to_string),
    );
    for change in [
        "TRAIN.SUMMED_BATCH_SIZE: was 48, now 16",
        "TRAIN.CLIP_GRAD_VALUE: was 1.0, now 0.25",
    ] {
        assert!(changes.contains(&change.into()), "{changes:?}");
    }
    assert_eq!(config.list_resume_conflicts(&saved, false), []);

    const PROHMR: &str = "MODEL: {FLOW: {}, BACKBONE: {NUM_LAYERS: 34, OUT_CHANNELS: 512}}";
    let get_weights = |overrides| {
        load_yaml(PROHMR, overrides)
            .model
            .backbone
            .pretrained_weights
            .clone()
    };
    assert_eq!(get_weights(&[]).unwrap(), "hf://timm/resnet34.tv_in1k");
    assert_eq!(
        get_weights(&["MODEL.BACKBONE.PRETRAINED_WEIGHTS=null"]),
        None
    );
    assert_eq!(get_weights(&["~MODEL.BACKBONE.OUT_CHANNELS"]), None);
}

#[test]
fn validation_on_a_training_set_is_reported() {
    let yaml = "DATASETS: {TRAIN: {A: }, VAL: {A: , B: }, \
                REGISTRY: {A: {TYPE: ImageDataset, URLS: a.tar}, B: {TYPE: ImageDataset, URLS: b.tar}}}";
    let warnings = load_yaml(yaml, &[]).list_warnings();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].starts_with("DATASETS.VAL.A is a training set"));
}

#[test]
fn only_the_used_splits_must_resolve() {
    let directory = create_directory(&[
        (
            "no_registry.yaml",
            "DATASETS: {TRAIN: {A: }, VAL: {B: {TYPE: Synthetic}}, MOCAP: CMU}",
        ),
        (
            "lost_registry.yaml",
            "DATASETS: {REGISTRY: missing.yaml, TRAIN: {A: }, VAL: {B: }}",
        ),
        (
            "no_variable.yaml",
            "DATASETS: {TRAIN: {A: {TYPE: ImageDataset, URLS: $BATON_UNSET/a.tar}}, VAL: {B: {TYPE: Synthetic}}}",
        ),
    ]);
    for (file, has_validation) in [
        ("no_registry.yaml", true),
        ("lost_registry.yaml", false),
        ("no_variable.yaml", true),
    ] {
        let load_file = |splits: &[Split], overrides: &[&str]| {
            Config::load_for_splits(&directory.path().join(file), &to_strings(overrides), splits)
        };
        assert_error(load_file(&[Split::Train], &[]), &["DATASETS."]);
        let validation_count =
            load_file(&[Split::Val], &[]).map(|config| config.datasets.val.len());
        assert_eq!(validation_count.ok(), has_validation.then_some(1), "{file}");
        load_file(&[], &[]).unwrap();
        assert_error(load_file(&[], &["TRAIN.LR=fast"]), &["TRAIN.LR"]);
    }
}

#[test]
fn an_override_is_rejected_only_by_the_commands_that_ignore_it() {
    const FILE: &str = "MODEL: {BBOX_PADDING: 2}\nDATASETS: {EXIF_ORIENTATION: false}";
    for (argument, rejecting_kind) in [
        ("MODEL.BBOX_PADDING=3", Some(InputKind::Datasets)),
        (
            "DATASETS.EXIF_ORIENTATION=false",
            Some(InputKind::ImageFiles),
        ),
        ("DATASETS.EXIF_ORIENTATION=true", None),
        ("MODEL.BBOX_PADDING=null", None),
        ("TRAIN.LR=1", None),
    ] {
        let config = load_checked(FILE, argument).unwrap();
        for kind in [InputKind::Datasets, InputKind::ImageFiles] {
            let error = config.check_command_requests(kind).err();
            let key = argument
                .split('=')
                .next()
                .filter(|_| rejecting_kind == Some(kind));
            assert_eq!(
                error.as_ref().and_then(Error::key),
                key,
                "{argument} {kind:?}"
            );
        }
    }
}
