//! Tests the task through the `Task` trait. `scripts/tests/test_classify.py` compares it with PyTorch.

mod image_folder;
mod image_list;
mod metrics;
mod transform;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use baton_config::{Config, Size, Split};
use baton_data::{Dataset, SampleId};
use baton_models::ParameterLayout;
use baton_trainer::Task;
use burn::tensor::Device;
use image::{ImageFormat, Rgb, RgbImage};

const FIRST_SAMPLE: SampleId = SampleId { part: 0, index: 0 };

/// A temporary directory. In configs, `@` is replaced by its path.
struct TestDirectory(tempfile::TempDir);

impl TestDirectory {
    /// Creates a PNG image for each of `names`, whose gray level is its index.
    fn with_images(names: &[&str]) -> Self {
        let directory = Self(tempfile::tempdir().unwrap());
        for (name, level) in names.iter().zip(0..) {
            let path = directory.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            let image = RgbImage::from_pixel(9, 7, Rgb([level; 3]));
            image.save_with_format(path, ImageFormat::Png).unwrap();
        }
        directory
    }

    fn join(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn build_task(&self, yaml: &str, overrides: &str) -> Result<Box<dyn Task>> {
        let arguments = format!("MODEL.TASK=classify MODEL.BACKBONE.NUM_LAYERS=18 {overrides}");
        let expand_path = |text: &str| text.replace('@', self.0.path().to_str().unwrap());
        let overrides = Vec::from_iter(arguments.split_whitespace().map(expand_path));
        let config = Config::from_yaml(&expand_path(yaml), &overrides)?;
        baton_classify::build(
            &config,
            ParameterLayout::default().builder(),
            &Device::flex(),
        )
    }

    /// Checks that building the task or opening its data fails with all of `expected_substrings`.
    #[track_caller]
    fn assert_rejected(&self, yaml: &str, overrides: &str, expected_substrings: &[&str]) {
        let open_datasets = || {
            let task = self.build_task(yaml, overrides)?;
            task.data(Split::Train).and(task.data(Split::Val))
        };
        let error = format!("{:#}", open_datasets().err().expect("an error"));
        for substring in expected_substrings {
            assert!(
                error.contains(substring),
                "{substring:?} is not in: {error}"
            );
        }
    }
}

fn open_dataset(task: &dyn Task, split: Split) -> Arc<dyn Dataset> {
    task.data(split).unwrap().unwrap()
}

/// Each sample's gray level, and its classes.
fn load_samples(task: &dyn Task, split: Split) -> Vec<(u8, Vec<usize>)> {
    let (data, size) = (open_dataset(task, split), Size::square(8));
    let load_sample = |index| {
        let (mut pixels, mut row) = (vec![0; size.byte_count()], vec![7.0; data.label_len()]);
        data.load(
            SampleId { part: 0, index },
            None,
            size,
            &mut pixels,
            &mut row,
        )
        .unwrap();
        (
            pixels[0],
            (0..row.len()).filter(|&class| row[class] != 0.0).collect(),
        )
    };
    (0..data.parts()[0].len).map(load_sample).collect()
}

/// Samples with one class each.
fn to_single_label_samples(pairs: &[(u8, usize)]) -> Vec<(u8, Vec<usize>)> {
    pairs
        .iter()
        .map(|&(level, class)| (level, vec![class]))
        .collect()
}
