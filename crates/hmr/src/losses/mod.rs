//! The per-sample losses of HMR 2.0, HaMeR, ProHMR and CameraHMR. Each is one file, listed in
//! [`create_losses`].

mod adversarial;
mod flow;
mod inputs;
mod joint_limits;
mod regression;
mod vertices;

use anyhow::Result;
use baton_body::Body;
use baton_config::Config;
use baton_models::Builder;
use baton_people::LabelLayout;
use baton_trainer::Term;
use burn::tensor::{Device, Tensor};

pub use inputs::{LossInputs, Targets};

/// A group of loss terms that are computed together.
pub trait Loss: Send + Sync {
    /// The names and weights of the terms, in column order.
    fn list_terms(&self) -> Vec<Term>;

    /// The unweighted terms, as `[batch, columns]` tensors with one column per term in total.
    fn compute_terms(&self, inputs: &LossInputs) -> Vec<Tensor<2>>;
}

/// The built-in losses that `config` uses. Call it after the network has declared its parameters.
pub fn create_losses(
    config: &Config,
    layout: &LabelLayout,
    body: &Body,
    builder: &mut Builder,
    device: &Device,
) -> Result<Vec<Box<dyn Loss>>> {
    let losses = [
        regression::create_loss(config),
        flow::create_loss(config, layout),
        vertices::create_loss(config, body, device),
        joint_limits::create_loss(config, body, device)?,
        adversarial::create_loss(config, layout, builder),
    ];
    Ok(losses.into_iter().flatten().collect())
}
