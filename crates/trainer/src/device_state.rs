//! The training state on the device.

use std::sync::Arc;

use anyhow::Result;
use baton_collective::Collective;
use baton_kernels::{GradientBuffer, ShardExchange, create_flat_tensor};
use baton_models::{AutocastWeights, FlatParameters};
use burn::tensor::Tensor;

use crate::model::Model;
use crate::shard_layout::{ShardLayout, create_shard_layout};
use crate::tensor_state::TensorState;
use crate::validation::Evaluator;

/// The buffers that a step reads and writes. The trainable weights, their optimizer state and their
/// EMA are this rank's shards.
pub struct DeviceState {
    /// A flattened [`TensorState`]. A step takes them by value, so that it can update them in place.
    pub buffers: Vec<Tensor<1>>,
    pub structure: TensorState<()>,
    pub shard_layout: ShardLayout,
    /// If there are other ranks.
    pub shard_exchange: Option<Arc<ShardExchange>>,
    pub gradient_buffer: Arc<dyn GradientBuffer>,
    /// `[1, terms]`
    pub term_weights: Tensor<2>,
    frozen_autocast_weights: Option<Tensor<1>>,
}

impl DeviceState {
    /// Collective. `group` is that of `model`.
    pub fn new(
        model: &Model,
        group: &Arc<dyn Collective>,
        mut state: TensorState<Tensor<1>>,
    ) -> Result<Self> {
        let (backend, device) = (&*model.backend, model.backend.device());
        let shard_layout = create_shard_layout(model);
        let shard_exchange = (group.world_size() > 1)
            .then(|| {
                ShardExchange::open(model.backend.clone(), group.clone(), shard_layout.clone())
            })
            .transpose()?;
        model.catch_device_error(|| {
            let autocast_weights = AutocastWeights::new(backend, &state.weights);
            state.autocast_weights = autocast_weights.trainable;
            let (buffers, structure) = state.flatten();
            let term_weights = model.loss_terms.iter().map(|term| term.weight).collect();
            Self {
                buffers,
                structure,
                gradient_buffer: backend.create_gradient_buffer(shard_layout.padded_len()),
                shard_layout,
                shard_exchange,
                term_weights: create_flat_tensor(term_weights, &device).unsqueeze(),
                frozen_autocast_weights: autocast_weights.frozen,
            }
        })
    }

    pub fn get_tensors(&self) -> TensorState<Tensor<1>> {
        self.structure.unflatten(self.buffers.clone())
    }

    pub fn get_autocast_weights(&self, state: &TensorState<Tensor<1>>) -> AutocastWeights {
        AutocastWeights {
            trainable: state.autocast_weights.clone(),
            frozen: self.frozen_autocast_weights.clone(),
        }
    }

    /// Collective. The model in evaluation mode, with the moving average if there is one.
    pub fn create_evaluator<'a>(&self, model: &'a Model) -> Result<Evaluator<'a>> {
        let state = self.get_tensors();
        if state.ema.is_none() && self.shard_exchange.is_none() {
            return Ok(Evaluator {
                model,
                autocast_weights: self.get_autocast_weights(&state),
                weights: state.weights,
            });
        }
        let weights = state.weights;
        let [shard, running_stats] =
            (state.ema).unwrap_or([weights.trainable, weights.running_stats]);
        Evaluator::new(
            model,
            FlatParameters {
                trainable: model.catch_device_error(|| self.gather_flat_buffer(shard))?,
                running_stats,
                frozen: weights.frozen,
            },
        )
    }

    /// Collective.
    fn gather_flat_buffer(&self, shard: Tensor<1>) -> Tensor<1> {
        match &self.shard_exchange {
            Some(exchange) => exchange.gather_flat_buffer(shard),
            None => shard,
        }
    }
}
