//! Safe defaults: run and data identity, checkpoint integrity, validation and exit codes.

mod checkpoints;
mod copies;
mod data_identity;
mod exit_status;
mod locks;
mod released_formats;
mod run_identity;
mod validation;

use std::fs;

use image::{Rgb, RgbImage};

use crate::test_directory::{TestDirectory, VIT_BACKBONE, assert_exit_code};

/// Writes `image_count` images for each of the classes `blue` and `red`.
fn write_images(directory: &TestDirectory, root: &str, image_count: u8) {
    for (class, color) in [("blue", [20, 20, 200]), ("red", [200, 20, 20])] {
        let path = directory.get_path(&format!("{root}/{class}"));
        fs::create_dir_all(&path).unwrap();
        for index in 0..image_count {
            let image = RgbImage::from_pixel(16, 16, Rgb(color.map(|level: u8| level + index)));
            image.save(path.join(format!("{index:02}.png"))).unwrap();
        }
    }
}

/// A directory whose `tiny.yaml` trains a small classifier on the images in `train` and `val`.
fn create_classifier() -> TestDirectory {
    let directory = TestDirectory::new();
    write_images(&directory, "train", 8);
    write_images(&directory, "val", 8);
    let config = format!(
        "GENERAL: {{TOTAL_STEPS: 4, LOG_STEPS: 1, VAL_STEPS: 0, NUM_WORKERS: 1, ALLOW_CUDA: false}}\n\
         TRAIN: {{BATCH_SIZE: 4, LR: 3e-3}}\n\
         MODEL: {{TASK: classify, IMAGE_SIZE: 16, BACKBONE: {VIT_BACKBONE}}}\n\
         DATASETS:\n  \
           TRAIN: {{PRIMARY: {{TYPE: ImageFolder, IMG_DIR: train}}}}\n  \
           VAL: {{PRIMARY: {{TYPE: ImageFolder, IMG_DIR: val}}}}\n"
    );
    fs::write(directory.get_path("tiny.yaml"), config).unwrap();
    directory
}

#[track_caller]
fn run_shell(directory: &TestDirectory, script: &str) {
    assert_exit_code(
        0,
        directory
            .create_command("sh")
            .args(["-ec", script])
            .output(),
    );
}
