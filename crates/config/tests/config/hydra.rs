//! Hydra's `defaults` and `${...}`, and Lightning's `trainer`.

use baton_config::{Config, HalfType};

use crate::files::{create_directory, load_from_directory};
use crate::{assert_error, load_yaml, to_strings};

#[test]
fn a_project_is_composed_from_its_groups() {
    let directory = create_directory(&[
        (
            "configs_hydra/train.yaml",
            "defaults: [_self_, data: mix.yaml, trainer: ddp, hydra: default, experiment: null, optional local: mine]\n\
             TRAIN: {LR: 1, EMA: 0.5}",
        ),
        (
            "configs_hydra/data/mix.yaml",
            "\u{feff}# @package _global_\r\ndefaults: [/filters: low]\r\nDATASETS: {TRAIN: {A: {WEIGHT: 1}}}",
        ),
        (
            "configs_hydra/filters/low.yaml",
            "# @package DATASETS\nFILTER_NUM_KP: 9",
        ),
        (
            "configs_hydra/trainer/ddp.yaml",
            "defaults: [base]\ndevices: 8",
        ),
        ("configs_hydra/trainer/gpu.yaml", "defaults: [base]"),
        (
            "configs_hydra/trainer/base.yaml",
            "devices: 2\nprecision: 32",
        ),
        (
            "configs_hydra/experiment/vit.yaml",
            "# @package _global_\nTRAIN: {LR: 2}\nDATASETS: {TRAIN: {B: {WEIGHT: 1}}}",
        ),
        (
            "configs/datasets_tar.yaml",
            "A: {TYPE: Synthetic}\nB: {TYPE: Synthetic}",
        ),
        ("loop.yaml", "defaults: [loop]"),
    ]);
    let load_project =
        |overrides| load_from_directory(&directory, "configs_hydra/train.yaml", overrides);
    let default = load_project(&[]).unwrap();
    assert_eq!(
        (
            default.train.lr,
            default.general.num_gpus,
            default.datasets.filter_num_kp
        ),
        (1.0, 8, 9)
    );
    assert!(!default.general.mixed_precision && default.list_unread_keys().is_empty());

    let selected = load_project(&["experiment=vit", "trainer=gpu"]).unwrap();
    assert_eq!(
        (
            selected.train.lr,
            selected.train.ema,
            selected.general.num_gpus
        ),
        (2.0, 0.5, 2)
    );
    assert_eq!(selected.datasets.train.len(), 2);
    let warnings = selected.with("TRAIN.LR", 3.into()).unwrap().list_warnings();
    assert!(warnings[0].contains("datasets_tar.yaml"));

    assert_error(
        load_project(&["experiment=vti"]),
        &["`experiment/vti` is not in the config's directory"],
    );
    assert_error(
        load_from_directory(&directory, "loop.yaml", &[]),
        &["cycle"],
    );
}

#[test]
fn references_follow_overrides() {
    let yaml = "
SMPL:
  DATA_DIR: ${oc.env:CARGO_PKG_NAME}/data
  MODEL_PATH: ${SMPL.DATA_DIR}/smpl
  MEAN_PARAMS: ${oc.env:BATON_UNSET,${.MODEL_PATH}}/mean.npz
MODEL: {IMAGE_STD: '${MODEL.IMAGE_MEAN}'}
GENERAL: {LOG_STEPS: '${GENERAL.VAL_STEPS}'}
DATASETS: {VAL: {A: {TYPE: ImageDataset, URLS: ['${CARGO_PKG_NAME}/{0..3}.tar', $CARGO_PKG_NAME.tar]}}}
paths: {out: '${hydra:runtime.output_dir}', loop: '${paths.loop}'}";
    let config = load_yaml(yaml, &[]);
    assert_eq!(
        config.smpl.mean_params,
        Some("baton-config/data/smpl/mean.npz".into())
    );
    assert_eq!(
        (config.model.image_std, config.general.log_steps),
        (config.model.image_mean, 100)
    );
    let urls = config.datasets.val[0].urls.as_ref().unwrap();
    assert_eq!(urls.0, ["baton-config/{0..3}.tar", "baton-config.tar"]);
    assert_eq!(load_yaml(&config.to_yaml(), &[]), config);
    assert_eq!(
        load_yaml(yaml, &["SMPL.DATA_DIR=x"]).smpl.model_path,
        Some("x/smpl".into())
    );

    for (argument, substring) in [
        (
            "SMPL.DATA_DIR=${oc.env:BATON_UNSET}",
            "<yaml>:4: SMPL.MODEL_PATH: the environment variable `BATON_UNSET`",
        ),
        ("MODEL.WEIGHTS=${paths.out}", "only Hydra"),
        ("MODEL.WEIGHTS=${paths.loop}", "cycle"),
        (
            "MODEL.WEIGHTS=${paths.missing}",
            "refers to an undefined key",
        ),
        ("MODEL.WEIGHTS=${paths", "never closed"),
        (
            "DATASETS.VAL.A.URLS=$BATON_UNSET/a.tar",
            "`BATON_UNSET` is not set",
        ),
    ] {
        assert_error(
            Config::from_yaml(yaml, &to_strings(&[argument])),
            &[substring],
        );
    }
    let doubling: String = (1..30)
        .map(|i| format!("K{i}: ${{K{0}}}${{K{0}}}\n", i - 1))
        .collect();
    assert_error(
        Config::from_yaml(&format!("K0: x\n{doubling}"), &[]),
        &["references expand"],
    );
}

#[test]
fn lightnings_settings_are_applied() {
    let yaml = "
GENERAL: {TOTAL_STEPS: 50}
trainer:
  {accelerator: cpu, devices: [0, 2], num_nodes: 3, sync_batchnorm: true, precision: bf16-mixed, max_steps: 7,
   log_every_n_steps: '${GENERAL.TOTAL_STEPS}', val_check_interval: 0.25, limit_val_batches: 2,
   accumulate_grad_batches: 4, gradient_clip_val: 0.5, strategy: ddp}";
    let config = load_yaml(yaml, &[]);
    let (general, train) = (&config.general, &config.train);
    assert_eq!(
        (general.num_gpus, general.world_size, general.half_type),
        (2, 6, HalfType::Bf16)
    );
    assert!(!general.allow_cuda && general.use_syncbn && general.mixed_precision);
    assert_eq!(
        (general.total_steps, general.log_steps, general.val_batches),
        (Some(50), 50, Some(2))
    );
    assert_eq!(
        (train.accumulate.batch_count(), train.clip_norm()),
        (4, Some(0.5))
    );
    assert_eq!(config.list_unread_keys(), ["trainer.val_check_interval"]);
    assert_eq!(
        config.list_warnings(),
        ["<yaml>:4: trainer.max_steps is ignored in favor of the value at <yaml>:2."]
    );
    assert_eq!(load_yaml(&config.to_yaml(), &[]), config);

    let get_steps = |overrides| load_yaml(yaml, overrides).general.total_steps;
    assert_eq!(get_steps(&["trainer.max_steps=8"]), Some(8));
    assert_eq!(
        get_steps(&["GENERAL.TOTAL_STEPS=9", "trainer.max_steps=8"]),
        Some(9)
    );
    assert_eq!(
        load_yaml(yaml, &["TRAIN.CLIP_GRAD=false"])
            .train
            .clip_norm(),
        None
    );
}

#[test]
fn references_resolve_aliases_and_referenced_sections() {
    let config = load_yaml(
        "
MINE: {LR: 0.5}
ROOT: /data
TRAIN: ${MINE}
LOSS_WEIGHTS: {BETAS_MODE: 3, BETAS_EXP: '${.BETAS_MODE}', NLL: '${TRAIN.LR}'}
DATASETS:
  VAL: {A: }
  REGISTRY: {A: {TYPE: ImageDataset, URLS: ['${CARGO_PKG_NAME}.tar']}}
  MOCAP: ${ROOT}/cmu.npz
LONELY: 1
ECHO: ${LONELY}",
        &[],
    );
    let weights = &config.loss_weights;
    assert_eq!((weights.betas_exp, weights.nll), (3.0, 0.5));
    let urls = config.datasets.val[0].urls.as_ref().unwrap();
    assert_eq!(urls.0, ["baton-config.tar"]);
    assert_eq!(config.list_unread_keys(), ["LONELY", "ECHO"]);

    let referenced = load_yaml("MINE: {HAND_POSE: 2}\nLOSS_WEIGHTS: ${MINE}", &[]);
    assert_eq!(referenced.loss_weights.body_pose, 2.0);
}

#[test]
fn lightnings_other_notations_are_accepted() {
    let config = load_yaml(
        "trainer: {devices: '0,2,3', max_steps: 1.0e+6, max_epochs: 5}",
        &[],
    );
    assert_eq!(
        (config.general.num_gpus, config.general.total_steps),
        (3, Some(1_000_000))
    );
    let error = config.check_declared_requests().unwrap_err();
    assert_eq!(error.key(), Some("TRAIN.NUM_EPOCHS"));
    let config = load_yaml("", &["trainer.devices=1,", "trainer.limit_val_batches=1.0"]);
    assert_eq!(
        (config.general.num_gpus, config.general.val_batches),
        (1, None)
    );
    assert_eq!(config.list_unread_keys(), [""; 0]);
}
