//! Opens a task's datasets, and loaders for them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::{Config, General, Split};
use baton_data::{BatchRequest, Dataset, Loader, LoaderOptions};

use crate::Task;

/// The datasets of `split`, if it has any.
pub fn open_dataset(task: &dyn Task, split: Split) -> Result<Option<Arc<dyn Dataset>>> {
    let dataset = task.data(split)?;
    ensure!(
        dataset
            .as_ref()
            .is_none_or(|dataset| dataset.label_len() > 0),
        "DATASETS.{split}: Dataset::label_len() returned 0, expected at least 1. For unlabeled data, return 1 and write a dummy value"
    );
    Ok(dataset)
}

/// [`open_dataset`], for a command that cannot work without that split.
pub fn open_required_dataset(
    config: &Config,
    task: &dyn Task,
    split: Split,
) -> Result<Arc<dyn Dataset>> {
    open_dataset(task, split)?.with_context(|| {
        format!(
            "{}: DATASETS.{split} is empty; expected at least one dataset. `SYNTH: {{TYPE: Synthetic}}` needs no files",
            config.source()
        )
    })
}

pub fn create_loader(
    general: &General,
    dataset: &Arc<dyn Dataset>,
    requests: impl IntoIterator<Item = BatchRequest, IntoIter: Send + 'static>,
) -> Loader {
    let options = LoaderOptions {
        worker_count: general.num_workers,
        prefetch_batch_count: general.prefetch_factor,
    };
    Loader::new(dataset.clone(), requests.into_iter(), options)
}
