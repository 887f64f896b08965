//! A hub model's mean, standard deviation and head count, from a mock hub on localhost.

use std::collections::HashMap;
use std::fs;

use baton::config::Config;
use serde_json::json;

use super::*;
use crate::mock_hub::MockHub;

const PRETRAINED: &str = "MODEL.BACKBONE.PRETRAINED_WEIGHTS=hf://timm/mock";
const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const HUB_MEAN: [f64; 3] = [0.5, 0.25, 0.125];
const HUB_STD: [f64; 3] = [0.5, 0.75, 1.0];
const HUB_KEYS: &str =
    "MODEL.IMAGE_MEAN=[0.5,0.25,0.125] MODEL.IMAGE_STD=[0.5,0.75,1] MODEL.BACKBONE.NUM_HEADS=3";

fn create_timm_config(architecture: &str) -> Value {
    let arguments = json!({"depth": 1, "embed_dim": 48});
    json!({"architecture": architecture, "model_args": arguments, "pretrained_cfg": {"mean": HUB_MEAN, "std": HUB_STD}})
}

/// A project for `task`, and a hub whose `timm/mock` has weights for it and `timm_config`.
struct Fixture {
    directory: TestDirectory,
    hub: MockHub,
}

impl Fixture {
    fn new(task: &str, timm_config: Option<Value>) -> Self {
        let source = train_project(task);
        let weights = source.get_run("tiny").read_weights(1);
        let mut files = HashMap::from([("model.safetensors", weights)]);
        files.extend(timm_config.map(|config| ("config.json", config.to_string().into())));
        let hub = MockHub::start(files);
        let directory = create_project(task, "");
        Self { directory, hub }
    }

    /// Runs `baton ARGUMENTS` with an empty cache, and returns its stderr.
    #[track_caller]
    fn run_command(&self, is_online: bool, arguments: &str, exit_code: i32) -> String {
        let cache_directory = tempfile::tempdir().unwrap();
        let mut command = self.directory.create_baton_command(arguments);
        self.hub.connect(&mut command, cache_directory.path());
        command.env("HF_HUB_OFFLINE", if is_online { "0" } else { "1" });
        assert_exit_code(exit_code, command.output())
    }

    /// The mean, the standard deviation and the head count in the run's latest checkpoint.
    fn read_saved_keys(&self, name: &str) -> ([f64; 3], [f64; 3], usize) {
        let run = self.directory.get_run(name);
        let text =
            fs::read_to_string(run.get_checkpoint_path(run.find_latest_step(), "config.yaml"))
                .unwrap();
        let config = Config::from_saved(&text, "config.yaml", &[]).unwrap();
        (
            config.model.image_mean,
            config.model.image_std,
            config.vit().unwrap().architecture.head_count,
        )
    }
}

#[test]
fn a_printed_config_inherits_the_hub_keys() {
    let fixture = Fixture::new("classify", Some(create_timm_config("vit_tiny_patch16_224")));
    let directory = &fixture.directory;
    let mut command = directory.create_baton_command(&format!("config {PRETRAINED}"));
    let output = command.output().unwrap();
    assert!(output.status.success());
    fixture.run_command(true, &format!("{PRETRAINED} GENERAL.RUN_NAME=original"), 0);
    fs::write(directory.get_path("tiny.yaml"), output.stdout).unwrap();
    fixture.run_command(true, "", 0);
    assert_eq!(fixture.read_saved_keys("tiny"), (HUB_MEAN, HUB_STD, 3));
    assert!(
        directory.get_run("tiny").read_weights(1) == directory.get_run("original").read_weights(1)
    );
}

#[test]
fn hub_keys_take_effect_and_a_checkpoint_needs_no_network() {
    for task in TASKS {
        let fixture = Fixture::new(task, Some(create_timm_config("vit_tiny_patch16_224")));
        let directory = &fixture.directory;
        let stderr = fixture.run_command(false, PRETRAINED, 2);
        assert_contains(
            &stderr,
            &["config.json", "MODEL.IMAGE_MEAN", "HF_HUB_OFFLINE"],
        );

        fixture.run_command(true, PRETRAINED, 0);
        fixture.run_command(false, &format!("{PRETRAINED} GENERAL.TOTAL_STEPS=2"), 0);
        assert_eq!(fixture.read_saved_keys("tiny"), (HUB_MEAN, HUB_STD, 3));
        let explicit = format!("{PRETRAINED} {HUB_KEYS} GENERAL.RUN_NAME=explicit");
        fixture.run_command(true, &format!("{explicit} GENERAL.TOTAL_STEPS=2"), 0);
        assert!(
            directory.get_run("tiny").read_weights(2)
                == directory.get_run("explicit").read_weights(2)
        );

        let run_prediction = |is_online: bool, arguments: &str| {
            directory.remove_predictions();
            fixture.run_command(is_online, &format!("predict a.png {arguments}"), 0);
            directory.read_predictions()
        };
        assert_eq!(
            run_prediction(false, PRETRAINED),
            run_prediction(false, &explicit)
        );
        fixture.run_command(false, &format!("eval {PRETRAINED}"), 0);
        let weights = "--weights hf://timm/mock";
        assert_eq!(
            run_prediction(true, weights),
            run_prediction(true, &format!("{weights} {HUB_KEYS}"))
        );
        let contradiction = format!("predict a.png {weights} MODEL.BACKBONE.NUM_HEADS=12");
        assert_contains(
            &fixture.run_command(true, &contradiction, 2),
            &["NUM_HEADS", "is 12, but hf://timm/mock has 3"],
        );
    }
}

#[test]
fn explicit_keys_take_precedence_and_ranks_and_fine_tuning_inherit_the_others() {
    let mut timm_config = create_timm_config("vit_tiny_patch16_224");
    timm_config["model_args"]["num_heads"] = json!(4);
    let fixture = Fixture::new("classify", Some(timm_config));
    let arguments = format!("{PRETRAINED} MODEL.IMAGE_MEAN=[0.485,0.456,0.406]");
    fixture.run_command(true, &arguments, 0);
    assert_eq!(fixture.read_saved_keys("tiny"), (IMAGENET_MEAN, HUB_STD, 4));

    let two_ranks =
        "GENERAL.RUN_NAME=two-ranks GENERAL.NUM_GPUS=2 TRAIN.BATCH_SIZE=1 GENERAL.LOG_STEPS=1";
    fixture.run_command(true, &format!("{arguments} {two_ranks}"), 0);
    let [single, two_ranks] = ["tiny", "two-ranks"].map(|name| fixture.directory.get_run(name));
    two_ranks.assert_curve_close(&single, "val/loss", 1e-4);

    fixture.run_command(
        false,
        &format!("MODEL.WEIGHTS={CHECKPOINT} GENERAL.RUN_NAME=tuned"),
        0,
    );
    assert_eq!(
        fixture.read_saved_keys("tuned"),
        (IMAGENET_MEAN, HUB_STD, 4)
    );
}

#[test]
fn run_started_with_the_defaults_keeps_them_on_resume() {
    let fixture = Fixture::new("classify", Some(create_timm_config("vit_tiny_patch16_224")));
    // This saves the three keys as version 0.2.0 did for any pretrained weights.
    fixture.run_command(false, "", 0);
    let expected = fixture.read_saved_keys("tiny");
    assert_eq!((expected.0, expected.2), (IMAGENET_MEAN, 12));
    fixture.run_command(true, &format!("{PRETRAINED} GENERAL.TOTAL_STEPS=2"), 0);
    assert_eq!(fixture.directory.get_run("tiny").find_latest_step(), 2);
    assert_eq!(fixture.read_saved_keys("tiny"), expected);
}

#[test]
fn missing_config_gives_the_defaults_and_unknown_architecture_is_an_error() {
    let fixture = Fixture::new("classify", None);
    fixture.run_command(true, PRETRAINED, 0);
    assert_eq!(fixture.read_saved_keys("tiny").0, IMAGENET_MEAN);

    let fixture = Fixture::new("classify", Some(create_timm_config("vit_novel_patch16")));
    assert_contains(
        &fixture.run_command(true, PRETRAINED, 2),
        &["vit_novel_patch16", "not a supported"],
    );
}

#[test]
fn changing_one_key_leaves_the_others_unset() {
    let config = Config::from_yaml("MODEL: {IMAGE_SIZE: 64}", &[]).unwrap();
    let config = config.with("MODEL.IMAGE_STD", json!(HUB_STD)).unwrap();
    let keys = ["MODEL.IMAGE_SIZE", "MODEL.IMAGE_STD", "MODEL.IMAGE_MEAN"];
    assert_eq!(keys.map(|key| config.is_set(key)), [true, true, false]);
}
