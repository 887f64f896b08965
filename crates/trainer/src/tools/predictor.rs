//! Runs a trained model on images without labels.

use anyhow::{Result, ensure};
use baton_config::Config;
use baton_data::Image;
use baton_models::{AutocastWeights, FlatParameters};
use burn::tensor::Tensor;
use rayon::prelude::*;

use crate::model::Model;
use crate::validation::Evaluator;
use crate::{PredictionInput, PredictionResult, ProcessContext, TaskFactory, TrainedModel};

/// A trained model on its device, with no dataset.
pub struct Predictor {
    pub(super) model: Model,
    pub(super) run_identity: String,
    weights: FlatParameters<Tensor<1>>,
    autocast_weights: AutocastWeights,
}

/// An input with its image and the current stage's result, or the error of an earlier stage.
pub(super) type ImageResult<T> = Result<(PredictionInput, Image<'static>, T)>;

impl Predictor {
    /// Loads the weights into the task that `task_factory` constructs.
    pub fn new(trained: TrainedModel, task_factory: TaskFactory) -> Result<Self> {
        let model = Model::new(
            &trained.config,
            &ProcessContext::single_process(),
            task_factory,
        )?;
        trained.check_task(&*model.task)?;
        let run_identity = trained.get_run_identity();
        let weights = trained.read(&model.layout)?;
        Ok(Self {
            run_identity,
            ..Self::upload_weights(model, weights)?
        })
    }

    /// Fails unless `weights` give finite outputs for a test image, on the CPU in fp32.
    pub(crate) fn check_weights(
        config: &Config,
        task_factory: TaskFactory,
        weights: FlatParameters<Vec<f32>>,
    ) -> Result<()> {
        let config = (config.with("GENERAL.BACKEND", "cpu".into())?)
            .with("GENERAL.MIXED_PRECISION", false.into())?;
        let model = Model::new(&config, &ProcessContext::single_process(), task_factory)?;
        let pixels: Vec<_> = (0..=u8::MAX)
            .cycle()
            .take(config.model.size().byte_count())
            .collect();
        let predictor = Self::upload_weights(model, weights)?;
        check_finite(&[predictor.create_evaluator().infer(&pixels)?])
    }

    fn upload_weights(model: Model, weights: FlatParameters<Vec<f32>>) -> Result<Self> {
        let weights = model.upload_weights(weights)?;
        let autocast_weights =
            model.catch_device_error(|| AutocastWeights::new(&*model.backend, &weights))?;
        Ok(Self {
            model,
            run_identity: String::new(),
            weights,
            autocast_weights,
        })
    }

    /// The names of the model's classes.
    pub fn classes(&self) -> &[String] {
        self.model.task.classes()
    }

    fn create_evaluator(&self) -> Evaluator<'_> {
        Evaluator {
            model: &self.model,
            weights: self.weights.clone(),
            autocast_weights: self.autocast_weights.clone(),
        }
    }

    /// A row of the network's outputs for each of `views`, which have equal parts of `conditioning`.
    fn infer(&self, views: &[&[u8]], conditioning: &[f32]) -> Result<Vec<Vec<f32>>> {
        let (evaluator, mut rows) = (self.create_evaluator(), Vec::new());
        let len = conditioning.len() / views.len().max(1);
        for views in views.chunks(self.model.config.train.batch_size) {
            let conditioning = &conditioning[rows.len() * len..][..views.len() * len];
            let outputs = evaluator.infer_conditioned(&views.concat(), conditioning)?;
            rows.extend(outputs.chunks(outputs.len() / views.len()).map(Vec::from));
        }
        Ok(rows)
    }

    /// Runs the network. Postprocessing is lazy, so that each overlay can be freed once it is written.
    pub(super) fn predict_images(
        &self,
        inputs: Vec<ImageResult<()>>,
        draws_overlays: bool,
    ) -> Result<impl IndexedParallelIterator<Item = ImageResult<PredictionResult>>> {
        let task = &*self.model.task;
        let preprocess_image = |result: ImageResult<()>| {
            let (input, image, ()) = result?;
            let views = task.views(&input, &image)?;
            Ok((input, image, views))
        };
        let inputs: Vec<ImageResult<_>> = inputs
            .into_par_iter()
            .with_max_len(1)
            .map(preprocess_image)
            .collect();
        let views: Vec<_> = inputs
            .iter()
            .flatten()
            .flat_map(|result| &result.2)
            .map(Vec::as_slice)
            .collect();
        let conditioning: Vec<_> = (inputs.iter().flatten())
            .flat_map(|(input, image, _)| task.compute_conditioning(input, image))
            .collect();
        let mut rows = self.infer(&views, &conditioning)?.into_iter();
        let inputs: Vec<ImageResult<Vec<_>>> = inputs
            .into_iter()
            .map(|result| {
                result.map(|(input, image, views)| {
                    (input, image, rows.by_ref().take(views.len()).collect())
                })
            })
            .collect();
        let postprocess_outputs = move |result: ImageResult<Vec<_>>| {
            let (input, image, rows) = result?;
            check_finite(&rows)?;
            let prediction = task.answer(&input, &image, &rows, draws_overlays)?;
            Ok((input, image, prediction))
        };
        Ok(inputs
            .into_par_iter()
            .with_max_len(1)
            .map(postprocess_outputs))
    }
}

fn check_finite(output_rows: &[Vec<f32>]) -> Result<()> {
    ensure!(
        output_rows.iter().flatten().all(|value| value.is_finite()),
        "the model's outputs are NaN or infinite; if training diverged, choose an earlier checkpoint with --weights"
    );
    Ok(())
}
