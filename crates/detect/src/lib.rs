//! Object detection with SSD.
//!
//! [`build`] constructs the task. Its components can also be used separately:
//!
//! - [`PriorBox`] generates prior boxes, and a [`CodeType`] encodes boxes as offsets from them.
//! - [`View`] and [`ColorJitter`] are the augmentation, and a [`Matcher`] assigns objects to priors.
//! - [`DetectionOutput`] is Caffe-SSD's last layer.
//! - [`match_detections`] and [`compute_mean_average_precision`] evaluate detections.
#![warn(missing_docs)]

mod average_precision;
mod boxes;
mod coding;
mod color;
mod data;
mod feature_maps;
mod loss;
mod matching;
mod network;
mod output;
mod priors;
mod targets;
mod task;
mod transform;
mod view;
mod visualization;

pub use average_precision::{
    DetectionMatch, MeanAveragePrecision, compute_mean_average_precision, match_detections,
};
pub use baton_config::CodeType;
pub use boxes::{Corners, Object, ObjectKind, compute_iou};
pub use coding::BoxCoder;
pub use color::ColorJitter;
pub use matching::{Match, Matcher};
pub use output::{Detection, DetectionOutput, DetectionRow, Parameters};
pub use priors::PriorBox;
pub use task::build;
pub use view::View;
