//! Caffe-SSD's `DetectionOutput` layer: from offsets and scores to boxes.

mod nms;
mod parameters;

use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result, ensure};
use baton_trainer::outputs::{Destination, write_image};
use image::RgbImage;
use rayon::prelude::*;

pub use parameters::Parameters;

use crate::boxes::has_area;
use crate::{BoxCoder, CodeType, Corners, visualization};

/// `[image, label, score, xmin, ymin, xmax, ymax]`
pub type DetectionRow = [f32; 7];

/// A detected box.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Detection {
    /// The predicted label.
    pub label: usize,
    /// The confidence score.
    pub score: f32,
    /// The bounding box.
    pub corners: Corners,
}

/// Decodes boxes, applies non-maximum suppression per label, and keeps the highest scores.
///
/// ```
/// use baton_detect::{DetectionOutput, Parameters};
///
/// let layer = DetectionOutput::new(Parameters { confidence_threshold: 0.5, ..Parameters::new(2) })?;
/// // One prior and its variances, no offsets, and the scores of the background and of label 1.
/// let priors = [0.2, 0.2, 0.6, 0.6, 0.1, 0.1, 0.2, 0.2];
/// let rows = layer.forward(&[0.0; 4], &[0.1, 0.9], &priors)?;
/// assert_eq!(rows, [[0.0, 1.0, 0.9, 0.2, 0.2, 0.6, 0.6]]);
/// # anyhow::Ok(())
/// ```
#[derive(Debug)]
pub struct DetectionOutput {
    parameters: Parameters,
    /// The number of frames written.
    frame_count: AtomicUsize,
}

impl DetectionOutput {
    /// Fails with the name of the first invalid parameter.
    pub fn new(parameters: Parameters) -> Result<Self> {
        parameters.validate()?;
        Ok(Self {
            parameters,
            frame_count: AtomicUsize::new(0),
        })
    }

    /// The layer's parameters.
    pub fn parameters(&self) -> &Parameters {
        &self.parameters
    }

    /// Runs the layer on flat tensors. Images are processed in parallel.
    ///
    /// - `loc` is `[images, priors, boxes per prior, 4]`.
    /// - `conf` is `[images, priors, num_classes]`, after any softmax. A NaN is never detected.
    /// - `priors` is `[2, priors, 4]`: the corners, then the variances.
    ///
    /// Rows are sorted by image, label, descending score and prior index. Boxes are not clipped. If no
    /// image has a detection, each gets the row `[image, -1, -1, -1, -1, -1, -1]`.
    pub fn forward(&self, loc: &[f32], conf: &[f32], priors: &[f32]) -> Result<Vec<DetectionRow>> {
        let parameters = &self.parameters;
        let (boxes_per_prior, code_type) = (parameters.boxes_per_prior(), parameters.code_type);
        let (prior_count, image_count) =
            self.check_input_lengths(loc.len(), conf.len(), priors.len())?;
        let (priors, variances) = priors.as_chunks::<4>().0.split_at(prior_count);
        if let Some(empty_index) = priors.iter().position(|&prior| !has_area(prior)) {
            ensure!(
                code_type == CodeType::Corner,
                "prior {empty_index} is {:?}; this code_type needs a width and a height above 0",
                priors[empty_index]
            );
        }
        let inputs = (loc
            .as_chunks::<4>()
            .0
            .par_chunks(prior_count * boxes_per_prior))
        .zip(conf.par_chunks(conf.len() / image_count));
        let mut rows: Vec<DetectionRow> = (inputs.enumerate())
            .flat_map_iter(|(image_index, (offsets, scores))| {
                let detections =
                    nms::select_detections(parameters, scores, |prior_index, box_index| {
                        let variance = match parameters.variance_encoded_in_target {
                            true => [1.0; 4],
                            false => variances[prior_index],
                        };
                        code_type.decode(
                            priors[prior_index],
                            variance,
                            offsets[prior_index * boxes_per_prior + box_index],
                        )
                    });
                detections.into_iter().map(move |detection| {
                    let [left, top, right, bottom] = detection.corners;
                    [
                        image_index as f32,
                        detection.label as f32,
                        detection.score,
                        left,
                        top,
                        right,
                        bottom,
                    ]
                })
            })
            .collect();
        if rows.is_empty() {
            rows.extend(
                (0..image_count)
                    .map(|image_index| [image_index as f32, -1.0, -1.0, -1.0, -1.0, -1.0, -1.0]),
            );
        }
        Ok(rows)
    }

    /// Validates the input lengths, and returns the numbers of priors and of images.
    fn check_input_lengths(
        &self,
        loc_len: usize,
        conf_len: usize,
        priors_len: usize,
    ) -> Result<(usize, usize)> {
        let (class_count, boxes_per_prior) = (
            self.parameters.num_classes,
            self.parameters.boxes_per_prior(),
        );
        ensure!(
            priors_len > 0 && priors_len.is_multiple_of(8),
            "priors has {priors_len} values; expected 4 corners and 4 variances for each prior"
        );
        let prior_count = priors_len / 8;
        let score_count = prior_count.saturating_mul(class_count);
        ensure!(
            u32::try_from(score_count).is_ok(),
            "{prior_count} priors of {class_count} classes exceed the limit of {} scores per image",
            u32::MAX
        );
        ensure!(
            conf_len > 0 && conf_len.is_multiple_of(score_count),
            "conf has {conf_len} values; expected {score_count} for each image: {prior_count} priors x {class_count} classes"
        );
        let image_count = conf_len / score_count;
        ensure!(
            loc_len == image_count * prior_count * boxes_per_prior * 4,
            "loc has {loc_len} values; expected {image_count} images x {prior_count} priors x {boxes_per_prior} boxes x 4"
        );
        Ok((prior_count, image_count))
    }

    /// The detections of one image whose `boxes` (`[priors, boxes per prior]`) are already decoded.
    pub(crate) fn select_detections(&self, boxes: &[Corners], scores: &[f32]) -> Vec<Detection> {
        let boxes_per_prior = self.parameters.boxes_per_prior();
        nms::select_detections(&self.parameters, scores, |prior_index, box_index| {
            boxes[prior_index * boxes_per_prior + box_index]
        })
    }

    /// If `visualize` is true, draws the `rows` whose score is at least `visualize_threshold` on their
    /// `images`, and writes the images to `save_file`. A label without an entry in `names` is shown as
    /// its index.
    pub fn visualize(
        &self,
        rows: &[DetectionRow],
        images: &mut [RgbImage],
        names: &[String],
    ) -> Result<()> {
        if !self.parameters.visualize {
            return Ok(());
        }
        let image_count = images.len();
        for &[image_index, label, score, left, top, right, bottom] in rows {
            let frame = (images.get_mut(image_index as usize)).with_context(|| {
                format!("a row refers to image {image_index}, but there are {image_count} images")
            })?;
            if label >= 0.0 && score >= self.parameters.visualize_threshold {
                let corners = [left, top, right, bottom];
                visualization::draw_detection(
                    frame,
                    &Detection {
                        label: label as usize,
                        score,
                        corners,
                    },
                    names,
                );
            }
        }
        images.iter().try_for_each(|image| self.save_frame(image))
    }

    /// Writes the next frame of `save_file`, if that is set and `visualize` is true.
    pub(crate) fn save_frame(&self, frame: &RgbImage) -> Result<()> {
        let Parameters {
            visualize: true,
            save_file: Some(file),
            ..
        } = &self.parameters
        else {
            return Ok(());
        };
        let mut name = file.file_stem().unwrap_or_default().to_owned();
        name.push(format!(
            "-{:06}.",
            self.frame_count.fetch_add(1, Ordering::Relaxed)
        ));
        name.push(file.extension().unwrap_or_default());
        let path = file.with_file_name(name);
        Destination::open("visualize", &path)
            .and_then(|destination| write_image(destination, frame))
            .context("save_file")
    }
}
