//! `baton check`: reads every sample, and reports label coverage and load errors.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use baton_config::{Config, Split};
use baton_data::{SampleId, try_load_sample};
use rayon::prelude::*;

use super::{create_progress_bar, download_weights, open_all_datasets, print_line};
use crate::config_report::log_config_warnings;
use crate::dataset_loss_weights::DatasetLossWeights;
use crate::model::{Model, TaskFactory};

/// Samples read between reports, which bounds memory.
const CHUNK_SIZE: usize = 4096;

/// Downloads the initial weights, and prints each dataset's counts, label coverage and unreadable samples.
/// An unreadable sample is an error.
pub fn check(config: &Config, task_factory: TaskFactory, writer: &mut dyn Write) -> Result<()> {
    download_weights(config)?;
    let model = Model::new_on_cpu(config, task_factory)?;
    model.layout.list_parameter_groups(config)?;
    let datasets = open_all_datasets(&model)?;
    log_config_warnings(&model.config);
    let (size, mut total_count, mut total_failed_count) = (config.model.size(), 0, 0);
    for (split, data) in datasets {
        if split == Split::Train {
            DatasetLossWeights::new(&model, data.parts())?;
        } else {
            model.task.prepare_validation(&*data)?;
        }
        let mut missing_classes: Vec<_> = model.task.classes().iter().map(String::as_str).collect();
        for (subset_index, subset) in data.parts().iter().enumerate() {
            if subset.len == 0 && subset.weight == Some(0.0) {
                print_line(
                    writer,
                    format!(
                        "DATASETS.{split}.{}: not opened, since WEIGHT is 0",
                        subset.name
                    ),
                )?;
                continue;
            }
            print_line(
                writer,
                format!("DATASETS.{split}.{}: {} samples", subset.name, subset.len),
            )?;
            let (bar, mut counts, mut failed_count) =
                (create_progress_bar(subset.len), BTreeMap::new(), 0);
            for start in (0..subset.len).step_by(CHUNK_SIZE) {
                let inspect_sample = |index| {
                    let id = SampleId {
                        part: subset_index,
                        index,
                    };
                    bar.inc(1);
                    try_load_sample(&*data, id, || data.inspect_sample(id, size))
                };
                let results: Vec<_> = (start..subset.len.min(start + CHUNK_SIZE))
                    .into_par_iter()
                    .map(inspect_sample)
                    .collect();
                for result in results {
                    match result {
                        Ok(names) => names
                            .into_iter()
                            .for_each(|name| *counts.entry(name).or_insert(0) += 1),
                        Err(error) => {
                            failed_count += 1;
                            bar.suspend(|| print_line(writer, format!("  {}", error.message)))?;
                        }
                    }
                }
            }
            drop(bar);
            print_line(
                writer,
                format!(
                    "  {} readable, {failed_count} unreadable",
                    subset.len - failed_count
                ),
            )?;
            for (name, count) in &counts {
                print_line(writer, format!("  {count:>9}  {}", name.escape_debug()))?;
            }
            missing_classes.retain(|&class| !counts.contains_key(class));
            (total_count, total_failed_count) =
                (total_count + subset.len, total_failed_count + failed_count);
        }
        if !missing_classes.is_empty() {
            print_line(
                writer,
                format!("DATASETS.{split} has no sample of the classes {missing_classes:?}"),
            )?;
        }
    }
    ensure!(
        total_failed_count == 0,
        "{total_failed_count} of {total_count} samples cannot be read"
    );
    print_line(writer, format!("All {total_count} samples can be read."))
}
