//! Body models, and synthetic people rendered from them.
//!
//! A [`Body`] is a skinned mesh in the layout of SMPL, SMPL-X or MANO, either [built in](Body::builtin) or
//! [loaded](Body::load). [`Synthetic`] renders it in random poses and clothes, as a dataset with exact
//! labels. [`draw_mesh`] and [`draw_skeleton`] overlay predictions on images with the same rasterizer,
//! and [`export`] writes datasets for other programs.

#![warn(missing_docs)]

mod array_file;
mod batch;
mod body;
mod builtin;
mod bvh;
mod digest;
mod draw;
pub mod export;
mod extra_keypoints;
mod joint;
mod joint_flip;
mod makehuman;
mod model_arrays;
mod model_file;
mod raster;
mod regressor;
mod rig;
mod rotation;
mod synthetic;

pub use body::{Body, Point, PosedBody};
pub use bvh::compute_bvh_digest;
pub use draw::{draw_mesh, draw_skeleton};
pub use joint::{ELBOW, KNEE};
pub use model_file::{KeypointSource, ModelOptions};
pub use raster::{Camera, compute_vertex_normals};
pub use regressor::Regressor;
pub use rotation::to_axis_angle;
pub use synthetic::{Synthetic, render_scene};

/// The number of shape coefficients of the built-in body.
pub const BETA_COUNT: usize = baton_people::BODY.beta_count;
