//! Human mesh recovery: from a crop of a person or a hand to the pose and shape of a body model.
//!
//! A backbone feeds one of the `heads`, whose hypotheses go through the body model (`skinning`) and the
//! `camera` to the `losses`. Only the flow has more than one hypothesis. A program adds
//! datasets and loss terms through [`Extensions`].

#![warn(missing_docs)]

mod camera;
mod camera_metrics;
mod context_width;
mod conventions;
mod datasets;
mod discriminator;
mod evaluation;
mod extensions;
mod geometry;
mod heads;
mod input_digests;
mod losses;
mod mesh;
mod metrics;
mod outputs;
mod predict;
mod skinning;
#[cfg(test)]
mod tests;
mod upstream_crop;
mod upstream_weights;
mod visualization;

use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use baton_body::Body;
use baton_config::{ColorFormat, Config, Split};
use baton_data::{Dataset, Image};
use baton_models::{Builder, FlatParameters, Pass};
use baton_people::LabelLayout;
use baton_trainer::{
    Conditioning, Metrics, Named, Output, PredictionInput, PredictionResult, PredictionTable,
    Sample, Task, Term,
};
use burn::tensor::{Device, Tensor};
use image::RgbImage;

pub use baton_people::{Person, Skeleton, find_keypoint_index};
pub use context_width::check_context_width;
pub use extensions::Extensions;
pub use losses::LossInputs;
pub use upstream_crop::list_upstream_crop_keys;

use camera::BatchCamera;
use conventions::Conventions;
use evaluation::DatasetEvaluator;
use heads::{HeadOutput, Network};
use input_digests::InputDigests;
use losses::{Loss, Targets};
use outputs::{BodyModelOutput, Prediction};
use skinning::Skinning;

struct Hmr {
    config: Config,
    conventions: &'static Conventions,
    layout: LabelLayout,
    body: Arc<Body>,
    network: Network,
    skinning: Skinning,
    losses: Vec<Box<dyn Loss>>,
    extensions: Extensions,
    input_digests: InputDigests,
    /// One for each validation set, once [`Task::prepare_validation`] has run.
    evaluators: OnceLock<Vec<DatasetEvaluator>>,
}

/// Builds the task that `config` describes; a [`baton_trainer::TaskFactory`].
pub fn build(config: &Config, builder: Builder, device: &Device) -> Result<Box<dyn Task>> {
    build_with_extensions(config, builder, device, &Extensions::default())
}

/// Builds the task with the datasets and loss terms of `extensions`.
pub fn build_with_extensions(
    config: &Config,
    mut builder: Builder,
    device: &Device,
    extensions: &Extensions,
) -> Result<Box<dyn Task>> {
    ensure!(
        config.model.color_format == ColorFormat::Rgb,
        "{}: MODEL.COLOR_FORMAT is {}, but the task hmr takes only rgb",
        config.source(),
        config.model.color_format
    );
    let body = Arc::new(Body::open(config)?);

    builder.register_weight_adapter(upstream_weights::UpstreamWeightAdapter);
    let network = Network::new(&mut builder, config, body.skeleton, device)?;
    let layout = LabelLayout::from_config(config, body.skeleton);
    let mut losses = losses::create_losses(config, &layout, &body, &mut builder, device)?;
    extensions.append_losses(&mut losses, config, device)?;
    Ok(Box::new(Hmr {
        config: config.clone(),
        conventions: Conventions::from_config(config),
        layout,
        network,
        losses,
        extensions: extensions.clone(),
        input_digests: InputDigests::default(),
        evaluators: OnceLock::new(),
        skinning: Skinning::new(&body, device),
        body,
    }))
}

impl Hmr {
    fn get_evaluator(&self, part: usize) -> &DatasetEvaluator {
        &self.evaluators.get().expect("`prepare_validation` has run")[part]
    }
}

impl Task for Hmr {
    fn data(&self, split: Split) -> Result<Option<Arc<dyn Dataset>>> {
        let config = &self.config;
        ensure!(
            split == Split::Val
                || config.loss_weights.adversarial == 0.0
                || config.datasets.mocap.is_some(),
            "{}: LOSS_WEIGHTS.ADVERSARIAL is above 0, but DATASETS.MOCAP is unset; set it to a file of real poses \
             for the discriminator, or set the weight to 0",
            config.source()
        );
        datasets::open_split(
            config,
            split,
            &self.body,
            &self.extensions,
            &self.input_digests,
        )
    }

    fn get_input_digests(&self) -> Vec<(String, String)> {
        self.input_digests.list_digests(&self.config, &self.body)
    }

    fn terms(&self) -> Vec<Term> {
        self.losses
            .iter()
            .flat_map(|loss| loss.list_terms())
            .collect()
    }

    fn is_extended(&self) -> bool {
        !self.extensions.is_empty()
    }

    fn is_initialized_from_data(&self, parameter_name: &str) -> bool {
        self.network.flow().is_some() && !parameter_name.starts_with("backbone.")
    }

    fn initialize(
        &self,
        weights: &mut FlatParameters<Vec<f32>>,
        batches: &mut dyn Iterator<Item = Result<Vec<f32>>>,
    ) -> Result<()> {
        let extract_poses = |batch: Vec<f32>| {
            let rows = batch.chunks(self.layout.row_len());
            rows.map(|row| self.layout.view(row))
                .filter(|labels| labels.has_pose > 0.0)
                .map(|labels| geometry::pose_to_6d(labels.rotations))
                .collect()
        };
        match self.network.flow() {
            Some(flow) => flow.initialize(weights, batches.map(|batch| batch.map(extract_poses))),
            None => Ok(()),
        }
    }

    fn forward(&self, pass: &Pass, images: Tensor<4>, labels: Tensor<2>) -> Output {
        let (batch, layout) = (labels.dims()[0], &self.layout);
        let mut targets = Targets { labels, layout };
        if self.config.extra.posed_keypoints_3d == Some(true) {
            targets = targets.with_posed_keypoints(&self.skinning, &pass.ops);
        }
        let camera = BatchCamera::new(&self.config, &targets);
        let head_output = self
            .network
            .forward(pass, images, camera.get_box_conditioning());
        let (poses, betas, weak_camera) = match &head_output {
            HeadOutput::Deterministic([pose, betas, camera]) => {
                (pose.clone().unsqueeze_dim(1), betas, camera)
            }
            HeadOutput::Distribution(flow) => (flow.sample_hypotheses(), &flow.betas, &flow.camera),
        };
        let translation = camera.compute_translation(weak_camera.clone());

        // Of the later chunks, only the errors and the 3D keypoints are kept.
        let (mut first_output, mut errors, mut keypoints) = (None, Vec::new(), Vec::new());
        for poses in poses
            .clone()
            .split(heads::get_hypothesis_chunk_len(pass, batch), 1)
        {
            let body_output = BodyModelOutput::new(self, &pass.ops, poses, betas.clone());
            errors.push(targets.compute_errors(
                &self.config,
                &pass.ops,
                &body_output,
                translation.clone(),
            ));
            keypoints.push(body_output.keypoints_3d.clone());
            first_output.get_or_insert(body_output);
        }
        let (body_output, errors) = (
            first_output.expect("there is a hypothesis"),
            Tensor::cat(errors, 1),
        );

        let inputs = LossInputs {
            camera: &camera,
            skinning: &self.skinning,
            pass,
            targets: &targets,
            head_output: &head_output,
            poses_6d: poses,
            body_output: &body_output,
            translation: translation.clone(),
            errors,
        };
        let columns = self
            .losses
            .iter()
            .flat_map(|loss| loss.compute_terms(&inputs))
            .collect();
        Output {
            losses: Tensor::cat(columns, 1),
            predictions: match pass.is_training() {
                true => Vec::new(),
                false => Prediction::create_columns(
                    body_output,
                    translation,
                    Tensor::cat(keypoints, 1),
                    &camera,
                ),
            },
        }
    }

    fn prepare_validation(&self, data: &dyn Dataset) -> Result<Vec<Option<String>>> {
        let evaluators = evaluation::create_evaluators(self, data)?;
        let evaluators = self.evaluators.get_or_init(|| evaluators).iter();
        Ok(evaluators
            .map(|evaluator| evaluator.compute_digest(self))
            .collect())
    }

    fn measure_batch(&self, samples: &[Sample]) -> Vec<Vec<f32>> {
        (samples.chunk_by(|a, b| a.id.part == b.id.part))
            .flat_map(|samples| samples.chunks(evaluation::MAX_POSED_SAMPLE_COUNT))
            .flat_map(|samples| {
                self.get_evaluator(samples[0].id.part)
                    .measure_samples(self, samples)
            })
            .collect()
    }

    fn create_submission(
        &self,
        part: usize,
        measurements: &[&[f32]],
    ) -> Option<(&'static str, Vec<u8>)> {
        self.get_evaluator(part)
            .create_submission(self, measurements)
    }

    fn is_higher_better(&self, name: &str) -> Option<bool> {
        Some(metrics::is_higher_better(name))
    }

    fn metrics(&self, measurements: &[&[f32]]) -> Metrics {
        metrics::aggregate_metrics(
            measurements,
            self.body.skeleton,
            self.conventions,
            self.network.flow().is_some(),
        )
    }

    fn draw(&self, image: RgbImage, sample: Sample) -> Vec<RgbImage> {
        let prediction = Prediction::from_row(sample.prediction, self.body.skeleton);
        visualization::draw_prediction(self, &image, &prediction, &self.layout.view(sample.labels))
    }

    fn draw_labels(&self, image: RgbImage, labels: &[f32]) -> RgbImage {
        visualization::draw_labels(self, &image, &self.layout.view(labels))
    }

    fn infer(&self, pass: &Pass, images: Tensor<4>) -> Vec<Named> {
        match self.config.has_full_image_camera() {
            true => Vec::new(),
            false => self.infer_conditioned(pass, images, None),
        }
    }

    fn describe_conditioning(&self) -> Option<Conditioning> {
        self.config.has_full_image_camera().then(|| Conditioning {
            name: "box_conditioning",
            example: vec![0.0, 0.0, 0.5],
        })
    }

    fn compute_conditioning(&self, input: &PredictionInput, image: &Image) -> Vec<f32> {
        predict::compute_conditioning(self, input, image)
    }

    fn infer_conditioned(
        &self,
        pass: &Pass,
        images: Tensor<4>,
        conditioning: Option<Tensor<2>>,
    ) -> Vec<Named> {
        let [pose, betas, camera] = match self.network.forward(pass, images, conditioning) {
            HeadOutput::Deterministic(parameters) => parameters,
            HeadOutput::Distribution(flow) => [flow.compute_mode(), flow.betas, flow.camera],
        };
        let dims = [pose.dims()[0], self.body.skeleton.joint_count(), 3, 3];
        vec![
            Named::new(
                "rotations",
                pass.ops.convert_6d_rotations(pose).reshape(dims),
            ),
            Named::new("betas", betas),
            Named::new("camera", camera),
        ]
    }

    fn list_mesh_faces(&self) -> Option<&[[u32; 3]]> {
        Some(&self.body.faces)
    }

    fn infer_mesh(&self, pass: &Pass, outputs: &[Named]) -> Vec<Named> {
        mesh::infer_mesh(self, &pass.ops, outputs)
    }

    fn create_prediction_table(&self) -> Option<Box<dyn PredictionTable>> {
        Some(Box::new(predict::SubjectTable::new(self)))
    }

    fn describe_crop(&self) -> Option<serde_json::Value> {
        Some(predict::describe_crop(&self.config))
    }

    fn views(&self, input: &PredictionInput, image: &Image) -> Result<Vec<Vec<u8>>> {
        predict::preprocess_image(self, input, image)
    }

    fn answer(
        &self,
        input: &PredictionInput,
        image: &Image,
        rows: &[Vec<f32>],
        draws_overlay: bool,
    ) -> Result<PredictionResult> {
        predict::postprocess_outputs(self, input, image, rows, draws_overlay)
    }
}
