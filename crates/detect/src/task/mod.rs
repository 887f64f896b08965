//! The `Task` implementation of SSD.

mod postprocess;

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_config::{Config, Split};
use baton_data::draw::visualize_input;
use baton_data::{Dataset, Image, Mix};
use baton_models::{Backbone, Builder, Pass};
use baton_trainer::{
    CustomNode, Metrics, Named, Output, PredictionInput, PredictionResult, Sample, Task, Term,
    with_classes,
};
use burn::tensor::{Device, Tensor};
use image::RgbImage;
use serde_json::json;

use crate::boxes::{has_area, to_pixel_region};
use crate::coding::{BoxDecoder, OutputEncoding};
use crate::data::SourceFactory;
use crate::feature_maps::FeatureMapSpec;
use crate::network::Network;
use crate::targets::{POSITIVE_COUNT_COLUMN, TargetLayout};
use crate::transform::{DetectionTransform, STRETCH_FILTER, get_extent, stretch_image};
use crate::visualization::{MIN_VISUALIZATION_SIDE, draw_object};
use crate::{
    Detection, DetectionOutput, Matcher, Parameters, compute_mean_average_precision, loss,
    match_detections,
};

struct Ssd {
    sources: SourceFactory,
    transform: DetectionTransform,
    network: Network,
    decoder: BoxDecoder,
    output: DetectionOutput,
}

/// Builds the task that `config` describes; a [`baton_trainer::TaskFactory`].
pub fn build(config: &Config, mut builder: Builder, device: &Device) -> Result<Box<dyn Task>> {
    let sources = SourceFactory::new(config)?;
    let classes = sources.classes.clone();
    let output = Parameters::from_config(config, classes.len())
        .and_then(DetectionOutput::new)
        .context("DETECT")?;
    let encoding = OutputEncoding::new(config, output.parameters(), classes.len())?;
    let boxes_per_prior = output.parameters().boxes_per_prior();

    let backbone = Backbone::new(&mut builder, config)?;
    let spec = FeatureMapSpec::new(
        config,
        backbone
            .list_feature_map_shapes()
            .iter()
            .map(|shape| shape.stride)
            .collect(),
        encoding.column_count,
    )?;
    let matchers = (config.train_sizes().into_iter())
        .map(|size| Ok((size, Matcher::new(spec.generate_priors(size)?))));
    let priors = spec.generate_priors(config.model.size())?;
    let box_priors: Vec<_> = priors
        .into_iter()
        .flat_map(|prior| vec![prior; boxes_per_prior])
        .collect();
    Ok(Box::new(Ssd {
        transform: DetectionTransform {
            config: with_classes(config, &classes)?,
            classes,
            encoding,
            layout: TargetLayout {
                max_objects: config.detect.max_objects,
            },
            matchers: Arc::new(matchers.collect::<Result<_>>()?),
        },
        network: Network::new(
            &mut builder,
            backbone,
            &spec,
            [4 * boxes_per_prior, encoding.column_count],
        )?,
        decoder: BoxDecoder::new(encoding.code_type, &box_priors, encoding.variance, device),
        sources,
        output,
    }))
}

impl Task for Ssd {
    fn data(&self, split: Split) -> Result<Option<Arc<dyn Dataset>>> {
        Mix::open(
            &self.transform.config,
            split,
            self.transform.clone(),
            |entry| self.sources.open(entry, split),
        )
    }

    fn terms(&self) -> Vec<Term> {
        let create_term = |name, weight| Term {
            per_label: Some(POSITIVE_COUNT_COLUMN),
            ..Term::new(name, weight)
        };
        vec![
            create_term("conf", 1.0),
            create_term("loc", self.transform.config.detect.loc_weight),
        ]
    }

    fn is_initialized_from_data(&self, _parameter_name: &str) -> bool {
        false
    }

    fn forward(&self, pass: &Pass, images: Tensor<4>, labels: Tensor<2>) -> Output {
        let [offsets, logits] = self.network.forward(pass, images);
        let targets = self.transform.layout.split_targets(
            labels,
            logits.dims()[1] / self.transform.encoding.column_count,
        );
        let (class_loss, scores) = loss::compute_class_loss(&pass.ops, logits, &targets);
        Output {
            losses: Tensor::cat(
                vec![
                    class_loss,
                    loss::compute_box_loss(&pass.ops, offsets.clone(), &targets),
                ],
                1,
            ),
            predictions: vec![offsets.without_autodiff(), scores],
        }
    }

    fn classes(&self) -> &[String] {
        &self.transform.classes
    }

    fn measure(&self, sample: Sample) -> Vec<f32> {
        let detections = self.decode_prediction(self.priors(), sample.prediction);
        bytemuck::cast_slice(&match_detections(
            &detections,
            &TargetLayout::read_objects(sample.labels),
        ))
        .into()
    }

    fn is_higher_better(&self, _: &str) -> Option<bool> {
        Some(true)
    }

    fn metrics(&self, measurements: &[&[f32]]) -> Metrics {
        let Some(map) = compute_mean_average_precision(
            measurements
                .iter()
                .flat_map(|row| bytemuck::cast_slice(row)),
        ) else {
            return Metrics::default();
        };
        let values = [
            ("map", map.coco),
            ("map_50", map.coco_50),
            ("map_75", map.coco_75),
            ("map_voc07", map.voc07),
        ];
        Metrics {
            values: values.map(|(name, value)| (name.into(), value)).into(),
            score: Some(-map.coco),
        }
    }

    fn draw(&self, image: RgbImage, sample: Sample) -> Vec<RgbImage> {
        let priors = self.transform.matchers[&Image::from(&image).size()].priors();
        let detections =
            self.filter_for_visualization(self.decode_prediction(priors, sample.prediction));
        vec![
            self.draw_labels(image.clone(), sample.labels),
            self.draw_detections(
                visualize_input(
                    image,
                    self.transform.config.model.color_format,
                    MIN_VISUALIZATION_SIDE,
                ),
                &detections,
            ),
        ]
    }

    fn draw_labels(&self, image: RgbImage, labels: &[f32]) -> RgbImage {
        let mut canvas = visualize_input(
            image,
            self.transform.config.model.color_format,
            MIN_VISUALIZATION_SIDE,
        );
        for object in TargetLayout::read_objects(labels) {
            draw_object(&mut canvas, &object, self.classes());
        }
        canvas
    }

    fn infer(&self, pass: &Pass, images: Tensor<4>) -> Vec<Named> {
        let [offsets, scores] = self.compute_offsets_and_scores(pass, images);
        let mut boxes = Named::new("boxes", self.decoder.decode(offsets));
        let parameters = self.output.parameters();
        if !parameters.share_location {
            boxes.shape = vec![self.priors().len(), parameters.num_classes, 4];
        }
        vec![boxes, Named::new("scores", scores)]
    }

    fn infer_into_node(&self, pass: &Pass, images: Tensor<4>) -> Option<CustomNode> {
        let [loc, conf] = self
            .compute_offsets_and_scores(pass, images)
            .map(|values| values.flatten::<2>(1, 2));
        let (priors, mut parameters) = (self.priors(), self.output.parameters().clone());
        if parameters.keep_top_k < 0 {
            // TNN sizes its output by this, so -1 is replaced by the maximum possible count.
            let per_class = usize::try_from(parameters.top_k)
                .unwrap_or(usize::MAX)
                .min(priors.len());
            parameters.keep_top_k = (per_class * self.classes().len()) as i64;
        }
        let variances = self.transform.encoding.variance.repeat(priors.len());
        Some(CustomNode {
            op_type: "DetectionOutput",
            inputs: vec![Named::new("loc", loc), Named::new("conf", conf)],
            constants: vec![(
                "priors",
                vec![1, 2, variances.len()],
                [priors.as_flattened(), &variances].concat(),
            )],
            attributes: parameters.attributes(),
            output: ("detection_out", vec![1, 1, 1, 7]),
        })
    }

    fn describe_crop(&self) -> Option<serde_json::Value> {
        Some(json!({"type": "stretch", "filter": STRETCH_FILTER.name()}))
    }

    fn views(&self, _: &PredictionInput, image: &Image) -> Result<Vec<Vec<u8>>> {
        let size = self.transform.config.model.size();
        let mut pixels = vec![0; size.byte_count()];
        stretch_image(
            image,
            self.transform.config.model.color_format,
            size,
            &mut pixels,
        )?;
        Ok(vec![pixels])
    }

    fn answer(
        &self,
        _: &PredictionInput,
        image: &Image,
        rows: &[Vec<f32>],
        draw: bool,
    ) -> Result<PredictionResult> {
        let parameters = self.output.parameters();
        let (boxes, scores) =
            rows[0].split_at(self.priors().len() * parameters.boxes_per_prior() * 4);
        let mut detections = self.postprocess_boxes(boxes.as_chunks().0, scores);
        detections.retain(|detection| has_area(detection.corners));
        detections.sort_by(|a, b| b.score.total_cmp(&a.score));
        let to_class_and_region = |detection: &Detection| {
            (
                self.classes()[detection.label].clone(),
                to_pixel_region(detection.corners, get_extent(image.size())),
            )
        };
        let to_json = |detection: &Detection| {
            let (class, region) = to_class_and_region(detection);
            json!({"class": class, "score": detection.score, "box": [region.left, region.top, region.right, region.bottom]})
        };
        let mut result = PredictionResult::default();
        result.fields.insert(
            "detections".into(),
            detections.iter().map(to_json).collect(),
        );
        let visible = self.filter_for_visualization(detections);
        result.objects = visible.iter().rev().map(to_class_and_region).collect();
        if draw || parameters.visualize {
            let canvas = self.draw_detections(image.to_rgb()?, &visible);
            self.output.save_frame(&canvas)?;
            result.overlay = Some(canvas);
        }
        Ok(result)
    }
}
