//! A temporary directory with a small config, and assertions on commands that run in it.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

use crate::run_files::RunFiles;

pub const BATON: &str = env!("CARGO_BIN_EXE_baton");

/// The default backbone. Its checkpoints are under 1 MB; ResNet-18's are 135 MB.
pub const VIT_BACKBONE: &str = "{TYPE: vit, DEPTH: 1, EMBED_DIM: 16, NUM_HEADS: 2, PATCH_SIZE: 8}";

const CONFIG_TEMPLATE: &str = "
GENERAL: {TOTAL_STEPS: 4, LOG_STEPS: 1, VAL_STEPS: 0, CHECKPOINT_STEPS: 0, NUM_WORKERS: 1, ALLOW_CUDA: false, BACKEND: $BACKEND}
TRAIN: {BATCH_SIZE: 2}
MODEL: {IMAGE_SIZE: 32, BACKBONE: $BACKBONE, HEAD: {HIDDEN_FEATURES: 16}}
EXTRA: {NUM_LOG_IMAGES: 0}
DATASETS:
  TRAIN: {SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 64}}
  VAL: {SYNTH: {TYPE: Synthetic, NUM_SAMPLES: 5}}
";

pub struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    /// Creates a directory whose `tiny.yaml` trains HMR on [`VIT_BACKBONE`].
    pub fn new() -> Self {
        Self::with_backbone(VIT_BACKBONE)
    }

    /// Like [`Self::new`] with ResNet-18, for tests that need convolutions or batch norm.
    pub fn with_resnet() -> Self {
        Self::with_backbone("{NUM_LAYERS: 18}")
    }

    /// `GENERAL.BACKEND` is the value of `BATON_BACKEND`, by default `cpu`.
    fn with_backbone(backbone: &str) -> Self {
        let backend = std::env::var("BATON_BACKEND").unwrap_or_else(|_| "cpu".into());
        let directory = Self(tempfile::tempdir().unwrap());
        let config = CONFIG_TEMPLATE
            .replace("$BACKEND", &backend)
            .replace("$BACKBONE", backbone);
        fs::write(directory.get_path("tiny.yaml"), config).unwrap();
        directory
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The contents of the file `name`; empty if it does not exist.
    pub fn read_text(&self, name: &str) -> String {
        fs::read_to_string(self.get_path(name)).unwrap_or_default()
    }

    /// A command for `program` in this directory, with piped output, no Slurm variables and no access
    /// to the model hub.
    pub fn create_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.0)
            .env("HF_HUB_OFFLINE", "1")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        for name in [
            "SLURM_JOB_ID",
            "SLURM_JOB_END_TIME",
            "SLURM_ARRAY_JOB_ID",
            "SLURM_ARRAY_TASK_ID",
            "SLURM_RESTART_COUNT",
            "SLURM_STEP_NUM_TASKS",
            "SLURM_JOB_GPUS",
            "SLURM_STEP_GPUS",
            "SLURM_GPUS_ON_NODE",
        ] {
            command.env_remove(name);
        }
        command
    }

    /// `baton ARGUMENTS --config tiny.yaml`.
    pub fn create_baton_command(&self, arguments: &str) -> Command {
        let mut command = self.create_command(BATON);
        command
            .args(arguments.split_whitespace())
            .args(["--config", "tiny.yaml"]);
        command
    }

    /// The files of the run `name`. The default run name is `tiny`.
    pub fn get_run(&self, name: &str) -> RunFiles {
        RunFiles {
            checkpoint_directory: self.get_path("checkpoints").join(name),
            log_directory: self.get_path("tensorboard").join(name),
        }
    }

    /// Trains the run `name` to completion.
    #[track_caller]
    pub fn run_training(&self, name: &str, arguments: &str) -> RunFiles {
        assert_exit_code(
            0,
            self.create_baton_command(&format!("{arguments} GENERAL.RUN_NAME={name}"))
                .output(),
        );
        self.get_run(name)
    }

    /// Runs `baton ARGUMENTS --config tiny.yaml`, asserts its exit code and that stderr contains
    /// all `expected_substrings`, and returns stderr.
    #[track_caller]
    pub fn assert_command(
        &self,
        arguments: &str,
        exit_code: i32,
        expected_substrings: &[&str],
    ) -> String {
        let stderr = assert_exit_code(exit_code, self.create_baton_command(arguments).output());
        assert_contains(&stderr, expected_substrings);
        stderr
    }

    /// Like [`Self::assert_command`], for `arguments` that include `--config`.
    #[track_caller]
    pub fn assert_command_line(
        &self,
        arguments: &str,
        exit_code: i32,
        expected_substrings: &[&str],
    ) {
        let output = self
            .create_command(BATON)
            .args(arguments.split_whitespace())
            .output();
        assert_contains(&assert_exit_code(exit_code, output), expected_substrings);
    }

    /// Runs `baton eval --json ARGUMENTS`, and parses its output.
    #[track_caller]
    pub fn run_eval(&self, arguments: &str) -> Value {
        let output = self
            .create_baton_command(&format!("eval --json {arguments}"))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Deletes the default output directory of `baton predict`, which rejects another run's outputs.
    pub fn remove_predictions(&self) {
        let _ = fs::remove_dir_all(self.get_path("predictions"));
    }

    /// Parses the lines that `baton predict` wrote to its default output directory.
    pub fn read_predictions(&self) -> Vec<Value> {
        let text = self.read_text("predictions/predictions.jsonl");
        let parse_line = |line| serde_json::from_str(line).unwrap();
        text.lines().map(parse_line).collect()
    }
}

#[track_caller]
pub fn assert_contains(text: &str, expected_substrings: &[&str]) {
    for expected_substring in expected_substrings {
        assert!(
            text.contains(expected_substring),
            "{expected_substring:?} is not in:\n{text}"
        );
    }
}

/// Asserts the exit code of `output`, and returns its stderr.
#[track_caller]
pub fn assert_exit_code(exit_code: i32, output: std::io::Result<Output>) -> String {
    let output = output.unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(exit_code), "{stderr}");
    stderr
}
