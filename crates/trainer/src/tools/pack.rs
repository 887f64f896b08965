//! `baton pack`: writes each dataset as a few large files.

use std::io::Write;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use baton_config::Config;

use super::{create_directory, create_progress_bar, open_all_datasets, print_line};
use crate::model::{Model, TaskFactory};

/// Packs the datasets of both splits into `output_directory`, from their source files.
pub fn pack(
    config: &Config,
    task_factory: TaskFactory,
    output_directory: &Path,
    writer: &mut dyn Write,
) -> Result<()> {
    let config = config.with("DATASETS.PACKS", serde_json::Value::Null)?;
    let model = Model::new_on_cpu(&config, task_factory)?;
    let datasets = open_all_datasets(&model)?;
    create_directory(output_directory)?;
    for (split, data) in datasets {
        for (subset_index, subset) in data.parts().iter().enumerate() {
            if subset.len == 0 {
                continue;
            }
            let (key, bar, failed_count) = (
                format!("DATASETS.{split}.{}", subset.name),
                create_progress_bar(subset.len),
                AtomicUsize::new(0),
            );
            let on_sample = |id, error: Option<anyhow::Error>| {
                bar.inc(1);
                if let Some(error) = error {
                    failed_count.fetch_add(1, Ordering::Relaxed);
                    log::warn!("cannot load {}: {error:#}", data.describe(id));
                }
            };
            let byte_count = data
                .write_pack(subset_index, output_directory, &on_sample)
                .context(key.clone())?;
            drop(bar);
            print_line(
                writer,
                format!(
                    "{key}: {} samples, {} of them unreadable, in {:.1} MB",
                    subset.len,
                    failed_count.into_inner(),
                    byte_count as f64 / 1e6
                ),
            )?;
        }
    }
    print_line(
        writer,
        format!(
            "Train on them with DATASETS.PACKS={}",
            output_directory.display()
        ),
    )
}
