//! `baton preview`: a grid of samples as the network receives them, with their labels.

use std::path::Path;

use anyhow::{Context, Result};
use baton_config::{Config, Split};
use baton_data::{BatchRequest, select_evenly_spaced_samples};

use crate::datasets::{create_loader, open_required_dataset};
use crate::image_grid::{extract_images, make_image_grid};
use crate::model::{Model, TaskFactory};
use crate::outputs::{Destination, write_image};
use crate::sampler::DistributedBatchSampler;

/// Draws a run's first `count` training samples, or that many evenly spaced validation samples.
pub fn preview(
    config: &Config,
    task_factory: TaskFactory,
    split: Split,
    count: usize,
    output_path: &Path,
) -> Result<()> {
    let destination = Destination::open("preview", output_path)?;
    let model = Model::new_on_cpu(config, task_factory)?;
    let dataset = open_required_dataset(config, &*model.task, split)?;
    let mut requests = Vec::new();
    if split == Split::Train {
        let sampler = DistributedBatchSampler::new_unsplit(config, dataset.parts())?;
        for (step, start) in (0..).zip((0..count).step_by(sampler.global_batch_size())) {
            let mut request = sampler.create_request(step);
            request.samples.truncate(count - start);
            requests.push(request);
        }
    } else {
        let ids = select_evenly_spaced_samples(dataset.parts(), count);
        requests.push(BatchRequest::for_evaluation(config.model.size(), &ids));
    }
    let mut images = Vec::new();
    for batch in create_loader(&config.general, &dataset, requests) {
        let batch = batch?;
        batch
            .sample_errors
            .iter()
            .for_each(|error| log::warn!("{}", error.message));
        let samples = extract_images(&batch).zip(batch.labels.chunks(dataset.label_len()));
        images.extend(samples.map(|(image, labels)| model.task.draw_labels(image, labels)));
    }
    let grid = make_image_grid(&images, (images.len() as f64).sqrt().ceil() as usize)
        .context("no sample could be read")?;
    write_image(destination, &grid)
}
