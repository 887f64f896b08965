//! Image classification, with one class or several for each image.
//!
//! The `sources` provide images with class labels, and the `transform` turns each into the network's
//! input and a multi-hot label row. A backbone and one linear layer compute the logits.
#![warn(missing_docs)]

mod losses;
mod metrics;
mod sources;
mod transform;
mod visualization;

use std::sync::Arc;

use anyhow::{Result, ensure};
use baton_config::{Config, Split};
use baton_data::draw::visualize_input;
use baton_data::{Dataset, Image, Mix};
use baton_models::{Backbone, Builder, Linear, Pass};
use baton_trainer::{
    Metrics, Named, Output, PredictionInput, PredictionResult, Sample, Task, Term, with_classes,
};
use burn::tensor::activation::{sigmoid, softmax};
use burn::tensor::{Device, Tensor};
use image::RgbImage;
use serde_json::json;

use metrics::Prediction;
use sources::SourceFactory;
use transform::ClassificationTransform;

struct Classifier {
    config: Config,
    sources: SourceFactory,
    transform: ClassificationTransform,
    backbone: Backbone,
    head: Linear,
}

/// Builds the task that `config` describes; a [`baton_trainer::TaskFactory`].
pub fn build(config: &Config, mut builder: Builder, _: &Device) -> Result<Box<dyn Task>> {
    let model = &config.model;
    ensure!(
        !config.classify.pretrained_head
            || model.backbone.pretrained_weights.is_some()
            || model.weights.is_some(),
        "{}: CLASSIFY.PRETRAINED_HEAD needs MODEL.BACKBONE.PRETRAINED_WEIGHTS",
        config.source()
    );
    let sources = SourceFactory::new(config)?;
    let backbone = Backbone::new(&mut builder, config)?;
    // timm's names. Pretrained weights initialize the parameters under the prefix `backbone`.
    let name = backbone.classifier_name();
    let head = match config.classify.pretrained_head {
        true => builder.at(format!("backbone.{name}")),
        false => builder.at(name),
    };
    Ok(Box::new(Classifier {
        config: config.clone(),
        transform: ClassificationTransform::new(config, sources.classes.clone()),
        head: Linear::new(head, backbone.feature_count(), sources.classes.len()),
        sources,
        backbone,
    }))
}

impl Classifier {
    /// `[batch, classes]`
    fn compute_logits(&self, pass: &Pass, images: Tensor<4>) -> Tensor<2> {
        self.head
            .forward(pass, self.backbone.forward_pooled(pass, images))
    }

    /// The logits and the probabilities, as in [`Prediction`].
    fn compute_predictions(&self, logits: Tensor<2>) -> [Tensor<2>; 2] {
        match self.config.classify.multi_label {
            true => [logits.clone(), sigmoid(logits)],
            false => [logits.clone(), softmax(logits, 1)],
        }
    }
}

impl Task for Classifier {
    fn data(&self, split: Split) -> Result<Option<Arc<dyn Dataset>>> {
        let config = with_classes(&self.config, self.classes())?;
        Mix::open(&config, split, self.transform.clone(), |entry| {
            self.sources.open(&self.config, split, entry)
        })
    }

    fn terms(&self) -> Vec<Term> {
        vec![Term::new("cross_entropy", 1.0)]
    }

    fn is_initialized_from_data(&self, _parameter_name: &str) -> bool {
        false
    }

    fn forward(&self, pass: &Pass, images: Tensor<4>, labels: Tensor<2>) -> Output {
        let (logits, classify_config) = (self.compute_logits(pass, images), &self.config.classify);
        let loss_fn = match classify_config.multi_label {
            true => losses::binary_cross_entropy,
            false => losses::cross_entropy,
        };
        Output {
            losses: loss_fn(logits.clone(), labels, classify_config.label_smoothing),
            predictions: self.compute_predictions(logits.without_autodiff()).into(),
        }
    }

    fn classes(&self) -> &[String] {
        &self.sources.classes
    }

    fn measure(&self, sample: Sample) -> Vec<f32> {
        let multi_label = self.config.classify.multi_label;
        metrics::compute_sample_metrics(sample.prediction.into(), sample.labels, multi_label)
    }

    fn is_higher_better(&self, _: &str) -> Option<bool> {
        Some(true)
    }

    fn metrics(&self, measurements: &[&[f32]]) -> Metrics {
        metrics::aggregate_metrics(measurements, self.config.classify.multi_label)
    }

    fn draw(&self, image: RgbImage, sample: Sample) -> Vec<RgbImage> {
        let mut canvas = self.draw_labels(image, sample.labels);
        let top = Prediction::from(sample.prediction).find_top_k(3);
        visualization::draw_prediction(&mut canvas, &top, Some(sample.labels), self.classes());
        vec![canvas]
    }

    fn draw_labels(&self, image: RgbImage, labels: &[f32]) -> RgbImage {
        let mut canvas = visualize_input(
            image,
            self.config.model.color_format,
            visualization::MIN_VISUALIZATION_SIDE,
        );
        visualization::draw_labels(&mut canvas, labels, self.classes());
        canvas
    }

    fn infer(&self, pass: &Pass, images: Tensor<4>) -> Vec<Named> {
        let [logits, probabilities] = self.compute_predictions(self.compute_logits(pass, images));
        vec![
            Named::new("logits", logits),
            Named::new("probabilities", probabilities),
        ]
    }

    fn describe_crop(&self) -> Option<serde_json::Value> {
        Some(self.transform.describe_crop())
    }

    fn views(&self, _: &PredictionInput, image: &Image) -> Result<Vec<Vec<u8>>> {
        let size = self.config.model.size();
        let mut pixels = vec![0; size.byte_count()];
        self.transform
            .transform_image(image, None, size, &mut pixels)?;
        Ok(vec![pixels])
    }

    fn answer(
        &self,
        _: &PredictionInput,
        image: &Image,
        rows: &[Vec<f32>],
        draw: bool,
    ) -> Result<PredictionResult> {
        const MIN_TOP_K: usize = 5;
        let prediction = Prediction::from(&rows[0][..]);
        let predicted_count = match self.config.classify.multi_label {
            true => prediction
                .probabilities
                .iter()
                .filter(|&&p| p > 0.5)
                .count(),
            false => 1,
        };
        let top = prediction.find_top_k(predicted_count.max(MIN_TOP_K));
        let get_name = |class: usize| &self.classes()[class][..];
        let mut result = PredictionResult::default();
        let labels = top[..predicted_count]
            .iter()
            .map(|&(class, _)| get_name(class));
        result.fields.insert("labels".into(), labels.collect());
        let entries = top.iter().map(|&(class, probability)| {
            json!({"class": class, "label": get_name(class), "probability": probability})
        });
        result.fields.insert("top".into(), entries.collect());
        if draw {
            let mut canvas = visualization::create_canvas(image)?;
            visualization::draw_prediction(&mut canvas, &top, None, self.classes());
            result.overlay = Some(canvas);
        }
        Ok(result)
    }
}
