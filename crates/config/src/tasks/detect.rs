//! The keys of detection.

use std::path::PathBuf;

use serde_json::Value as Json;

use super::{DatasetKind, DatasetSchema, PathUse, Settings, TaskSchema};
use crate::error::{Error, Origin, Result};
use crate::field::Field;
use crate::node::{Node, Value};
use crate::requests::{KeyKind, Rule};
use crate::schema::{choice, section};

pub(super) const SCHEMA: TaskSchema = TaskSchema {
    key_patterns: &[
        "DETECT",
        "DATASETS.CONFIG.DO_FLIP",
        "DATASETS.CONFIG.FLIP_AUG_RATE",
    ],
    loss_weight_patterns: &[("DETECT.LOC_WEIGHT", &["DETECT.CODE_TYPE"])],
    datasets: &[
        DatasetSchema {
            dataset_file: PathUse::Optional,
            exclusive_keys: &["ANNOTATION_DIR"],
            ..DatasetSchema::new(DatasetKind::Voc)
        },
        DatasetSchema::new(DatasetKind::CocoBoxes),
    ],
    list_rules,
    ..TaskSchema::EMPTY
};

fn list_rules(settings: &Settings) -> Vec<Rule> {
    let is_read = settings.detect.visualize;
    vec![Rule::new(
        "DETECT.SAVE_FILE",
        KeyKind::Other,
        is_read,
        "DETECT.VISUALIZE: true",
    )]
}

choice! {
    /// How four offsets encode a box relative to a prior.
    pub enum CodeType {
        /// Each edge moves by a fraction of the image.
        Corner = "CORNER",
        /// The center moves by a fraction of the prior, and the size is scaled by an exponential.
        CenterSize = "CENTER_SIZE",
        /// Each edge moves by a fraction of the prior.
        CornerSize = "CORNER_SIZE",
    }
}

/// Converts from Caffe's numeric codes.
impl TryFrom<i64> for CodeType {
    type Error = Error;

    fn try_from(number: i64) -> Result<Self> {
        match number {
            1 => Ok(Self::Corner),
            2 => Ok(Self::CenterSize),
            3 => Ok(Self::CornerSize),
            _ => {
                let expected = "1 (CORNER), 2 (CENTER_SIZE) or 3 (CORNER_SIZE)";
                let message = format!("code_type is {number}; expected {expected}");
                Err(Origin::new("DetectionOutput").build_error("", message))
            }
        }
    }
}

section! {
    /// The `DETECT` section.
    pub struct Detect {
        /// The weight of the localization loss, relative to the classification loss.
        loc_weight: f64 = "1", AtLeast(0), Free;
        /// The minimum IoU at which a prior is matched to an object.
        overlap_threshold: f64 = "0.5", PositiveFraction, Free;
        /// Hard negative mining: the number of background priors in the loss per matched prior of their image.
        neg_pos_ratio: f64 = "3", AtLeast(0), Free;
        /// The maximum number of objects in one image. An image with more is an error.
        max_objects: usize = "1000", Between(1, 100_000), Free;
        /// The number of labels, including the background. It is derived from the classes; if set, it must match.
        num_classes: Option<usize> = "null", AtLeast(1), Free;
        /// One box for each prior. If false, one for each prior and label.
        share_location: bool = "true", Any, Fixed;
        /// The background's label, which the classes' labels skip. With -1 it has none, and its score is not output.
        background_label_id: i64 = "0", AtLeast(-1), Fixed;
        /// How offsets encode a box relative to a prior.
        code_type: CodeType = "CENTER_SIZE", Any, Fixed;
        /// Offsets are not multiplied by `PRIORS.VARIANCE`.
        variance_encoded_in_target: bool = "false", Any, Fixed;
        /// A detection's score must be above this.
        confidence_threshold: f64 = "0.01", Between(0, 1), Free;
        /// The number of candidates per class that enter non-maximum suppression; -1 is all.
        top_k: i64 = "400", AtLeast(-1), Free;
        /// A box is suppressed by a higher-scoring box of its class if their IoU is above this.
        nms_threshold: f64 = "0.45", AtLeast(0), Free;
        /// After each kept box, a threshold above 0.5 is multiplied by this.
        eta: f64 = "1", PositiveFraction, Free;
        /// The number of detections per image that remain after suppression; -1 is all.
        keep_top_k: i64 = "200", AtLeast(-1), Free;
        /// `baton predict` always draws its detections, and also writes them to `SAVE_FILE`.
        visualize: bool = "false", Any, Free;
        /// The minimum score of a detection that is drawn, or passed to another model.
        visualize_threshold: f64 = "0.6", Between(0, 1), Free;
        /// Where `VISUALIZE` writes its images: `seen.png` gives `seen-000000.png`, and so on.
        save_file: Option<PathBuf> = "null", Any, Free;
        /// The feature maps, and the prior boxes on them.
        priors: DetectPriors = "{}", Any, Fixed;
        /// SSD's augmentation. Flipping follows `DATASETS.CONFIG.DO_FLIP` and `FLIP_AUG_RATE`.
        augment: DetectAugment = "{}", Any, Fixed;
    }
}

section! {
    /// The `DETECT.PRIORS` section. Lists have an item for each feature map, from fine to coarse, or one for all.
    pub struct DetectPriors {
        /// The number of feature maps after the backbone's maps, each half the size of the last. Unset, until no side is above 2.
        extra_maps: Option<usize> = "null", Between(0, 12), Fixed;
        /// The sides of the square priors, in input pixels. Unset, 30 (clamped to between 10% and 20% of the input's shorter side), twice that, then up in equal steps.
        min_sizes: Option<PerFeatureMap> = "null", Between(1, 100_000), Fixed;
        /// Each adds a square of side `sqrt(min * max)`; `[]` adds none. Unset, the next larger of all `MIN_SIZES`.
        max_sizes: Option<PerFeatureMap> = "null", Between(1, 100_000), Fixed;
        /// The aspect ratios (width / height) in addition to 1. Unset, 2 on the first map and the last two, and 2 and 3 between.
        aspect_ratios: Option<PerFeatureMap> = "null", Positive, Fixed;
        /// The stride between cells, in input pixels. Unset, the input's side divided by the map's side.
        steps: Option<Vec<f64>> = "null", Positive, Fixed;
        /// Also use each aspect ratio's reciprocal.
        flip: bool = "true", Any, Fixed;
        /// Clip the priors to the image.
        clip: bool = "false", Any, Fixed;
        /// The position of a prior's center within its cell.
        offset: f64 = "0.5", Between(0, 1), Fixed;
        /// The scale factors of the four offsets, or one for all.
        variance: Vec<f64> = "[0.1, 0.1, 0.2, 0.2]", Positive, Fixed;
    }
}

section! {
    /// The `DETECT.AUGMENT` section. Each color jitter, and zooming out, is applied with probability 0.5.
    pub struct DetectAugment {
        /// The maximum brightness shift, on a scale of 0 to 255.
        brightness: f64 = "32", Between(0, 255), Fixed;
        /// All channels are multiplied by a random factor within this distance of 1.
        contrast: f64 = "0.5", Between(0, 1), Fixed;
        /// The saturation is multiplied by a random factor within this distance of 1.
        saturation: f64 = "0.5", Between(0, 1), Fixed;
        /// The maximum hue shift, on OpenCV's scale of 0 to 180.
        hue: f64 = "18", Between(0, 90), Fixed;
        /// The image is placed on a canvas of the mean color up to this many times its side; 1 disables this.
        max_zoom_out: f64 = "4", Between(1, 16), Fixed;
        /// The minimum side of a crop, as a fraction of the canvas's side; 1 disables this.
        min_crop: f64 = "0.3", Predicate("from 0.01 to 1", |x| (0.01..=1.0).contains(&x)), Fixed;
    }
}

/// A list with a number, or a list of numbers, for each feature map.
#[derive(Clone, Debug, PartialEq)]
pub struct PerFeatureMap(pub Vec<Vec<f64>>);

impl Field for PerFeatureMap {
    fn describe_type() -> String {
        "a list of numbers, or of lists of numbers".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        let maps = match &node.value {
            Value::List(items) => (items.iter())
                .map(|item| Vec::<f64>::read(item, key))
                .collect::<Result<_>>()?,
            _ => Vec::<f64>::read(node, key)?
                .map(|numbers| numbers.into_iter().map(|number| vec![number]).collect()),
        };
        Ok(maps.map(Self))
    }

    fn to_json(&self) -> Json {
        self.0.clone().into()
    }
}
