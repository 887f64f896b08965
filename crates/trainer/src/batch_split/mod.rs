//! `TRAIN.ACCUMULATE: auto`: splits each batch into as few micro-batches as fit in memory.
//!
//! The global batch never depends on the split, and a batch is split only if that changes nothing but
//! rounding. Checkpoints store the split, so that a resume repeats the rounding too.

mod probe;
mod resident_memory;
mod search;

use anyhow::{Result, ensure};
use baton_config::{Accumulate, Task};
use baton_data::Dataset;
use baton_models::ParameterKind;
use serde::{Deserialize, Serialize};

use crate::device_state::DeviceState;
use crate::gather::all_gather_variable;
use crate::model::Model;
use crate::process_context::ProcessContext;
use crate::trainer_state::TrainerState;
use probe::MemoryProbe;

/// The choice for one number of ranks.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct BatchSplit {
    pub micro_batch_count: usize,
    world_size: usize,
}

/// Collective. With `TRAIN.ACCUMULATE: auto`, the split that `state` has for this number of ranks, or
/// else a new one.
pub fn resolve_batch_split(
    model: &Model,
    process: &ProcessContext,
    train_data: &dyn Dataset,
    state: &TrainerState,
    device_state: &DeviceState,
) -> Result<Option<BatchSplit>> {
    if model.config.train.accumulate != Accumulate::Auto {
        return Ok(None);
    }
    let (batch_size, world_size) = (state.global_batch_size, model.group().world_size());
    let get_local_size = |count: usize| (batch_size / count).div_ceil(world_size);
    let split = match (state.batch_split).filter(|split| split.world_size == world_size) {
        Some(split) => split,
        None => {
            // In descending order, so that the local sizes ascend.
            let counts = (1..=batch_size / world_size).rev();
            let counts: Vec<_> = counts
                .filter(|&count| batch_size.is_multiple_of(count))
                .collect();
            let sizes: Vec<_> = counts.iter().map(|&count| get_local_size(count)).collect();
            let probe = MemoryProbe::new(model, train_data.label_len(), device_state)?;
            let local_index = probe.find_largest_size(&sizes, process.local_rank)?;
            let indices = all_gather_variable(model.group(), vec![local_index])?;
            BatchSplit {
                micro_batch_count: counts[indices.into_iter().fold(local_index, usize::min)],
                world_size,
            }
        }
    };
    let (count, local_size) = (
        split.micro_batch_count,
        get_local_size(split.micro_batch_count),
    );
    if count > 1 {
        let cause = describe_batch_dependence(model);
        ensure!(
            cause.is_none(),
            "TRAIN.ACCUMULATE is auto, and only {local_size} of a rank's {} samples fit in memory at once, but \
             a split would change the result: {}. To accept that, set TRAIN.BATCH_SIZE={local_size} \
             TRAIN.ACCUMULATE={count}. To use less memory, set TRAIN.CHECKPOINT_ACTIVATIONS=true",
            get_local_size(1),
            cause.unwrap_or_default()
        );
        model.fitted_batch_size.get_or_init(|| local_size);
    }
    Ok(Some(split))
}

/// Why a sample's gradient may depend on the other samples of its micro-batch.
fn describe_batch_dependence(model: &Model) -> Option<&'static str> {
    let is_built_in = model.config.model.task != Task::Custom && !model.task.is_extended();
    if model.layout.count_elements(ParameterKind::RunningStats) > 0 {
        Some("batch norm takes its statistics over one micro-batch")
    } else if !is_built_in && !model.task.has_independent_samples() {
        Some("the task does not declare `Task::has_independent_samples`")
    } else {
        None
    }
}
