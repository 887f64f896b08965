//! An invalid custom task causes an error, not a panic.

use std::sync::Arc;

use baton::anyhow::Result;
use baton::burn::tensor::Tensor;
use baton::config::{Config, Size, Split};
use baton::data::{Dataset, Part, SampleId, random::Rng};
use baton::models::{Linear, Pass};
use baton::trainer::{Output, Task, TaskFactory, Term};
use baton_trainer::{Failure, ProcessContext, tools, train};

use crate::test_directory::{TestDirectory, assert_contains};

/// Blank images.
struct BlankDataset {
    parts: Vec<Part>,
    label_len: usize,
}

impl Dataset for BlankDataset {
    fn parts(&self) -> &[Part] {
        &self.parts
    }

    fn label_len(&self) -> usize {
        self.label_len
    }

    fn load(
        &self,
        _: SampleId,
        _: Option<&mut Rng>,
        _: Size,
        _: &mut [u8],
        _: &mut [f32],
    ) -> Result<()> {
        Ok(())
    }

    fn describe(&self, id: SampleId) -> String {
        id.index.to_string()
    }
}

/// Has no validation data, and returns the batch mean instead of per-sample losses.
struct InvalidTask {
    config: Config,
    label_len: usize,
}

impl Task for InvalidTask {
    fn data(&self, split: Split) -> Result<Option<Arc<dyn Dataset>>> {
        let parts = self
            .config
            .datasets
            .of(split)
            .iter()
            .map(|entry| Part::of(entry, 9));
        Ok((split == Split::Train).then(|| {
            Arc::new(BlankDataset {
                parts: parts.collect(),
                label_len: self.label_len,
            }) as _
        }))
    }

    fn terms(&self) -> Vec<Term> {
        vec![Term::new("error", 1.0)]
    }

    fn forward(&self, _: &Pass, _: Tensor<4>, labels: Tensor<2>) -> Output {
        labels.mean_dim(0).into()
    }
}

#[test]
fn zero_label_len_and_missing_split_are_reported() {
    let directory = TestDirectory::new();
    let config = Config::load(&directory.get_path("tiny.yaml"), &[]).unwrap();
    for (split, expected_message) in [
        (Split::Train, "label_len() returned 0"),
        (
            Split::Val,
            "DATASETS.VAL is empty; expected at least one dataset",
        ),
    ] {
        let result = tools::preview(
            &config,
            &|config, _, _| {
                Ok(Box::new(InvalidTask {
                    config: config.clone(),
                    label_len: 0,
                }))
            },
            split,
            1,
            &directory.get_path("a.png"),
        );
        assert_contains(&result.unwrap_err().to_string(), &[expected_message]);
    }
}

#[test]
fn wrong_loss_shape_is_rejected() {
    let directory = TestDirectory::new();
    let overrides = ["CHECKPOINT_DIR", "SUMMARY_DIR"]
        .map(|key| format!("GENERAL.{key}={}", directory.get_path(key).display()));
    let config = Config::load(&directory.get_path("tiny.yaml"), &overrides).unwrap();
    let build: TaskFactory = &|config, builder, _| {
        Linear::new(builder, 1, 1);
        Ok(Box::new(InvalidTask {
            config: config.clone(),
            label_len: 1,
        }))
    };
    let Err(Failure::Training(error)) = train(&config, &ProcessContext::single_process(), build)
    else {
        panic!("expected a training error");
    };
    assert_contains(&error.to_string(), &["shape [1, 1]", "expected [2, 1]"]);
}
