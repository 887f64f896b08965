//! The safetensors files of a checkpoint, and their transfer to and from the ranks' shards.
//!
//! The files do not depend on the number of ranks. In `optimizer.safetensors`, each parameter has
//! `<name>.exp_avg` and `<name>.exp_avg_sq`, or `<name>.momentum_buffer`. Transfers are in windows, so that
//! no rank needs host memory for an entire buffer.

mod read;
mod write;

use std::ops::Range;

use baton_models::{FlatParameters, ParameterInfo, ParameterKind};

use crate::model::Model;
use crate::tensor_state::{
    EMA_FILE, MODEL_FILE, OPTIMIZER_FILE, TensorState, get_optimizer_state_names,
};
pub use read::read_tensor_files;
pub use write::write_tensor_files;

/// The elements of a buffer that one collective, upload or download moves at most: 32 MiB.
const WINDOW_LEN: usize = 8 << 20;

/// A tensor of a file, and its location in the training state.
struct StoredTensor<'a> {
    name: String,
    parameter: &'a ParameterInfo,
    /// An index into the flattened [`TensorState`].
    buffer_index: usize,
}

/// The files of a state of `structure`, each with its tensors in declaration order.
fn list_files<'a>(
    model: &'a Model,
    structure: &TensorState<()>,
) -> Vec<(&'static str, Vec<StoredTensor<'a>>)> {
    let (indices, parameters) = (structure.enumerate(), model.layout.parameters());
    let list_weights = |buffer_indices: &FlatParameters<usize>| -> Vec<_> {
        let create_tensor = |parameter: &'a ParameterInfo| StoredTensor {
            name: parameter.name.clone(),
            parameter,
            buffer_index: buffer_indices[parameter.kind],
        };
        parameters.iter().map(create_tensor).collect()
    };
    let list_optimizer_state = |(state_name, &buffer_index): (&'static &str, &usize)| {
        (parameters.iter())
            .filter(|parameter| parameter.kind == ParameterKind::Trainable)
            .map(move |parameter| StoredTensor {
                name: format!("{}.{state_name}", parameter.name),
                parameter,
                buffer_index,
            })
    };
    let optimizer_tensors = (get_optimizer_state_names(&model.config).iter())
        .zip(&indices.optimizer_state)
        .flat_map(list_optimizer_state);
    let mut files = vec![
        (MODEL_FILE, list_weights(&indices.weights)),
        (OPTIMIZER_FILE, optimizer_tensors.collect()),
    ];
    if let Some([trainable, running_stats]) = indices.ema {
        let buffer_indices = FlatParameters {
            trainable,
            running_stats,
            frozen: indices.weights.frozen,
        };
        files.push((EMA_FILE, list_weights(&buffer_indices)));
    }
    files
}

/// The size of the tensors in a checkpoint of `model`.
pub fn count_checkpoint_bytes(model: &Model) -> usize {
    let FlatParameters {
        trainable,
        running_stats,
        frozen,
    } = model.layout.buffer_lengths();
    let model_count = 1 + usize::from(model.config.train.ema > 0.0);
    let optimizer_len = get_optimizer_state_names(&model.config).len() * trainable;
    size_of::<f32>() * (model_count * (trainable + running_stats + frozen) + optimizer_len)
}

/// Splits `0..len` into ranges that are small enough for the host.
pub fn split_into_windows(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len)
        .step_by(WINDOW_LEN)
        .map(move |start| start..len.min(start + WINDOW_LEN))
}

/// The elements that are in both ranges, if there are any.
fn intersect_ranges(first: &Range<usize>, second: &Range<usize>) -> Option<Range<usize>> {
    Some(first.start.max(second.start)..first.end.min(second.end)).filter(|range| !range.is_empty())
}
