//! `predict`, `export` and `preview` on every task, and pretrained weights.

mod architecture;
mod boxes;
mod crops;
mod hub;
mod inputs;
mod outputs;
mod table;
mod thresholds;

use std::fs;

use image::{Rgb, RgbImage};
use serde_json::Value;

use crate::test_directory::{TestDirectory, assert_contains, assert_exit_code};

const TASKS: [&str; 3] = ["hmr", "classify", "detect"];
const CHECKPOINT: &str = "checkpoints/tiny/step-00000001";

/// A directory whose `tiny.yaml` is a small ViT for `task`, with `model_keys` added to `MODEL`.
fn create_project(task: &str, model_keys: &str) -> TestDirectory {
    let directory = TestDirectory::new();
    let config = format!(
        "GENERAL: {{TOTAL_STEPS: 1, VAL_STEPS: 0, NUM_WORKERS: 1, ALLOW_CUDA: false, MIXED_PRECISION: false}}
TRAIN: {{BATCH_SIZE: 2}}
EXTRA: {{NUM_LOG_IMAGES: 0}}
MODEL: {{TASK: {task}, IMAGE_SIZE: 32, BACKBONE: {{TYPE: vit, DEPTH: 1, EMBED_DIM: 48}}, {model_keys}}}
DATASETS:
  TRAIN: {{SYNTH: {{TYPE: Synthetic, NUM_SAMPLES: 8}}}}
  VAL: {{SYNTH: {{TYPE: Synthetic, NUM_SAMPLES: 2}}}}
"
    );
    fs::write(directory.get_path("tiny.yaml"), config).unwrap();
    write_image(&directory, "a.png", 0);
    directory
}

fn train_project(task: &str) -> TestDirectory {
    let directory = create_project(task, "");
    directory.assert_command("", 0, &[]);
    directory
}

/// Writes a PNG of 64 x 48 random pixels, whatever the extension of `name`.
fn write_image(directory: &TestDirectory, name: impl AsRef<std::path::Path>, seed: u64) {
    let (path, mut rng) = (
        directory.get_path("").join(name),
        fastrand::Rng::with_seed(seed),
    );
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    RgbImage::from_fn(64, 48, |_, _| Rgb([(); 3].map(|()| rng.u8(..))))
        .save_with_format(path, image::ImageFormat::Png)
        .unwrap();
}

/// The first line that `predict ARGUMENTS` writes.
#[track_caller]
fn run_predict(directory: &TestDirectory, arguments: &str) -> Value {
    directory.assert_command(&format!("predict {arguments}"), 0, &[]);
    directory.read_predictions().remove(0)
}

/// Copies the checkpoint's weights to `name`, with `value` in each tensor whose name has `prefix`.
fn write_filled_weights(directory: &TestDirectory, name: &str, prefix: &str, value: f32) {
    let mut bytes = directory.get_run("tiny").read_weights(1);
    for range in crate::run_files::find_tensor_ranges(&bytes, prefix) {
        bytes[range].as_chunks_mut().0.fill(value.to_le_bytes());
    }
    fs::write(directory.get_path(name), bytes).unwrap();
}
