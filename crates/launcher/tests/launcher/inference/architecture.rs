//! A backbone whose architecture comes from the `config.json` beside its pretrained weights.

use baton::config::Config;
use serde_json::json;

use super::*;

const PRETRAINED: &str = "MODEL.BACKBONE.PRETRAINED_WEIGHTS=dinov2";
const DINOV2_KEYS: &str = "MODEL.BACKBONE.TYPE=vit MODEL.BACKBONE.DEPTH=2 MODEL.BACKBONE.EMBED_DIM=24 \
    MODEL.BACKBONE.NUM_HEADS=3 MODEL.BACKBONE.PATCH_SIZE=14 MODEL.BACKBONE.LAYER_SCALE=true \
    MODEL.BACKBONE.NUM_REGISTERS=4";

fn write_timm_config(directory: &TestDirectory, name: &str, architecture: &str) {
    let config = json!({
        "architecture": architecture,
        "model_args": {"depth": 2, "embed_dim": 24, "num_heads": 3},
        "pretrained_cfg": {"mean": [0.5, 0.25, 0.125], "std": [0.5, 0.75, 1.0]},
    });
    fs::create_dir_all(directory.get_path(name)).unwrap();
    let path = directory.get_path(name).join("config.json");
    fs::write(path, config.to_string()).unwrap();
}

/// A project for `task` whose config has no backbone key, and a DINOv2 model in `dinov2/`.
fn create_dinov2_project(task: &str) -> TestDirectory {
    let directory = create_project(task, "");
    let config = directory.read_text("tiny.yaml").replace(
        "IMAGE_SIZE: 32, BACKBONE: {TYPE: vit, DEPTH: 1, EMBED_DIM: 48}",
        "IMAGE_SIZE: 42",
    );
    fs::write(directory.get_path("tiny.yaml"), config).unwrap();
    // The high rate moves the layer scales far from their initial 1e-5.
    let arguments = format!("{DINOV2_KEYS} TRAIN.LR=0.1");
    let weights = directory.run_training("source", &arguments).read_weights(1);
    write_timm_config(&directory, "dinov2", "vit_small_patch14_reg4_dinov2");
    fs::write(directory.get_path("dinov2/model.safetensors"), weights).unwrap();
    directory
}

#[test]
fn naming_the_model_is_enough_in_every_task_and_a_checkpoint_does_not_need_it() {
    for task in TASKS {
        let directory = create_dinov2_project(task);
        let arguments = format!("{PRETRAINED} MODEL.BACKBONE.DROP_PATH_RATE=0.5");
        let two_steps = format!("{arguments} GENERAL.TOTAL_STEPS=2");
        directory.assert_command(&format!("check {arguments}"), 0, &[]);
        let uninterrupted = directory.run_training("uninterrupted", &two_steps);
        directory.assert_command(&arguments, 0, &[]);
        fs::remove_dir_all(directory.get_path("dinov2")).unwrap();
        directory.assert_command(&two_steps, 0, &[]);
        let run = directory.get_run("tiny");
        assert!(run.read_weights(2) == uninterrupted.read_weights(2));

        let text = String::from_utf8(run.read_checkpoint_file(2, "config.yaml")).unwrap();
        let saved = Config::from_saved(&text, "config.yaml", &[]).unwrap();
        let vit = saved.vit().unwrap().architecture;
        assert_eq!(
            (vit.depth, vit.width, vit.head_count, vit.patch_size),
            (2, 24, 3, 14)
        );
        assert_eq!((vit.has_layer_scale, vit.register_count), (true, 4));
        assert_eq!(saved.model.image_mean, [0.5, 0.25, 0.125]);
        for command in ["eval", "predict a.png", "export --out model.onnx"] {
            directory.assert_command(&format!("{command} {arguments}"), 0, &[]);
        }
    }
}

#[test]
fn two_ranks_agree_with_one_and_a_printed_config_trains_alike() {
    let directory = create_dinov2_project("classify");
    let arguments = format!(
        "{PRETRAINED} MODEL.BACKBONE.DROP_PATH_RATE=0.5 GENERAL.TOTAL_STEPS=3 GENERAL.LOG_STEPS=1 TRAIN.LR=0.01"
    );
    let single = directory.run_training("single", &arguments);
    let two_ranks = format!("{arguments} GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=1");
    let two_ranks = directory.run_training("two-ranks", &two_ranks);
    for tag in ["train/loss", "val/loss"] {
        two_ranks.assert_curve_close(&single, tag, 1e-4);
    }

    let mut command = directory.create_baton_command(&format!("config {arguments}"));
    let printed_config = command.output().unwrap().stdout;
    fs::write(directory.get_path("tiny.yaml"), printed_config).unwrap();
    assert!(directory.run_training("printed", "").read_weights(3) == single.read_weights(3));
}

#[test]
fn contradictions_and_unsupported_architectures_are_errors() {
    let directory = create_dinov2_project("classify");
    for (key, expected) in [
        ("TYPE=resnet", "is \"resnet\", but dinov2 has \"vit\""),
        ("DEPTH=3", "is 3, but dinov2 has 2"),
        ("NUM_HEADS=2", "is 2, but dinov2 has 3"),
        ("PATCH_SIZE=16", "is 16, but dinov2 has 14"),
        ("LAYER_SCALE=false", "is false, but dinov2 has true"),
        ("NUM_REGISTERS=0", "is 0, but dinov2 has 4"),
        ("NUM_LAYERS=18", "nothing reads this key"),
        ("FORM=hmr2", "no register tokens"),
    ] {
        let arguments = format!("{PRETRAINED} MODEL.BACKBONE.{key}");
        let name = key.split('=').next().unwrap();
        directory.assert_command(&arguments, 2, &[name, expected]);
    }
    directory.assert_command(
        &format!("{PRETRAINED} MODEL.BACKBONE.TYPE=vit MODEL.BACKBONE.VARIANT=base"),
        2,
        &["VARIANT", "2 blocks of width 24"],
    );
    directory.assert_command(
        &format!("{PRETRAINED} MODEL.IMAGE_SIZE=32"),
        2,
        &["MODEL.IMAGE_SIZE", "a multiple of 14"],
    );

    let other = "MODEL.BACKBONE.PRETRAINED_WEIGHTS=other";
    for architecture in ["convnext_tiny", "resnet50d", "vit_base_patch16_clip_224"] {
        write_timm_config(&directory, "other", architecture);
        directory.assert_command(other, 2, &["other is not a supported", architecture]);
    }
    directory.assert_command(PRETRAINED, 0, &[]);
    write_timm_config(&directory, "other", "vit_small_patch14_dinov2");
    directory.assert_command(
        &format!("{other} GENERAL.TOTAL_STEPS=2"),
        2,
        &["another architecture", "GENERAL.RUN_NAME", "NUM_REGISTERS"],
    );
}

#[test]
fn dinov2_keys_change_the_model() {
    let directory = create_project("classify", "");
    let train_head_weights = |name: &str, key: &str| {
        let run = directory.run_training(name, &format!("MODEL.BACKBONE.{key}"));
        run.read_tensors(1, "model.safetensors", "head.weight")
    };
    let plain = train_head_weights("plain", "LAYER_SCALE=false");
    for (name, key) in [
        ("scaled", "LAYER_SCALE=true"),
        ("registers", "NUM_REGISTERS=2"),
        ("epsilon", "NORM_EPSILON=0.1"),
    ] {
        assert_ne!(train_head_weights(name, key), plain, "{key}");
    }
}
