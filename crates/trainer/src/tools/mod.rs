//! The commands other than training. Each works on any [`Task`](crate::Task).

mod check;
mod custom_keys;
mod download;
mod eval;
mod eval_report;
mod json_path;
mod memory_estimate;
mod natural_order;
mod pack;
mod predict;
mod predictor;
mod preview;

use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use baton_config::Split;
use baton_data::Dataset;
use indicatif::ProgressBar;

pub use check::check;
pub use custom_keys::check_task_requests;
pub use download::download_weights;
pub use eval::{Evaluation, evaluate};
pub use eval_report::ReportRequest;
pub use json_path::JsonPath;
pub use memory_estimate::{NodeLayout, estimate_host_memory};
pub use natural_order::compare_paths_naturally;
pub use pack::pack;
pub use predict::{PredictionRequest, open_prediction_destination, predict};
pub use predictor::Predictor;
pub use preview::preview;

use crate::datasets::open_dataset;
use crate::logging::add_progress_bar;
use crate::model::Model;

/// The datasets of both splits. It is an error if there are none.
fn open_all_datasets(model: &Model) -> Result<Vec<(Split, Arc<dyn Dataset>)>> {
    let (config, mut datasets) = (&model.config, Vec::new());
    for split in [Split::Train, Split::Val] {
        if !config.datasets.of(split).is_empty() {
            datasets.extend(open_dataset(&*model.task, split)?.map(|dataset| (split, dataset)));
        }
    }
    ensure!(
        !datasets.is_empty(),
        "{}: DATASETS.TRAIN is empty; expected at least one dataset",
        config.source()
    );
    Ok(datasets)
}

/// Shown on a terminal only.
fn create_progress_bar(len: usize) -> ProgressBar {
    add_progress_bar(ProgressBar::new(len as u64)).with_finish(indicatif::ProgressFinish::AndClear)
}

fn print_line(writer: &mut dyn Write, line: impl std::fmt::Display) -> Result<()> {
    writeln!(writer, "{line}").context("cannot print")
}

fn create_directory(output_directory: &Path) -> Result<()> {
    std::fs::create_dir_all(output_directory)
        .with_context(|| format!("cannot create the directory {}", output_directory.display()))
}
