//! The layer's 13 parameters.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use baton_config::Config;
use baton_trainer::Attribute;
use image::ImageFormat;

use crate::CodeType;

/// The parameters of [`DetectionOutput`](crate::DetectionOutput), under Caffe's names.
#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    /// The number of labels, with the background.
    pub num_classes: usize,
    /// One box for each prior. If false, one for each prior and label.
    pub share_location: bool,
    /// The label that is never output, or -1 for none.
    pub background_label_id: i64,
    /// A box is suppressed by a higher-scoring box of its label if their IoU is above this.
    pub nms_threshold: f32,
    /// The maximum number of candidates per label before suppression, or -1 for all.
    pub top_k: i64,
    /// After each kept box, a label's threshold is multiplied by this while it is above 0.5.
    pub eta: f32,
    /// How offsets move a prior to a box.
    pub code_type: CodeType,
    /// Treat all variances as 1.
    pub variance_encoded_in_target: bool,
    /// The maximum number of detections per image after suppression, or -1 for all.
    pub keep_top_k: i64,
    /// A detection's score must be above this.
    pub confidence_threshold: f32,
    /// Whether [`visualize`](crate::DetectionOutput::visualize) draws.
    pub visualize: bool,
    /// The minimum score that is drawn.
    pub visualize_threshold: f32,
    /// The path of the visualizations. Caffe writes a video; here each frame is an image file, so
    /// `out.png` gives `out-000000.png`, `out-000001.png` and so on.
    pub save_file: Option<PathBuf>,
}

impl Parameters {
    /// Caffe's defaults.
    pub fn new(num_classes: usize) -> Self {
        Self {
            num_classes,
            share_location: true,
            background_label_id: 0,
            nms_threshold: 0.3,
            top_k: -1,
            eta: 1.0,
            code_type: CodeType::Corner,
            variance_encoded_in_target: false,
            keep_top_k: -1,
            confidence_threshold: f32::MIN,
            visualize: false,
            visualize_threshold: 0.6,
            save_file: None,
        }
    }

    /// Reads the output layer's `DETECT` keys, for a model with `class_count` classes.
    pub(crate) fn from_config(config: &Config, class_count: usize) -> Result<Self> {
        let detect_config = &config.detect;
        let num_classes = class_count + usize::from(detect_config.background_label_id >= 0);
        if let Some(configured) = detect_config.num_classes {
            ensure!(
                configured == num_classes,
                "NUM_CLASSES is {configured}, but the model's {class_count} classes make {num_classes} labels \
             with BACKGROUND_LABEL_ID {}; remove the key, or list the classes in MODEL.CLASSES",
                detect_config.background_label_id
            );
        }
        Ok(Self {
            num_classes,
            share_location: detect_config.share_location,
            background_label_id: detect_config.background_label_id,
            nms_threshold: detect_config.nms_threshold as f32,
            top_k: detect_config.top_k,
            eta: detect_config.eta as f32,
            code_type: detect_config.code_type,
            variance_encoded_in_target: detect_config.variance_encoded_in_target,
            keep_top_k: detect_config.keep_top_k,
            confidence_threshold: detect_config.confidence_threshold as f32,
            visualize: detect_config.visualize,
            visualize_threshold: detect_config.visualize_threshold as f32,
            save_file: detect_config.save_file.clone(),
        })
    }

    /// The number of boxes per prior.
    pub fn boxes_per_prior(&self) -> usize {
        if self.share_location {
            1
        } else {
            self.num_classes
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let (class_count, background) = (self.num_classes, self.background_label_id);
        ensure!(
            class_count > 0,
            "num_classes is 0; expected 1 or more, with the background"
        );
        ensure!(
            background == -1 || usize::try_from(background).is_ok_and(|label| label < class_count),
            "background_label_id is {background}; expected -1 for none, or a label from 0 to {}",
            class_count - 1
        );
        let (nms, eta) = (self.nms_threshold, self.eta);
        ensure!(nms >= 0.0, "nms_threshold is {nms}; expected 0 or more");
        ensure!(
            eta > 0.0 && eta <= 1.0,
            "eta is {eta}; expected above 0 and at most 1"
        );
        for (name, limit) in [("top_k", self.top_k), ("keep_top_k", self.keep_top_k)] {
            ensure!(
                limit >= -1,
                "{name} is {limit}; expected 0 or more, or -1 for no limit"
            );
        }
        for (name, threshold) in [
            ("confidence_threshold", self.confidence_threshold),
            ("visualize_threshold", self.visualize_threshold),
        ] {
            ensure!(!threshold.is_nan(), "{name} is NaN; expected a number");
        }
        if let Some(file) = self.save_file.as_ref().filter(|_| self.visualize) {
            ensure!(
                ImageFormat::from_path(file).is_ok_and(|format| format.writing_enabled()),
                "save_file is {file:?}; expected an image file name, such as out.png or out.jpg, since no video is written"
            );
        }
        Ok(())
    }

    /// All parameters, as the attributes of an ONNX node that TNN's converter reads.
    pub fn attributes(&self) -> Vec<(&'static str, Attribute)> {
        use Attribute::{Float, Int, Text};
        let caffe_code_type = match self.code_type {
            CodeType::Corner => 1,
            CodeType::CenterSize => 2,
            CodeType::CornerSize => 3,
        };
        let file = self.save_file.clone().unwrap_or_default();
        vec![
            ("num_classes", Int(self.num_classes as i64)),
            ("share_location", Int(self.share_location.into())),
            ("background_label_id", Int(self.background_label_id)),
            ("nms_threshold", Float(self.nms_threshold)),
            ("top_k", Int(self.top_k)),
            ("eta", Float(self.eta)),
            ("code_type", Int(caffe_code_type)),
            (
                "variance_encoded_in_target",
                Int(self.variance_encoded_in_target.into()),
            ),
            ("keep_top_k", Int(self.keep_top_k)),
            ("confidence_threshold", Float(self.confidence_threshold)),
            ("visualize", Int(self.visualize.into())),
            ("visualize_threshold", Float(self.visualize_threshold)),
            ("save_file", Text(file.to_string_lossy().into())),
        ]
    }
}
