//! Layers, backbones and weight files.
//!
//! A model is a tree of handles and owns no values. Its constructor declares each parameter to a
//! [`Builder`], which assigns it a name and an offset in one of three flat buffers; the result is a
//! [`ParameterLayout`]. A [`Pass`] gives the model views of those buffers for one forward pass. With
//! flat buffers, the optimizer step, the gradient all-reduce and a checkpoint's snapshot are one
//! operation each.

#![warn(missing_docs)]

mod backbone;
pub mod files;
mod freezing;
pub mod hub;
mod layers;
mod layout;
mod parameter;
mod parameter_groups;
mod pass;
mod pytorch_layout;
#[cfg(test)]
mod tests;
mod transformer;
mod weights;

pub use backbone::{Backbone, FeatureMapShape, ImageEncoder, ResNet, Vit};
pub use layers::{BatchNorm, Conv, ConvNorm, Dropout, Linear};
pub use layout::{Builder, ParameterLayout};
pub use parameter::{DropPath, FlatParameters, Init, Noise, Param, ParameterInfo, ParameterKind};
pub use parameter_groups::GroupOptions;
pub use pass::{AutocastWeights, BatchNormUpdate, BatchNormUpdates, Pass, TrainingInputs};
pub use transformer::{LayerNorm, Mlp};
