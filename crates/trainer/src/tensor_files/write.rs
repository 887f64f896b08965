//! Redistributes the ranks' shards to the blocks of a checkpoint's files.
//!
//! A shard is scattered over each file in small, unaligned ranges, and may end inside a tensor whose
//! layout differs there. So in each round the ranks all-gather one window of a buffer on the device, and
//! each downloads the pieces that belong to its blocks.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::Result;
use baton_kernels::{catch_device_error, create_flat_tensor};
use baton_models::files::{
    convert_to_pytorch_layout, expand_to_convertible_range, serialize_header,
};
use baton_models::{ParameterInfo, ParameterKind};
use burn::tensor::Tensor;

use super::{StoredTensor, WINDOW_LEN, intersect_ranges, list_files};
use crate::checkpoint::{Block, ParallelWrite, PendingWrite};
use crate::model::Model;
use crate::shard_layout::{ShardLayout, create_buffer_layouts, download_range};
use crate::tensor_state::TensorState;

const ELEMENT_BYTES: usize = size_of::<f32>();

/// Collective. Queues the files of `state` for rank 0's `run_directory`, and returns once `state` may
/// change. It waits for the disk while this rank has `max_queued_bytes` in its queue.
pub fn write_tensor_files(
    model: &Model,
    state: TensorState<Tensor<1>>,
    run_directory: Option<&Path>,
    max_queued_bytes: usize,
) -> Result<PendingWrite> {
    let (mut buffers, structure) = state.flatten();
    let files = (list_files(model, &structure).into_iter())
        .map(|(name, tensors)| FileLayout::new(name, tensors))
        .collect::<Result<Vec<_>>>()?;
    let buffer_kinds: BTreeMap<_, _> = (files.iter().flat_map(|file| &file.tensors))
        .map(|(tensor, _)| (tensor.buffer_index, tensor.parameter.kind))
        .collect();
    for (&index, &kind) in &buffer_kinds {
        // Without sync-BN each rank has its own, and rank 0's are saved.
        if kind == ParameterKind::RunningStats {
            buffers[index] = broadcast_buffer(model, &buffers[index])?;
        }
    }
    let sizes = files
        .iter()
        .map(|file| (file.name.into(), file.byte_count as u64));
    let write = ParallelWrite::start(
        model.group(),
        run_directory,
        sizes.collect(),
        max_queued_bytes,
    )?;
    let schedules = create_buffer_layouts(model).map(GatherSchedule::new);

    let (mut contents, mut transfers) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (block_index, block) in write.blocks().iter().enumerate() {
        let mut content = files[block.file_index].describe_block(block);
        for (segment_index, segment) in content.segments.iter().enumerate() {
            for piece in schedules[segment.parameter.kind].list_pieces(&segment.flat) {
                let key = (piece.round, segment.buffer_index);
                transfers
                    .entry(key)
                    .or_default()
                    .push((block_index, segment_index, piece));
                content.missing_piece_count += 1;
            }
        }
        contents.push(content);
        submit_if_complete(&write, block_index, &mut contents[block_index]);
    }

    // The buffers advance together, since one block may have tensors of several.
    let round_counts = buffer_kinds
        .values()
        .map(|&kind| schedules[kind].count_rounds());
    for round in 0..round_counts.max().unwrap_or(0) {
        for (&index, &kind) in &buffer_kinds {
            if round >= schedules[kind].count_rounds() {
                continue;
            }
            let window = schedules[kind].gather_window(model, &buffers[index], round)?;
            for (block_index, segment_index, piece) in
                transfers.remove(&(round, index)).unwrap_or_default()
            {
                let values = download_range(&*model.backend, &window, piece.window_range)?;
                let content = &mut contents[block_index];
                content.segments[segment_index]
                    .pieces
                    .insert(piece.flat_start, values);
                content.missing_piece_count -= 1;
                submit_if_complete(&write, block_index, content);
            }
        }
    }
    Ok(write.finish())
}

fn broadcast_buffer(model: &Model, buffer: &Tensor<1>) -> Result<Tensor<1>> {
    let mut values = download_range(&*model.backend, buffer, 0..buffer.dims()[0])?;
    model
        .group()
        .broadcast(bytemuck::cast_slice_mut(&mut values))?;
    catch_device_error(|| create_flat_tensor(values, &buffer.device()))
}

fn submit_if_complete(write: &ParallelWrite, block_index: usize, content: &mut BlockContent) {
    if content.missing_piece_count == 0 {
        let content = std::mem::take(content);
        write.submit(block_index, Box::new(move |bytes| content.serialize(bytes)));
    }
}

/// The byte ranges of a safetensors file.
struct FileLayout<'a> {
    name: &'static str,
    header: Vec<u8>,
    /// In file order, each with its byte range.
    tensors: Vec<(StoredTensor<'a>, Range<usize>)>,
    byte_count: usize,
}

impl<'a> FileLayout<'a> {
    fn new(name: &'static str, mut tensors: Vec<StoredTensor<'a>>) -> Result<Self> {
        tensors.sort_by(|first, second| first.name.cmp(&second.name));
        let header = serialize_header(
            tensors
                .iter()
                .map(|tensor| (&*tensor.name, tensor.parameter)),
        )?;
        let mut byte_count = header.len();
        let append_tensor = |tensor: StoredTensor<'a>| {
            let start = byte_count;
            byte_count += tensor.parameter.range.len() * ELEMENT_BYTES;
            (tensor, start..byte_count)
        };
        let tensors = tensors.into_iter().map(append_tensor).collect();
        Ok(Self {
            name,
            header,
            tensors,
            byte_count,
        })
    }

    /// The content of `block`, without the tensors' values.
    fn describe_block(&self, block: &Block) -> BlockContent {
        let block_bytes = block.bytes.start as usize..block.bytes.end as usize;
        let create_segment = |(tensor, tensor_bytes): &(StoredTensor, Range<usize>)| {
            let (parameter, bytes) = (
                tensor.parameter,
                intersect_ranges(tensor_bytes, &block_bytes)?,
            );
            let [start, end] = [bytes.start, bytes.end]
                .map(|offset| (offset - tensor_bytes.start) / ELEMENT_BYTES);
            let convertible = expand_to_convertible_range(parameter, &(start..end));
            Some(Segment {
                parameter: parameter.clone(),
                buffer_index: tensor.buffer_index,
                flat: parameter.range.start + convertible.start
                    ..parameter.range.start + convertible.end,
                stored: start - convertible.start..end - convertible.start,
                pieces: BTreeMap::new(),
            })
        };
        let header_bytes = intersect_ranges(&(0..self.header.len()), &block_bytes);
        BlockContent {
            header: self.header[header_bytes.unwrap_or_default()].into(),
            segments: self.tensors.iter().filter_map(create_segment).collect(),
            missing_piece_count: 0,
        }
    }
}

/// The part of a file's header, if any, and of its tensors that one block has.
#[derive(Default)]
struct BlockContent {
    header: Vec<u8>,
    segments: Vec<Segment>,
    missing_piece_count: usize,
}

/// The part of one tensor in one block.
struct Segment {
    parameter: ParameterInfo,
    buffer_index: usize,
    /// The range of the flat buffer that it is converted from.
    flat: Range<usize>,
    /// The block's elements of that range, after the conversion.
    stored: Range<usize>,
    /// The values of `flat`, by their offset in the flat buffer.
    pieces: BTreeMap<usize, Vec<f32>>,
}

impl BlockContent {
    fn serialize(self, mut block: &mut [u8]) {
        let mut append = |bytes: &[u8]| {
            let destination = block.split_off_mut(..bytes.len());
            destination
                .expect("the content has the block's size")
                .copy_from_slice(bytes);
        };
        append(&self.header);
        for segment in self.segments {
            let pieces: Vec<_> = segment.pieces.into_values().collect();
            let values: Cow<[f32]> = match &pieces[..] {
                [piece] => piece.into(),
                _ => pieces.concat().into(),
            };
            let converted = convert_to_pytorch_layout(&segment.parameter, &values);
            append(bytemuck::cast_slice(&converted[segment.stored]));
        }
    }
}

/// The rounds in which a buffer is gathered. Each takes the same range of every rank's shard.
struct GatherSchedule {
    layout: ShardLayout,
    /// The elements that each rank contributes to a round.
    round_len: usize,
}

/// Consecutive elements of the flat buffer that one rank contributes to one round.
struct Piece {
    round: usize,
    flat_start: usize,
    /// Their indices in the round's gathered window.
    window_range: Range<usize>,
}

impl GatherSchedule {
    fn new(layout: ShardLayout) -> Self {
        Self {
            round_len: WINDOW_LEN / layout.world_size(),
            layout,
        }
    }

    fn count_rounds(&self) -> usize {
        self.layout.shard_len().div_ceil(self.round_len)
    }

    fn get_shard_range(&self, round: usize) -> Range<usize> {
        round * self.round_len..self.layout.shard_len().min((round + 1) * self.round_len)
    }

    /// The pieces that together are `flat` of the flat buffer.
    fn list_pieces(&self, flat: &Range<usize>) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for rank in 0..self.layout.world_size() {
            for owned in self.layout.with_rank(rank).list_owned_ranges(flat) {
                let rounds =
                    owned.shard.start / self.round_len..owned.shard.end.div_ceil(self.round_len);
                pieces.extend(rounds.filter_map(|round| {
                    let contribution = self.get_shard_range(round);
                    let shard = intersect_ranges(&contribution, &owned.shard)?;
                    let start = rank * contribution.len() + shard.start - contribution.start;
                    Some(Piece {
                        round,
                        flat_start: owned.flat.start + shard.start - owned.shard.start,
                        window_range: start..start + shard.len(),
                    })
                }));
            }
        }
        pieces
    }

    /// Collective if the buffer is sharded. The ranks' contributions to `round`, in rank order.
    fn gather_window(&self, model: &Model, shard: &Tensor<1>, round: usize) -> Result<Tensor<1>> {
        catch_device_error(|| {
            let contribution = shard.clone().slice(self.get_shard_range(round));
            match self.layout.world_size() {
                1 => contribution,
                _ => model.backend.all_gather(contribution).flatten(0, 1),
            }
        })
    }
}
