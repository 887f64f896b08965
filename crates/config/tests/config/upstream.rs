//! The keys of ProHMR, HMR 2.0 and HaMeR, and their config files from `BATON_DATA`.

use std::path::Path;

use baton_config::{Config, HeadKind, ImageLoader};

use crate::files::{create_directory, load_from_directory};
use crate::{assert_error, load_yaml, to_strings};

#[test]
fn the_head_is_selected_by_its_section() {
    let flow = "MODEL: {FLOW: {DIM: 144}}";
    assert!(matches!(
        load_yaml(flow, &[]).model.head_kind(),
        HeadKind::Flow(_)
    ));
    assert_eq!(load_yaml(flow, &["MODEL.FLOW=null"]), load_yaml("", &[]));
    let dumped = load_yaml(
        "MODEL: {FLOW: {DIM: 48}, SMPL_HEAD: {TRANSFORMER_DECODER: {depth: 2}}}",
        &[],
    );
    assert!(
        matches!(dumped.model.head_kind(), HeadKind::Decoder(head) if head.transformer_decoder.depth == 2)
    );
    assert!(
        !dumped
            .list_resume_conflicts(&load_yaml("", &[]), false)
            .is_empty()
    );

    let hand = load_yaml("MODEL: {MANO_HEAD: {}}", &[]);
    assert!(hand.is_hand() && !hand.datasets.config.do_flip && hand.extra.pelvis_ind == 0);
    assert_eq!(load_yaml(&hand.to_yaml(), &[]), hand);
}

#[test]
fn other_models_are_rejected_by_name() {
    for (argument, substring) in [
        ("MODEL.BACKBONE.TYPE=fcresnet", "lifting"),
        ("MODEL.FLOW.DIM=48", "no flow over keypoints"),
        ("MODEL.SMPL_HEAD.TYPE=hmr", "`transformer_decoder`"),
        ("MODEL.SMPL_HEAD.JOINT_REP=aa", "`6d`; found `aa`"),
        ("MODEL.MANO_HEAD.TRANSFORMER_DECODER.norm=ada", "`layer`"),
        ("MODEL={SMPL_HEAD: {}, MANO_HEAD: {}}", "set one of them"),
        ("DATASETS.DATASETS_AND_RATIOS=agora_coco", "CameraHMR"),
        ("SMPLX.MODEL_PATH=models", "SMPL.MODEL_PATH"),
        (
            "DATASETS.LOADER=opencv",
            "`general`, `pil`, `fast` or `accimage`",
        ),
    ] {
        assert_error(
            Config::from_yaml("", &to_strings(&[argument])),
            &[substring],
        );
    }
    assert_eq!(
        load_yaml("DATASETS: {LOADER: PIL}", &[]).datasets.loader,
        ImageLoader::General
    );
}

#[test]
fn the_last_alias_of_a_loss_weight_takes_precedence() {
    let get_pose_weight = |overrides| {
        load_yaml("LOSS_WEIGHTS: {BODY_POSE_MODE: 1}", overrides)
            .loss_weights
            .body_pose
    };
    assert_eq!(get_pose_weight(&[]), 1.0);
    assert_eq!(get_pose_weight(&["LOSS_WEIGHTS.BODY_POSE=2"]), 2.0);
    assert_eq!(
        get_pose_weight(&["LOSS_WEIGHTS.BODY_POSE=2", "LOSS_WEIGHTS.HAND_POSE=3"]),
        3.0
    );
}

#[test]
fn class_directory_names_are_case_sensitive() {
    let yaml =
        "DATASETS: {TRAIN: {A: {TYPE: ImageFolder, IMG_DIR: a, class_map: {Cat: 1, cat: 0}}}}";
    let config = load_yaml(yaml, &["DATASETS.TRAIN.A.CLASS_MAP.CAT=2"]);
    for config in [
        &load_yaml(&config.to_yaml(), &[]),
        &config.with("TRAIN.LR", 1.into()).unwrap(),
    ] {
        let map = config.datasets.train[0].class_map.as_ref().unwrap();
        assert_eq!(
            map.0,
            [("Cat".into(), 1), ("cat".into(), 0), ("CAT".into(), 2)]
        );
    }
}

#[test]
fn a_dump_finds_its_registry_and_lists_no_ignored_key() {
    let dump = "train: true\nseed: null\nlocal: {}\nextras: {print_config: true}\ntrainer: {devices: 8}\n\
                TRAIN: {LOSS_REDUCTION: mean, MINE: 1}\nMANO: {GENDER: neutral}\nDATASETS: {TRAIN: {A: }, MOCAP: CMU}";
    let directory = create_directory(&[
        ("model_config.yaml", dump),
        ("datasets.yaml", "CMU: {DATASET_FILE: other.npz}"),
        (
            "dataset_config.yaml",
            "A: {TYPE: ImageDataset, URLS: a.tar, epoch_size: 5}\nCMU: {DATASET_FILE: cmu.npz}",
        ),
    ]);
    let config = load_from_directory(&directory, "model_config.yaml", &[]).unwrap();
    assert_eq!(config.datasets.mocap, Some("cmu.npz".into()));
    assert_eq!(config.list_unread_keys(), ["TRAIN.MINE"]);
    assert_eq!(load_yaml(&config.to_yaml(), &[]), config);
}

#[test]
fn an_intentionally_set_ignored_key_is_listed() {
    let yaml = "TEST: {BATCH_SIZE: 4}\nMODEL: {BACKBONE: {DROPOUT: 0.5}}\ntask_name: train";
    let config = load_yaml(yaml, &["tags=second"]);
    let expected = ["TEST.BATCH_SIZE", "MODEL.BACKBONE.DROPOUT", "tags"];
    assert_eq!(config.list_unread_keys(), expected);
    assert_eq!(
        config
            .with("TRAIN.LR", 1.into())
            .unwrap()
            .list_unread_keys()
            .len(),
        3
    );
}

/// Each preset has the model, the losses and the data of its upstream config.
#[test]
#[ignore = "needs upstream's config files in $BATON_DATA/configs"]
fn presets_agree_with_upstream_configs_in_external_data() {
    let data = std::env::var_os("BATON_DATA").expect("BATON_DATA is set");
    let get_config_path = |name| Path::new(&data).join("configs").join(name);
    for (preset, file, registry) in [
        ("prohmr.yaml", "prohmr.yaml", "prohmr_datasets.yaml"),
        (
            "hmr2.yaml",
            "hmr2_dumped_model_config.yaml",
            "4dhumans_datasets_tar.yaml",
        ),
        (
            "hamer.yaml",
            "hamer_vit_transformer.yaml",
            "prohmr_datasets.yaml",
        ),
    ] {
        let mut overrides = vec![format!(
            "DATASETS.REGISTRY={}",
            get_config_path(registry).display()
        )];
        // The experiment's base file is not among the data.
        overrides.extend((preset == "hamer.yaml").then(|| "~default.yaml".into()));
        let upstream = Config::load(&get_config_path(file), &overrides).unwrap();
        upstream.check_declared_requests().unwrap();
        upstream.check_custom_requests().unwrap();
        let builtin =
            Config::load(Path::new(preset), &to_strings(&["SMPL.DATA_DIR=data"])).unwrap();
        assert_eq!(upstream.list_unread_keys(), [""; 0], "{file}");
        assert_eq!(
            (&builtin.loss_weights, &builtin.train),
            (&upstream.loss_weights, &upstream.train)
        );
        let mut conflicts = builtin.list_resume_conflicts(&upstream, false);
        // HaMeR's file specifies no paths and no data, and one range of shards is misspelled upstream.
        let expected_conflicts: &[_] = if builtin.is_hand() {
            &["MANO", "DATASETS"]
        } else {
            &["TRANS_AUG_RATE", "MPI-INF-TRAIN-PRUNED"]
        };
        conflicts.retain(|conflict| {
            !expected_conflicts
                .iter()
                .any(|substring| conflict.key.contains(substring))
        });
        assert_eq!(conflicts, [], "{preset}");
    }
}
