//! The model in evaluation mode: measurements over all ranks, and images of predictions.

use std::ops::ControlFlow;
use std::sync::Arc;

use anyhow::{Context, Result};
use baton_config::{Size, Split};
use baton_data::{Batch, BatchRequest, Dataset, Loader, SampleId};
use baton_kernels::{create_flat_tensor, create_tensor, read_values};
use baton_models::{AutocastWeights, FlatParameters, Pass};
use burn::tensor::Tensor;
use image::RgbImage;

use super::Measurements;
use crate::Sample;
use crate::datasets::create_loader;
use crate::image_grid::{extract_images, make_image_grid};
use crate::model::Model;
use crate::sampler::get_rank_range;
use crate::stop::StopReason;
use crate::stop_conditions::StopConditions;

/// The maximum number of per-sample load warnings in one validation.
const MAX_REPORTED_SAMPLE_COUNT: usize = 5;

/// The model in evaluation mode.
pub struct Evaluator<'a> {
    pub model: &'a Model,
    pub weights: FlatParameters<Tensor<1>>,
    pub autocast_weights: AutocastWeights,
}

impl<'a> Evaluator<'a> {
    pub fn new(model: &'a Model, weights: FlatParameters<Tensor<1>>) -> Result<Self> {
        Ok(Self {
            model,
            autocast_weights: model
                .catch_device_error(|| AutocastWeights::new(&*model.backend, &weights))?,
            weights,
        })
    }

    /// Creates the forward context, and uploads and standardizes `pixels`.
    fn prepare_forward(&self, pixels: &[u8], size: Size) -> (Pass, Tensor<4>) {
        let backend = &self.model.backend;
        let pixels = backend.upload(
            pixels,
            [pixels.len() / size.byte_count(), size.height, size.width, 3],
        );
        (
            Pass::with_autocast_weights(
                backend.clone(),
                self.weights.clone(),
                self.autocast_weights.clone(),
                None,
            ),
            self.model.standardize_images(pixels),
        )
    }

    /// The concatenated outputs of [`Task::infer`](crate::Task::infer) for images of the model's size, row by row.
    /// A conditioned network gets its example values.
    pub fn infer(&self, pixels: &[u8]) -> Result<Vec<f32>> {
        let image_count = pixels.len() / self.model.config.model.size().byte_count();
        let conditioning = self.model.task.describe_conditioning();
        let example = conditioning.map_or(Vec::new(), |conditioning| conditioning.example);
        self.infer_conditioned(pixels, &example.repeat(image_count))
    }

    /// [`infer`](Self::infer) with each image's `conditioning`, which is empty if the network takes none.
    pub fn infer_conditioned(&self, pixels: &[u8], conditioning: &[f32]) -> Result<Vec<f32>> {
        let rows = self.model.catch_device_error(|| {
            let (pass, images) = self.prepare_forward(pixels, self.model.config.model.size());
            let dims = [images.dims()[0], conditioning.len() / images.dims()[0]];
            let conditioning = (!conditioning.is_empty())
                .then(|| create_tensor(conditioning.into(), dims, &self.model.backend.device()));
            let outputs = (self
                .model
                .task
                .infer_conditioned(&pass, images, conditioning))
            .into_iter();
            let outputs: Vec<_> = outputs.map(|output| output.values).collect();
            (!outputs.is_empty()).then(|| read_values(Tensor::cat(outputs, 1)))
        });
        rows?.context("this task has no outputs without labels")
    }

    /// Calls `visit(samples, losses)` with the first `count` samples of `batch`.
    fn predict<T>(
        &self,
        batch: &Batch,
        count: usize,
        visit: impl FnOnce(&[Sample], &[&[f32]]) -> T,
    ) -> Result<T> {
        let (backend, terms) = (&self.model.backend, &self.model.loss_terms);
        let label_len = batch.labels.len() / batch.ids.len();
        let labels = &batch.labels[..count * label_len];
        let rows = self.model.catch_device_error(|| {
            let (pass, images) =
                self.prepare_forward(&batch.images[..count * batch.size.byte_count()], batch.size);
            let output = self.model.forward(
                &pass,
                images,
                create_tensor(labels.into(), [count, label_len], &backend.device()),
            );
            read_values(Tensor::cat(
                [output.losses]
                    .into_iter()
                    .chain(output.predictions)
                    .collect(),
                1,
            ))
        })?;
        let (samples, losses): (Vec<_>, Vec<_>) = (rows.chunks(rows.len() / count))
            .zip(labels.chunks(label_len))
            .zip(&batch.ids)
            .map(|((row, labels), &id)| {
                let (losses, prediction) = row.split_at(terms.len());
                (
                    Sample {
                        id,
                        labels,
                        prediction,
                    },
                    losses,
                )
            })
            .unzip();
        Ok(visit(&samples, &losses))
    }

    /// The task's visualizations of each of the first `count` samples of `batch`, concatenated.
    fn draw_panels(&self, batch: &Batch, count: usize) -> Result<Vec<RgbImage>> {
        if count == 0 {
            return Ok(Vec::new());
        }
        self.predict(batch, count, |samples, _| {
            (extract_images(batch).zip(samples))
                .flat_map(|(crop, &sample)| self.model.task.draw(crop, sample))
                .collect()
        })
    }

    /// An image grid with one row for each of `ids`, unless the task has no visualizations.
    pub fn draw_samples(
        &self,
        data: &Arc<dyn Dataset>,
        ids: &[SampleId],
    ) -> Result<Option<RgbImage>> {
        let (mut panels, mut sample_count) = (Vec::new(), 0);
        for batch in self.create_loader(data, ids.chunks(self.model.get_evaluation_batch_size())) {
            let batch = batch?;
            panels.extend(self.draw_panels(&batch, batch.ids.len())?);
            sample_count += batch.ids.len();
        }
        Ok(make_image_grid(&panels, panels.len() / sample_count.max(1)))
    }

    fn create_loader<'b>(
        &self,
        data: &Arc<dyn Dataset>,
        batches: impl Iterator<Item = &'b [SampleId]>,
    ) -> Loader {
        let config = &self.model.config;
        let requests = batches.map(|ids| BatchRequest::for_evaluation(config.model.size(), ids));
        create_loader(&config.general, data, Vec::from_iter(requests))
    }

    /// An image grid with one row for each of the first samples of `batch`, or `None` if image logging
    /// is off.
    pub fn draw_predictions(&self, batch: &Batch) -> Result<Option<RgbImage>> {
        let count = self.model.config.extra.num_log_images.min(batch.ids.len());
        let panels = self.draw_panels(batch, count)?;
        Ok(make_image_grid(&panels, panels.len() / count.max(1)))
    }

    /// Collective. Measures each of `ids` once. All ranks stop between batches if one has a stop request.
    pub fn measure_samples(
        &mut self,
        data: &Arc<dyn Dataset>,
        split: Split,
        ids: &[SampleId],
        stop_conditions: &StopConditions,
    ) -> Result<ControlFlow<StopReason, Measurements>> {
        let (model, group) = (self.model, self.model.group());
        if group.world_size() > 1 {
            // Without sync-BN each rank has statistics of its own. Rank 0's are the ones saved.
            let mut running_stats = read_values(self.weights.running_stats.clone());
            group.broadcast(bytemuck::cast_slice_mut(&mut running_stats))?;
            self.weights.running_stats = create_flat_tensor(running_stats, &model.backend.device());
        }
        let batch_size = model.get_evaluation_batch_size();
        // The batches do not depend on the number of ranks, so neither does their rounding.
        let batches = Vec::from_iter(ids.chunks(batch_size));
        let local_batches =
            &batches[get_rank_range(batches.len(), group.rank(), group.world_size())];
        let mut loader = self.create_loader(data, local_batches.iter().copied());

        let (mut measurements, mut failed_count) = (Measurements::default(), 0);
        // Every rank iterates as often as the rank with the most batches, since each iteration has a
        // collective.
        for _ in 0..ids.len().div_ceil(group.world_size() * batch_size) {
            let loaded = stop_conditions
                .wait_for_batch(&mut loader, || Ok(stop_conditions.reserved_save_seconds))?;
            let batch = match stop_conditions.synchronize(group, loaded, false, || {
                Ok(stop_conditions.reserved_save_seconds)
            })? {
                ControlFlow::Break(stop) => return Ok(ControlFlow::Break(stop)),
                ControlFlow::Continue((None, _)) => continue,
                ControlFlow::Continue((Some(batch), _)) => batch,
            };
            for failure in &batch.sample_errors {
                measurements.record_failure(failure.id);
                failed_count += 1;
                if failed_count <= MAX_REPORTED_SAMPLE_COUNT {
                    log::warn!("{}; it is excluded from the validation", failure.message);
                }
            }
            if !batch.ids.is_empty() {
                self.predict(&batch, batch.ids.len(), |samples, losses| {
                    measurements.push_batch(model, split, samples, losses)
                })?;
            }
            loader.recycle(batch);
        }
        if failed_count > MAX_REPORTED_SAMPLE_COUNT {
            log::warn!(
                "{failed_count} validation samples are excluded; `baton check` lists them all"
            );
        }
        Ok(ControlFlow::Continue(measurements.gather(model.group())?))
    }

    /// The [`draw_predictions`](Self::draw_predictions) of the first of `ids`, unless a stop request comes first.
    pub fn visualize(
        &self,
        data: &Arc<dyn Dataset>,
        ids: impl Iterator<Item = SampleId>,
        stop_conditions: &StopConditions,
    ) -> Result<Option<RgbImage>> {
        let config = &self.model.config;
        let ids: Vec<_> = ids
            .take(config.extra.num_log_images.min(config.train.batch_size))
            .collect();
        if ids.is_empty() {
            return Ok(None);
        }
        let mut loader = self.create_loader(data, std::iter::once(&ids[..]));
        match stop_conditions
            .wait_for_batch(&mut loader, || Ok(stop_conditions.reserved_save_seconds))?
        {
            ControlFlow::Continue(Some(batch)) => self.draw_predictions(&batch),
            _ => Ok(None),
        }
    }
}
