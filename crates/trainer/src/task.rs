//! The interface between the trainer and a task.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};
use baton_config::{Config, Split};
use baton_data::{Dataset, Image, Region, SampleId};
use baton_models::{FlatParameters, Pass};
use baton_onnx::{Conditioning, CustomNode, Named};
use burn::tensor::Tensor;
use image::RgbImage;

/// One term of the loss.
#[derive(Debug, Clone)]
#[doc(alias = "LossTerm")]
pub struct Term {
    /// Logged, unweighted, as `train/<name>`.
    pub name: &'static str,
    /// Its coefficient in the total loss.
    pub weight: f32,
    /// The label column that normalizes the term: the term's sum is divided by that column's sum over
    /// the global batch, clamped to at least 1. With `None`, it is divided by the number of samples.
    #[doc(alias = "normalizer_column")]
    pub per_label: Option<usize>,
    /// Whether it trains only the [discriminator](baton_models::Builder::declare_discriminator). It is then logged,
    /// but is excluded from `train/loss` or `val/loss`.
    pub trains_discriminator: bool,
}

impl Term {
    /// A term that is a mean over the global batch.
    pub fn new(name: &'static str, weight: f64) -> Self {
        Self {
            name,
            weight: weight as f32,
            per_label: None,
            trains_discriminator: false,
        }
    }
}

/// The result of a forward pass.
#[doc(alias = "ForwardOutput")]
pub struct Output {
    /// `[batch, terms]`: each sample's unweighted losses.
    pub losses: Tensor<2>,
    /// Each `[batch, any]`. Concatenated into [`Sample::prediction`], outside training steps only.
    pub predictions: Vec<Tensor<2>>,
}

impl From<Tensor<2>> for Output {
    /// Only `losses`, for a task without metrics or visualizations.
    fn from(losses: Tensor<2>) -> Self {
        Self {
            losses,
            predictions: Vec::new(),
        }
    }
}

/// One evaluated sample, on the host.
#[derive(Debug, Clone, Copy)]
#[doc(alias = "EvaluatedSample")]
pub struct Sample<'a> {
    /// Its dataset and index within its split.
    pub id: SampleId,
    /// Its row of labels.
    pub labels: &'a [f32],
    /// Its row of [`Output::predictions`].
    pub prediction: &'a [f32],
}

/// The result of a validation.
#[derive(Debug, Clone, Default)]
pub struct Metrics {
    /// Logged as `val/<name>`.
    pub values: Vec<(String, f64)>,
    /// The score that selects the best checkpoint; lower is better. With `None`, the loss is used.
    pub score: Option<f64>,
}

/// An image without labels, for `baton predict`.
#[derive(Debug, Clone, Default)]
pub struct PredictionInput {
    /// Its file.
    pub path: PathBuf,
    /// Tight boxes around its subjects, if the user or a detector gave any.
    pub boxes: Option<Vec<Region>>,
    /// The score of each of `boxes` that has one, or empty.
    pub box_scores: Vec<Option<f32>>,
    /// The camera's focal length in the image's pixels, if known.
    pub focal_length: Option<f32>,
    /// Whether its subjects are mirror images of those that the model was trained on.
    pub is_mirrored: bool,
}

/// The prediction for one [`PredictionInput`].
#[derive(Debug, Clone, Default)]
pub struct PredictionResult {
    /// The fields of the image's entry in `predictions.jsonl`.
    pub fields: serde_json::Map<String, serde_json::Value>,
    /// A detector's confident detections, as class name and box.
    pub objects: Vec<(String, Region)>,
    /// Files to write, as a suffix to the input's stem, such as `-0.obj`, and the content.
    pub files: Vec<(String, Vec<u8>)>,
    /// The image with the prediction drawn on it.
    pub overlay: Option<RgbImage>,
}

/// Collects the predictions of all images into the arrays of `predictions.npz`.
pub trait PredictionTable {
    /// Adds the image at `path` with its [`PredictionResult::fields`], or with `None` if it failed.
    fn add_image(
        &mut self,
        path: &Path,
        fields: Option<&serde_json::Map<String, serde_json::Value>>,
    );

    /// Writes the arrays of all added images to `path`.
    fn write_file(&mut self, path: &Path) -> Result<()>;
}

/// A model with its data, losses, metrics and visualizations. Its backbone is declared under `backbone`.
///
/// The first three methods are enough to train. The others add validation metrics, visualizations,
/// `baton predict` and `baton export`.
pub trait Task: Send + Sync {
    /// Opens a split's datasets, usually with [`Mix::open`](baton_data::Mix::open). Called at most once for each.
    #[doc(alias = "open_dataset")]
    fn data(&self, split: Split) -> Result<Option<Arc<dyn Dataset>>>;

    /// The columns of [`Output::losses`].
    #[doc(alias = "list_loss_terms")]
    fn terms(&self) -> Vec<Term>;

    /// `images` is standardized `[batch, height, width, 3]` and `labels` is `[batch, label_len]`.
    ///
    /// A CUDA graph captures this once and replays it, so it must not read tensors back or upload any.
    fn forward(&self, pass: &Pass, images: Tensor<4>, labels: Tensor<2>) -> Output;

    /// Data-dependent initialization of the weights of step 0. `batches` lazily yields the labels of the
    /// run's global batches, from the first.
    fn initialize(
        &self,
        _weights: &mut FlatParameters<Vec<f32>>,
        _batches: &mut dyn Iterator<Item = Result<Vec<f32>>>,
    ) -> Result<()> {
        Ok(())
    }

    /// Whether [`initialize`](Self::initialize) reads or writes the parameter with this name. The others
    /// are zeros there, and take no host memory.
    fn is_initialized_from_data(&self, _parameter_name: &str) -> bool {
        true
    }

    /// The names of the model's classes. They become `MODEL.CLASSES` in its checkpoints, so that
    /// a later command need not find them in the training data again. See [`with_classes`] for packs.
    #[doc(alias = "class_names")]
    fn classes(&self) -> &[String] {
        &[]
    }

    /// The config key and [digest](baton_data::Digester) of each input besides the datasets that
    /// determines the result, such as a body model. A resume compares these instead of the paths.
    fn get_input_digests(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Whether this is a built-in task with a program's additions, which may read custom keys. A change
    /// to such a key then counts as a changed model, as it always does with `MODEL.TASK: custom`.
    fn is_extended(&self) -> bool {
        false
    }

    /// Whether a sample's losses are independent of the other samples in its batch, batch norm aside.
    /// `TRAIN.ACCUMULATE: auto` splits the batch of a custom or extended task only if they are.
    fn has_independent_samples(&self) -> bool {
        false
    }

    /// The task's custom keys, or sections of them, that may change on a resume. A change to any
    /// other custom key counts as a changed model.
    fn list_free_keys(&self) -> Vec<String> {
        Vec::new()
    }

    /// Whether a higher value of the metric `name` is better, for `GENERAL.BEST_METRIC`.
    fn is_higher_better(&self, _name: &str) -> Option<bool> {
        None
    }

    /// Loads what the metrics of the validation sets in `data` need. Called once, before any sample is measured.
    ///
    /// Returns for each set a digest of whatever defines its score besides its labels and config entry, if
    /// anything does. Scores with different digests are never compared.
    fn prepare_validation(&self, _data: &dyn Dataset) -> Result<Vec<Option<String>>> {
        Ok(Vec::new())
    }

    /// Computes the values of one validation sample that [`metrics`](Self::metrics) aggregates. Their
    /// number may vary.
    #[doc(alias = "compute_sample_metrics")]
    fn measure(&self, _sample: Sample) -> Vec<f32> {
        Vec::new()
    }

    /// The result of [`measure`](Self::measure) for each sample of a batch.
    fn measure_batch(&self, samples: &[Sample]) -> Vec<Vec<f32>> {
        samples.iter().map(|&sample| self.measure(sample)).collect()
    }

    /// The name and content of the file that a benchmark's server accepts, if validation set `part` has one.
    /// `measurements` are those of its samples, in order.
    fn create_submission(
        &self,
        _part: usize,
        _measurements: &[&[f32]],
    ) -> Option<(&'static str, Vec<u8>)> {
        None
    }

    /// Aggregates the per-sample values of all ranks into metrics.
    #[doc(alias = "aggregate_metrics")]
    fn metrics(&self, _measurements: &[&[f32]]) -> Metrics {
        Metrics::default()
    }

    /// Visualizations of one sample and its prediction, to be shown side by side. All have one size.
    #[doc(alias = "draw_prediction")]
    fn draw(&self, _image: RgbImage, _sample: Sample) -> Vec<RgbImage> {
        Vec::new()
    }

    /// A sample with its labels drawn on it, for `baton preview`. The result may be upscaled.
    fn draw_labels(&self, image: RgbImage, _labels: &[f32]) -> RgbImage {
        image
    }

    /// The forward pass without labels, which `baton predict` runs and `baton export` writes.
    fn infer(&self, _pass: &Pass, _images: Tensor<4>) -> Vec<Named> {
        Vec::new()
    }

    /// The network's second input in `baton predict` and `baton export`, if it needs more than the image.
    fn describe_conditioning(&self) -> Option<Conditioning> {
        None
    }

    /// The values of that input for all [`views`](Self::views) of `image`, concatenated.
    fn compute_conditioning(&self, _input: &PredictionInput, _image: &Image) -> Vec<f32> {
        Vec::new()
    }

    /// [`infer`](Self::infer) with that input, `[batch, len]`, if the task has one.
    fn infer_conditioned(
        &self,
        pass: &Pass,
        images: Tensor<4>,
        _conditioning: Option<Tensor<2>>,
    ) -> Vec<Named> {
        self.infer(pass, images)
    }

    /// The network up to a final layer that the inference runtime implements, if it can be exported that
    /// way.
    fn infer_into_node(&self, _pass: &Pass, _images: Tensor<4>) -> Option<CustomNode> {
        None
    }

    /// The triangles of the mesh that `baton export --mesh` adds, if the task has one.
    fn list_mesh_faces(&self) -> Option<&[[u32; 3]]> {
        None
    }

    /// The outputs that `baton export --mesh` adds to the `outputs` of [`infer`](Self::infer).
    fn infer_mesh(&self, _pass: &Pass, _outputs: &[Named]) -> Vec<Named> {
        Vec::new()
    }

    /// An empty table, if `baton predict` writes `predictions.npz` for this task.
    fn create_prediction_table(&self) -> Option<Box<dyn PredictionTable>> {
        None
    }

    /// The parameters of [`views`](Self::views), which an export stores as its `crop` property.
    fn describe_crop(&self) -> Option<serde_json::Value> {
        None
    }

    /// Preprocesses `image` into one network input per subject, each `[height, width, 3]` at the model's
    /// input size.
    #[doc(alias = "preprocess_image")]
    fn views(&self, _input: &PredictionInput, _image: &Image) -> Result<Vec<Vec<u8>>> {
        bail!("this task cannot predict")
    }

    /// Postprocesses `rows`, which contain the concatenated outputs of [`infer`](Self::infer) for each
    /// view of `input`. The result needs an overlay only if `draws_overlay` is set.
    #[doc(alias = "postprocess_outputs")]
    fn answer(
        &self,
        _input: &PredictionInput,
        _image: &Image,
        _rows: &[Vec<f32>],
        _draws_overlay: bool,
    ) -> Result<PredictionResult> {
        bail!("this task cannot predict")
    }
}

/// `config` with `classes`, unless there are none, as its `MODEL.CLASSES`. Given this config,
/// [`Mix::open`](baton_data::Mix::open) records them in packs, and rejects a pack with different classes.
#[doc(alias = "set_class_names")]
pub fn with_classes(config: &Config, classes: &[String]) -> Result<Config> {
    if classes.is_empty() || classes == config.model.classes {
        return Ok(config.clone());
    }
    Ok(config.with("MODEL.CLASSES", classes.into())?)
}
