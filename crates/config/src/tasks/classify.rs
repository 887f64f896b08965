//! The keys of classification.

use std::str::FromStr;

use serde_json::Value as Json;

use super::{DatasetKind, DatasetSchema, PathUse, TaskSchema};
use crate::error::{Error, Origin, Result};
use crate::field::Field;
use crate::keys::Violation;
use crate::node::{Node, Value};
use crate::schema::{choice, section};

pub(super) const SCHEMA: TaskSchema = TaskSchema {
    key_patterns: &["CLASSIFY", "DATASETS.*.*.CLASS_MAP"],
    equivalent_keys: &[
        ("DATASETS.CONFIG.DO_FLIP", "CLASSIFY.FLIP_RATE"),
        ("DATASETS.CONFIG.FLIP_AUG_RATE", "CLASSIFY.FLIP_RATE"),
    ],
    datasets: &[
        DatasetSchema {
            dataset_file: PathUse::Unused,
            ..DatasetSchema::new(DatasetKind::ImageFolder)
        },
        DatasetSchema::new(DatasetKind::ImageList),
    ],
    apply_defaults,
    find_violation: |settings| settings.classify.find_violation(),
    ..TaskSchema::EMPTY
};

/// A class label is invariant to rotation, and `predict` applies the EXIF orientation.
fn apply_defaults(root: &mut Node) {
    if let Some(task) = root
        .find_set("MODEL.TASK")
        .filter(|task| task.has_text("classify"))
    {
        let value = Value::from_plain_scalar("true").into_node(&task.origin);
        root.set_default("DATASETS.EXIF_ORIENTATION", value);
    }
}

choice! {
    /// How the network's input is cropped from an image.
    pub enum CropMode {
        /// torchvision's random resized crop. Evaluation resizes and crops the center.
        Resized = "resized",
        /// Evaluation's center crop, in training too.
        Center = "center",
        /// A random crop of the padded image, for small images.
        Padded = "padded",
        /// MNN's window of fixed fractions, stretched by one bilinear warp.
        Mnn = "mnn",
    }
}

choice! {
    /// One of AutoAugment's learned policies.
    pub enum Policy {
        /// Learned on ImageNet.
        ImageNet = "imagenet",
        /// Learned on CIFAR-10.
        Cifar10 = "cifar10",
        /// Learned on SVHN.
        Svhn = "svhn",
    }
}

choice! {
    /// The interpolation filter.
    pub enum Interpolation {
        /// The nearest pixel.
        Nearest = "nearest",
        /// Linear interpolation over 2 x 2 pixels.
        Bilinear = "bilinear",
        /// Cubic interpolation over 4 x 4 pixels.
        Bicubic = "bicubic",
        /// The mean over an output pixel's area, which is `Bilinear` where the scale stays 1.
        Area = "area",
    }
}

section! {
    /// The `CLASSIFY` section.
    pub struct Classify {
        /// An image may have several classes, each with an independent probability.
        multi_label: bool = "false", Any, Fixed;
        /// The fraction of each target that is distributed uniformly over all classes, or with `MULTI_LABEL`
        /// over each class's positive and negative label.
        label_smoothing: f64 = "0", Fraction, Free;
        /// Load the classifier from `MODEL.BACKBONE.PRETRAINED_WEIGHTS` too. It must have as many classes.
        pretrained_head: bool = "false", Any, Fixed;
        /// How the network's input is cropped from an image.
        crop_mode: CropMode = "resized", Any, Fixed;
        /// `resized`: the minimum and maximum fraction of the image's area in a crop. Unset, 0.08 and 1.
        crop_scale: Option<[f64; 2]> = "null", PositiveFraction, Fixed;
        /// `resized`: the minimum and maximum aspect ratio (width / height) of a crop. Unset, 3/4 and 4/3.
        crop_ratio: Option<[f64; 2]> = "null", Predicate("from 0.01 to 100", |x| (0.01..=100.0).contains(&x)), Fixed;
        /// `resized` and `center`: the fraction of the shorter side that the center crop keeps. Unset, 0.875.
        center_fraction: Option<f64> = "null", Predicate("from 0.01 to 1", |x| (0.01..=1.0).contains(&x)), Fixed;
        /// `padded`: the black pixels added on each side before the random crop. Unset, 4.
        crop_padding: Option<usize> = "null", Between(0, 4096), Fixed;
        /// `mnn`: the window's fraction of the image's height and of its width. Unset, 1 and 1.
        crop_fraction: Option<[f64; 2]> = "null", PositiveFraction, Fixed;
        /// `mnn`: in training the window has a random position instead of being centered.
        random_crop: bool = "false", Any, Fixed;
        /// The resize filter, in every mode but `mnn`. Unset, `bilinear`.
        resize_filter: Option<Interpolation> = "null", Any, Fixed;
        /// The probability that a training image is flipped horizontally. Unset, 0.5, or 0 for `mnn`.
        flip_rate: Option<f64> = "null", Between(0, 1), Fixed;
        /// The AutoAugment policy for training images. Unset, it is disabled.
        auto_augment: Option<Policy> = "null", Any, Fixed;
        /// The interpolation of AutoAugment's shears and rotations. Unset, `nearest`.
        augment_interpolation: Option<Interpolation> = "null", Any, Fixed;
        /// The fill color of AutoAugment's geometric transforms. Unset, black.
        augment_fill: Option<Fill> = "null", Any, Fixed;
    }
}

impl Classify {
    fn find_violation(&self) -> Violation {
        use CropMode::*;
        const RESIZED: &str = "takes effect only with CLASSIFY.CROP_MODE: resized";
        const MNN: &str = "takes effect only with CLASSIFY.CROP_MODE: mnn";
        const POLICY: &str =
            "takes effect only with CLASSIFY.AUTO_AUGMENT: imagenet, cifar10 or svhn";
        const ORDER: &str = "expected the minimum first";
        let (mode, has_no_policy) = (self.crop_mode, self.auto_augment.is_none());
        let is_reversed = |range: Option<[f64; 2]>| range.is_some_and(|[min, max]| min > max);
        #[rustfmt::skip]
        let rules = [
            ("CLASSIFY.CROP_SCALE", self.crop_scale.is_some() && mode != Resized, RESIZED),
            ("CLASSIFY.CROP_SCALE", is_reversed(self.crop_scale), ORDER),
            ("CLASSIFY.CROP_RATIO", self.crop_ratio.is_some() && mode != Resized, RESIZED),
            ("CLASSIFY.CROP_RATIO", is_reversed(self.crop_ratio), ORDER),
            ("CLASSIFY.CENTER_FRACTION", self.center_fraction.is_some() && matches!(mode, Padded | Mnn),
                "takes effect only with CLASSIFY.CROP_MODE: resized or center"),
            ("CLASSIFY.CROP_PADDING", self.crop_padding.is_some() && mode != Padded,
                "takes effect only with CLASSIFY.CROP_MODE: padded"),
            ("CLASSIFY.CROP_FRACTION", self.crop_fraction.is_some() && mode != Mnn, MNN),
            ("CLASSIFY.RANDOM_CROP", self.random_crop && mode != Mnn, MNN),
            ("CLASSIFY.RANDOM_CROP", self.random_crop && self.crop_fraction.is_none_or(|fractions| fractions == [1.0; 2]),
                "the window is the entire image; set CLASSIFY.CROP_FRACTION below 1"),
            ("CLASSIFY.RESIZE_FILTER", self.resize_filter.is_some() && mode == Mnn,
                "has no effect with CLASSIFY.CROP_MODE: mnn, whose warp is bilinear"),
            ("CLASSIFY.AUGMENT_INTERPOLATION", self.augment_interpolation.is_some() && has_no_policy, POLICY),
            ("CLASSIFY.AUGMENT_FILL", self.augment_fill.is_some() && has_no_policy, POLICY),
        ];
        (rules.into_iter())
            .find_map(|(key, is_violated, message)| is_violated.then_some((key, message)))
    }
}

/// The RGB fill color outside an image.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fill(pub [u8; 3]);

impl Field for Fill {
    fn describe_type() -> String {
        "one level from 0 to 255, or 3 for red, green and blue".into()
    }

    fn read(node: &Node, key: &str) -> Result<Option<Self>> {
        let levels = match Vec::<f64>::read(node, key)?.as_deref() {
            Some(&[level]) => [level; 3],
            Some(&[red, green, blue]) => [red, green, blue],
            _ => return Ok(None),
        };
        if !levels.iter().all(|level| (0.0..=255.0).contains(level)) {
            Err(node.build_mismatch_error(key, "levels within the interval from 0 to 255"))
        } else if levels.iter().any(|level| level.fract() != 0.0) {
            Err(node.build_mismatch_error(key, "integer levels, on a scale of 0 to 255"))
        } else {
            Ok(Some(Self(levels.map(|level| level as u8))))
        }
    }

    fn to_json(&self) -> Json {
        self.0.as_slice().into()
    }
}

/// Parses an argument of a direct call to AutoAugment like the value of a key.
fn parse_argument<T: Field>(name: &str, value: Json) -> Result<T> {
    let node = Node::from_json(&value, name, &Origin::new("AutoAugment"));
    T::read(&node, name)?.ok_or_else(|| node.build_mismatch_error(name, &T::describe_type()))
}

impl FromStr for Policy {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        parse_argument("policy", name.into())
    }
}

impl FromStr for Interpolation {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        parse_argument("interpolation", name.into())
    }
}

impl TryFrom<&[i64]> for Fill {
    type Error = Error;

    fn try_from(levels: &[i64]) -> Result<Self> {
        parse_argument("fill", levels.into())
    }
}
