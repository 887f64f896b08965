//! Every tensor that training changes.

use anyhow::Result;
use baton_config::{Config, Optimizer};
use baton_kernels::{catch_device_error, create_flat_tensor};
use baton_models::FlatParameters;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use crate::model::Model;

pub const MODEL_FILE: &str = "model.safetensors";
pub const OPTIMIZER_FILE: &str = "optimizer.safetensors";
pub const EMA_FILE: &str = "ema.safetensors";

/// The optimizer's scalars, which `state.json` holds.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct OptimizerCounters<T = f32> {
    /// The number of steps that were not skipped.
    #[serde(rename = "updates")]
    pub update_count: T,
    /// The number of those in which `MODEL.BACKBONE.FREEZE_STEPS` froze the backbone.
    #[serde(default)]
    pub frozen_update_count: T,
    /// The multiplier of the loss in fp16.
    pub loss_scale: T,
    /// The number of steps since that scale last changed.
    #[serde(rename = "clean_steps")]
    pub growth_tracker: T,
}

impl<T> OptimizerCounters<T> {
    fn map<U>(self, mut convert: impl FnMut(T) -> U) -> OptimizerCounters<U> {
        OptimizerCounters {
            update_count: convert(self.update_count),
            frozen_update_count: convert(self.frozen_update_count),
            loss_scale: convert(self.loss_scale),
            growth_tracker: convert(self.growth_tracker),
        }
    }
}

impl Default for OptimizerCounters {
    fn default() -> Self {
        Self {
            update_count: 0.0,
            frozen_update_count: 0.0,
            loss_scale: 65536.0,
            growth_tracker: 0.0,
        }
    }
}

/// Flat buffers, on the host or on the device.
#[derive(Debug, Clone)]
pub struct TensorState<T> {
    pub weights: FlatParameters<T>,
    pub optimizer_state: Vec<T>,
    /// The moving averages of the trainable weights and of the running statistics.
    pub ema: Option<[T; 2]>,
    /// The trainable weights in the compute dtype, which the update keeps current. On the device only.
    pub autocast_weights: Option<T>,
    /// One element each.
    pub counters: OptimizerCounters<T>,
}

impl<T> TensorState<T> {
    /// Converts each buffer, always in the same order.
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> TensorState<U> {
        TensorState {
            weights: self.weights.map(&mut convert),
            optimizer_state: self.optimizer_state.into_iter().map(&mut convert).collect(),
            ema: self.ema.map(|ema| ema.map(&mut convert)),
            autocast_weights: self.autocast_weights.map(&mut convert),
            counters: self.counters.map(convert),
        }
    }

    /// The buffers as a list, and the structure that [`unflatten`](TensorState::unflatten) restores.
    pub fn flatten(self) -> (Vec<T>, TensorState<()>) {
        let mut buffers = Vec::new();
        let structure = self.map(|buffer| buffers.push(buffer));
        (buffers, structure)
    }
}

impl TensorState<()> {
    /// The index of each buffer in the flattened list.
    pub fn enumerate(&self) -> TensorState<usize> {
        self.unflatten((0..self.clone().flatten().0.len()).collect())
    }

    pub fn unflatten<T>(&self, buffers: Vec<T>) -> TensorState<T> {
        let mut buffers = buffers.into_iter();
        self.clone()
            .map(|()| buffers.next().expect("the list has this structure"))
    }
}

/// PyTorch's names for the optimizer's state.
pub fn get_optimizer_state_names(config: &Config) -> &'static [&'static str] {
    match config.train.optimizer {
        Optimizer::AdamW => &["exp_avg", "exp_avg_sq"],
        Optimizer::Sgd => &["momentum_buffer"],
    }
}

impl TensorState<Tensor<1>> {
    /// The state of a run that starts from `weights`.
    pub fn new(
        config: &Config,
        weights: FlatParameters<Tensor<1>>,
        counters: OptimizerCounters,
    ) -> Self {
        let device = weights.trainable.device();
        // A clone would share its memory with a buffer that is updated in place.
        let copy_buffer = |buffer: &Tensor<1>| buffer.clone() * 1.0;
        Self {
            optimizer_state: get_optimizer_state_names(config)
                .iter()
                .map(|_| weights.trainable.zeros_like())
                .collect(),
            ema: (config.train.ema > 0.0)
                .then(|| [&weights.trainable, &weights.running_stats].map(copy_buffer)),
            autocast_weights: None,
            counters: counters.map(|value| create_flat_tensor(vec![value], &device)),
            weights,
        }
    }

    pub fn download_counters(self, model: &Model) -> Result<OptimizerCounters> {
        catch_device_error(|| {
            self.counters
                .map(|counter| model.backend.download(counter)[0])
        })
    }
}
