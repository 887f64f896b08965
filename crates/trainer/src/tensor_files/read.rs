//! Restores each rank's shards from a checkpoint's files.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result};
use baton_models::ParameterInfo;
use baton_models::files::{
    TensorFile, convert_from_pytorch_layout, expand_to_convertible_range, has_pytorch_layout,
};
use burn::tensor::Tensor;
use rayon::prelude::*;

use super::{StoredTensor, intersect_ranges, list_files, split_into_windows};
use crate::checkpoint::Checkpoint;
use crate::model::Model;
use crate::shard_layout::{ShardLayout, create_buffer_layouts, upload_owned_ranges};
use crate::tensor_state::{OPTIMIZER_FILE, TensorState};

/// The elements that one thread reads sequentially.
const TASK_LEN: usize = 1 << 18;

/// Collective. Overwrites the buffers of `state` with those of `checkpoint`, which every rank has if
/// `is_shared`, and otherwise only rank 0.
pub fn read_tensor_files(
    model: &Model,
    state: TensorState<Tensor<1>>,
    checkpoint: Option<&Checkpoint>,
    is_shared: bool,
) -> Result<TensorState<Tensor<1>>> {
    let (buffers, structure) = state.flatten();
    let (files, layouts) = (list_files(model, &structure), create_buffer_layouts(model));
    let mut readers = Vec::new();
    if let Some(checkpoint) = checkpoint {
        for (file_name, tensors) in &files {
            let path = checkpoint.path.join(file_name);
            let offsets = find_offsets(model, checkpoint, file_name, tensors)
                .with_context(|| path.display().to_string())?;
            readers.extend(tensors.iter().zip(offsets).map(|(tensor, offset)| {
                let reader = TensorReader {
                    checkpoint,
                    file_name,
                    parameter: tensor.parameter,
                    offset,
                };
                (tensor.buffer_index, reader)
            }));
        }
    }
    // The frozen weights are in two files.
    let mut visited = BTreeSet::new();
    readers.retain(|(index, reader)| visited.insert((*index, reader.parameter.range.start)));
    let read_buffer = |(index, buffer): (usize, Tensor<1>)| {
        let mut tensors = files.iter().flat_map(|(_, tensors)| tensors);
        let Some(tensor) = tensors.find(|tensor| tensor.buffer_index == index) else {
            return Ok(buffer);
        };
        let readers: Vec<_> = (readers.iter())
            .filter_map(|(buffer_index, reader)| (*buffer_index == index).then_some(reader))
            .collect();
        fill_buffer(
            model,
            buffer,
            &layouts[tensor.parameter.kind],
            &readers,
            is_shared,
        )
    };
    let buffers = buffers.into_iter().enumerate().map(read_buffer);
    Ok(structure.unflatten(buffers.collect::<Result<_>>()?))
}

/// The byte offset of each of `tensors` in the file `file_name`. Fails unless it fits the model.
fn find_offsets(
    model: &Model,
    checkpoint: &Checkpoint,
    file_name: &str,
    tensors: &[StoredTensor],
) -> Result<Vec<u64>> {
    // This touches only the header's pages of the memory map.
    let bytes = checkpoint.file(file_name)?;
    let file = TensorFile::parse(bytes)?;
    let find_offset = |tensor: &StoredTensor| {
        let data = file.get_f32_bytes(&tensor.name, tensor.parameter)?;
        Ok((data.as_ptr().addr() - bytes.as_ptr().addr()) as u64)
    };
    let offsets = tensors.iter().map(find_offset).collect::<Result<_>>()?;
    if file_name != OPTIMIZER_FILE {
        file.check_unused_tensors(&model.layout)?;
    }
    Ok(offsets)
}

/// Collective. Each rank reads its own shard if it can. Rank 0 broadcasts anything else.
fn fill_buffer(
    model: &Model,
    mut buffer: Tensor<1>,
    layout: &ShardLayout,
    readers: &[&TensorReader],
    is_shared: bool,
) -> Result<Tensor<1>> {
    let group = model.group();
    for window in split_into_windows(layout.flat_len()) {
        if is_shared && layout.world_size() == group.world_size() {
            for owned in layout.list_owned_ranges(&window) {
                let values = read_flat_range(readers, owned.flat.clone())?;
                buffer = upload_owned_ranges(buffer, layout, owned.flat.start, values)?;
            }
        } else {
            let readers = if group.rank() == 0 { readers } else { &[] };
            let mut values = read_flat_range(readers, window.clone())?;
            group.broadcast(bytemuck::cast_slice_mut(&mut values))?;
            buffer = upload_owned_ranges(buffer, layout, window.start, values)?;
        }
    }
    Ok(buffer)
}

/// `range` of the flat buffer whose tensors `readers` read, with zeros between those.
fn read_flat_range(readers: &[&TensorReader], range: Range<usize>) -> Result<Vec<f32>> {
    let mut values = vec![0.0; range.len()];
    (values.par_chunks_mut(TASK_LEN).enumerate()).try_for_each(|(index, values)| {
        let start = range.start + index * TASK_LEN;
        (readers.iter()).try_for_each(|reader| reader.read_intersection(start, values))
    })?;
    Ok(values)
}

/// Reads one tensor of a checkpoint.
struct TensorReader<'a> {
    checkpoint: &'a Checkpoint,
    file_name: &'a str,
    parameter: &'a ParameterInfo,
    /// In bytes.
    offset: u64,
}

impl TensorReader<'_> {
    /// Fills the part of `values`, which begin at `flat_start` of the flat buffer, that is in this tensor.
    fn read_intersection(&self, flat_start: usize, values: &mut [f32]) -> Result<()> {
        let (parameter, flat_end) = (self.parameter, flat_start + values.len());
        let Some(flat) = intersect_ranges(&parameter.range, &(flat_start..flat_end)) else {
            return Ok(());
        };
        let elements = flat.start - parameter.range.start..flat.end - parameter.range.start;
        let convertible = expand_to_convertible_range(parameter, &elements);
        let offset = self.offset + (convertible.start * size_of::<f32>()) as u64;
        let read_stored = |values: &mut [f32]| {
            (self.checkpoint).read_at(self.file_name, offset, bytemuck::cast_slice_mut(values))
        };
        let destination = &mut values[flat.start - flat_start..][..flat.len()];
        if has_pytorch_layout(parameter) {
            return read_stored(destination);
        }
        let mut stored = vec![0.0; convertible.len()];
        read_stored(&mut stored)?;
        let converted = convert_from_pytorch_layout(parameter, &stored);
        destination.copy_from_slice(&converted[elements.start - convertible.start..][..flat.len()]);
        Ok(())
    }
}
