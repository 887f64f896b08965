//! Every command rejects a config key that has no effect, and requires only the datasets
//! that it uses.

use std::fs;
use std::sync::Arc;

use baton::anyhow::Result;
use baton::burn::tensor::Tensor;
use baton::config::{Config, Size, Split};
use baton::data::{Dataset, Part, SampleId, random::Rng};
use baton::models::{Linear, Pass};
use baton::trainer::{Output, Sample, Task, TaskFactory, Term};
use baton_trainer::tools;

use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

const COMMANDS: [&str; 10] = [
    "",
    "config",
    "slurm",
    "check",
    "preview",
    "pack",
    "eval",
    "predict image.png",
    "export",
    "bench step",
];

fn create_directory_with_image() -> TestDirectory {
    let directory = TestDirectory::new();
    let image = baton::image::RgbImage::new(40, 40);
    image.save(directory.get_path("image.png")).unwrap();
    directory
}

fn edit_config(directory: &TestDirectory, edit: impl Fn(String) -> String) {
    fs::write(
        directory.get_path("tiny.yaml"),
        edit(directory.read_text("tiny.yaml")),
    )
    .unwrap();
}

#[test]
fn every_command_rejects_ineffective_keys() {
    for (appended_text, overrides, expected) in [
        ("", "CUSTOM.COLOR=red", "CUSTOM.COLOR: nothing reads"),
        ("", "DETECT.TOP_K=5", "DETECT.TOP_K: nothing reads"),
        (
            "",
            "MODEL.TASK=classify MODEL.HEAD.DROPOUT=0",
            "MODEL.HEAD.DROPOUT: nothing reads",
        ),
        (
            "",
            "MODEL.TASK=detect TRAIN.MOMENTUM=0.5",
            "TRAIN.MOMENTUM: nothing reads",
        ),
        (
            "LOSS_WEIGHTS: {NORMALS: 1}",
            "",
            "tiny.yaml:9: LOSS_WEIGHTS.NORMALS",
        ),
        ("exp_name: WiLoR", "", "asks for WiLoR"),
        ("defaults: [missing]", "", "`missing` is not in the config"),
    ] {
        let directory = create_directory_with_image();
        edit_config(&directory, |text| text + appended_text);
        for command in COMMANDS {
            directory.assert_command(&format!("{command} {overrides}"), 2, &[expected]);
        }
        assert_eq!(fs::read_dir(directory.get_path("")).unwrap().count(), 2);
    }
}

#[test]
fn a_command_rejects_the_overrides_that_it_does_not_apply() {
    let directory = create_directory_with_image();
    let training_overrides = "GENERAL.TOTAL_STEPS=1 TRAIN.LR=0.01 DATASETS.EXIF_ORIENTATION=false";
    directory.run_training("tiny", training_overrides);
    directory.assert_command(&format!("eval {training_overrides}"), 0, &[]);
    let expected = ["DATASETS.EXIF_ORIENTATION: nothing reads"];
    directory.assert_command(
        &format!("predict image.png {training_overrides}"),
        2,
        &expected,
    );
    for command in COMMANDS {
        let arguments = format!("{command} MODEL.BBOX_PADDING=3");
        match ["config", "predict image.png", "export"].contains(&command) {
            true => directory.assert_command(&arguments, 0, &[]),
            false => {
                directory.assert_command(&arguments, 2, &["MODEL.BBOX_PADDING: nothing reads"])
            }
        };
    }
}

#[test]
fn commands_need_only_the_datasets_that_they_open() {
    let directory = create_directory_with_image();
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    edit_config(&directory, |text| {
        text.replace("SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 64}", "STUDIO: {}")
    });
    directory.assert_command("", 2, &["DATASETS.TRAIN.STUDIO"]);
    for command in ["eval", "preview --val"] {
        directory.assert_command(command, 0, &[]);
    }
    edit_config(&directory, |text| {
        text.replace("SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 5}", "STUDIO: {}")
    });
    directory.assert_command("eval", 2, &["DATASETS.VAL.STUDIO"]);
    for command in ["predict image.png", "export"] {
        directory.assert_command(command, 0, &[]);
    }
}

#[test]
fn each_exp_name_has_a_separate_run() {
    let directory = TestDirectory::new();
    // 0.2.0 named this run after the file.
    edit_config(&directory, |text| text + "exp_name: first");
    directory.run_training("tiny", "GENERAL.TOTAL_STEPS=1");
    directory.assert_command("GENERAL.TOTAL_STEPS=2", 0, &["resuming from 1"]);
    assert!(!directory.get_path("checkpoints/first").exists());

    let output = directory.assert_command(
        "exp_name=second GENERAL.TOTAL_STEPS=1 trainer.devices=[2,3]",
        0,
        &["ranks: 2"],
    );
    assert!(!output.contains("resuming"), "{output}");
    assert!(
        directory
            .get_path("checkpoints/second/step-00000001")
            .exists()
    );
}

#[test]
fn listed_gpus_must_exist() {
    let directory = TestDirectory::new();
    let allow_gpu = "GENERAL.ALLOW_CUDA=true GENERAL.BACKEND=auto";
    let mut command = directory.create_baton_command(&format!("{allow_gpu} trainer.devices=[2]"));
    command
        .env("CUDA_VISIBLE_DEVICES", "")
        .env("VK_DRIVER_FILES", "/nonexistent")
        .env_remove("BATON_HOST_EXECUTOR");
    assert_contains(
        &assert_exit_code(2, command.output()),
        &["GENERAL.DEVICES lists GPUs", "no GPU is usable"],
    );
    directory.assert_command(
        &format!("slurm {allow_gpu} trainer.devices=[2,3]"),
        2,
        &["from 0"],
    );
    directory.assert_command(
        &format!("slurm {allow_gpu} trainer.devices=auto"),
        2,
        &["--gpus"],
    );
    directory.assert_command(
        &format!("slurm --gpus 4 {allow_gpu} trainer.devices=auto"),
        0,
        &[],
    );
    directory.assert_command(
        "trainer.devices=auto GENERAL.TOTAL_STEPS=1",
        0,
        &["ranks: 1"],
    );
}

/// A task and its dataset, which read the key `READ.<method>` in each method.
#[derive(Clone)]
struct LazyReader {
    config: Config,
    parts: Vec<Part>,
}

impl LazyReader {
    fn read_key(&self, method: &str) {
        self.config.get::<u8>(&format!("READ.{method}")).unwrap();
    }
}

impl Dataset for LazyReader {
    fn parts(&self) -> &[Part] {
        &self.parts
    }

    fn label_len(&self) -> usize {
        1
    }

    fn load(
        &self,
        _: SampleId,
        augment: Option<&mut Rng>,
        _: Size,
        _: &mut [u8],
        _: &mut [f32],
    ) -> Result<()> {
        if augment.is_some() {
            self.read_key("augment");
        }
        Ok(())
    }

    fn describe(&self, id: SampleId) -> String {
        id.index.to_string()
    }
}

impl Task for LazyReader {
    fn data(&self, _: Split) -> Result<Option<Arc<dyn Dataset>>> {
        self.read_key("data");
        Ok(Some(Arc::new(self.clone())))
    }

    fn terms(&self) -> Vec<Term> {
        self.read_key("terms");
        vec![Term::new("error", 1.0)]
    }

    fn forward(&self, _: &Pass, _: Tensor<4>, labels: Tensor<2>) -> Output {
        self.read_key("forward");
        labels.into()
    }

    fn measure(&self, _: Sample) -> Vec<f32> {
        self.read_key("measure");
        Vec::new()
    }

    fn infer(&self, _: &Pass, _: Tensor<4>) -> Vec<baton::trainer::Named> {
        self.read_key("infer");
        Vec::new()
    }
}

#[test]
fn custom_task_may_read_an_override_in_any_method() {
    let build: TaskFactory = &|config, builder, _| {
        Linear::new(builder, 1, 1);
        let parts = vec![Part::of(&config.datasets.train[0], 4)];
        Ok(Box::new(LazyReader {
            config: config.clone(),
            parts,
        }))
    };
    let directory = TestDirectory::new();
    let check_override = |method: &str| {
        let overrides = ["MODEL.TASK=custom".into(), format!("READ.{method}=1")];
        tools::check_task_requests(
            &Config::load(&directory.get_path("tiny.yaml"), &overrides)?,
            build,
        )
    };
    for method in ["terms", "data", "augment", "forward", "measure", "infer"] {
        check_override(method).unwrap();
    }
    assert_contains(
        &check_override("never").unwrap_err().to_string(),
        &["READ.never: nothing reads"],
    );
}
