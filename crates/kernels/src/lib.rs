//! The fused operations that models are built from, in channels-last layout.
//!
//! - [`Backend`] is what a device provides, in five roles. [`Operations`] has the forward and gradient
//!   computations on plain tensors. Each method's default is its portable implementation, in Burn operations.
//! - [`Ops`] joins those into differentiable operations, so each backward pass is written once.
//! - [`open_backend`] picks the backend. No other crate knows which one runs.

#![warn(missing_docs)]

mod autodiff;
mod backend;
mod batch_norm;
mod body;
mod cpu;
mod drop_path;
mod errors;
mod gradients;
#[cfg(feature = "libtorch")]
mod libtorch;
mod linear;
mod mesh;
mod ops;
mod portable;
mod select;
mod sharding;
#[cfg(test)]
mod tests;
mod transformer;
mod types;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use backend::*;
pub use batch_norm::{BatchSizes, BatchStatistics, RowBatchNormOptions};
pub use baton_config::{Backend as BackendKind, HalfType, Optimizer as OptimizerKind};
pub use body::{KinematicTree, LabelColumns, PoseErrorInputs, project_keypoints};
pub use cpu::{Allocator, prepare_process};
pub use drop_path::{DropPathMask, DropPathSampler};
pub use errors::{OutOfMemory, catch_device_error};
pub use gradients::{GradientBuffer, GradientPart, slice_gradient};
pub use linear::{Affine, Epilogue, EpilogueGradient};
pub use mesh::{UnskinnedMeshes, VertexErrorInputs};
pub use ops::{ConvBatchNormWeights, ForwardOptions, LinearPrecision, Ops, ResidualStream};
pub use select::{DeviceRequest, open_backend};
pub use sharding::*;
pub use transformer::{
    Attention, AttentionBackward, BranchEnd, BranchEndBackward, BranchEndGradients,
    LayerNormBackward, LayerScale, NextLayerNorm,
};
pub use types::*;
