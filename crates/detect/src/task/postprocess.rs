//! Converts the network's outputs to detections.

use baton_models::Pass;
use burn::tensor::{Tensor, activation};
use image::RgbImage;

use super::Ssd;
use crate::boxes::{clip_box, has_area};
use crate::coding::OutputEncoding;
use crate::visualization::draw_detection;
use crate::{BoxCoder, Corners, Detection};

impl Ssd {
    /// The priors for the model's evaluation input size.
    pub(super) fn priors(&self) -> &[Corners] {
        self.transform.matchers[&self.transform.config.model.size()].priors()
    }

    /// The offsets, `[batch, boxes, 4]`, and the labels' scores, `[batch, priors, labels]`.
    pub(super) fn compute_offsets_and_scores(
        &self,
        pass: &Pass,
        images: Tensor<4>,
    ) -> [Tensor<3>; 2] {
        let [offsets, logits] = self.network.forward(pass, images);
        let (column_count, label_count) = (
            self.transform.encoding.column_count,
            self.output.parameters().num_classes,
        );
        let [offsets, logits] = [(offsets, 4), (logits, column_count)].map(|(values, width)| {
            let [batch, len] = values.dims();
            values.reshape([batch, len / width, width])
        });
        let scores = activation::softmax(logits, 2);
        [
            offsets,
            if label_count < column_count {
                scores.narrow(2, 0, label_count)
            } else {
                scores
            },
        ]
    }

    /// Applies non-maximum suppression, clips the boxes and maps labels to class indices.
    pub(super) fn postprocess_boxes(&self, boxes: &[Corners], scores: &[f32]) -> Vec<Detection> {
        let finalize_detection = |detection: Detection| Detection {
            label: self.transform.encoding.label_to_class(detection.label),
            corners: clip_box(detection.corners),
            ..detection
        };
        self.output
            .select_detections(boxes, scores)
            .into_iter()
            .map(finalize_detection)
            .collect()
    }

    /// The detections in a row of [`Task::forward`]'s predictions, for an input with these `priors`.
    pub(super) fn decode_prediction(
        &self,
        priors: &[Corners],
        prediction: &[f32],
    ) -> Vec<Detection> {
        let (
            OutputEncoding {
                column_count,
                code_type,
                variance,
                ..
            },
            parameters,
        ) = (self.transform.encoding, self.output.parameters());
        let boxes_per_prior = parameters.boxes_per_prior();
        let (offsets, scores) = prediction.split_at(priors.len() * boxes_per_prior * 4);
        let boxes: Vec<_> = (offsets.as_chunks().0.iter().enumerate())
            .map(|(index, &offsets)| {
                code_type.decode(priors[index / boxes_per_prior], variance, offsets)
            })
            .collect();
        if parameters.num_classes == column_count {
            return self.postprocess_boxes(&boxes, scores);
        }
        let label_scores: Vec<_> = scores
            .chunks(column_count)
            .map(|row| &row[..column_count - 1])
            .collect();
        self.postprocess_boxes(&boxes, &label_scores.concat())
    }

    /// The detections to draw, by ascending score, so that the best is drawn on top.
    pub(super) fn filter_for_visualization(
        &self,
        mut detections: Vec<Detection>,
    ) -> Vec<Detection> {
        let min_score = self.output.parameters().visualize_threshold;
        detections.retain(|detection| detection.score >= min_score && has_area(detection.corners));
        detections.sort_by(|a, b| a.score.total_cmp(&b.score));
        detections
    }

    pub(super) fn draw_detections(
        &self,
        mut canvas: RgbImage,
        detections: &[Detection],
    ) -> RgbImage {
        for detection in detections {
            draw_detection(&mut canvas, detection, &self.transform.classes);
        }
        canvas
    }
}
