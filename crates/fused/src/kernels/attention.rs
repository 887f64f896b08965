//! The pass between attention's backward kernel and that of the QKV projection.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::reduction::{merge_rows, sum_tile_column};
use super::tiling::{Tile, Tiling, UNROLL_COUNT};
use crate::launcher::launch;
use crate::{Element, Launcher, Matrix};

#[cube(launch_unchecked)]
fn pack_attention_gradients<F: Float, N: Size>(
    queries: &[Vector<F, N>],
    keys: &[Vector<F, N>],
    values: &[Vector<F, N>],
    packed: &mut [Vector<F, N>],
    partial_sums: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    #[define(F)] _element: ElemType,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    #[unroll]
    for part in 0..3usize {
        let zero = Vector::<f32, N>::new(0.0f32);
        let mut sum = zero;
        let mut row = tile.first_row;
        while row < tile.row_count {
            #[unroll]
            for step in 0..UNROLL_COUNT {
                let index = tile.get_index(row, step);
                let value = if comptime![part == 0] {
                    queries[index]
                } else if comptime![part == 1] {
                    keys[index]
                } else {
                    values[index]
                };
                let start = (tile.get_row(row, step) * 3 + part) * tile.column_count;
                packed[start + tile.column] = value;
                sum += select(tile.contains(row, step), Vector::cast_from(value), zero);
            }
            row += tile.row_step;
        }
        let block_sum = sum_tile_column(sum, &tile);
        if tile.is_leader {
            partial_sums[tile.get_partial_index(part, 3usize)] = block_sum;
        }
    }
}

/// Interleaves the gradients of the queries, keys and values, each `[rows, width]`, as
/// `[rows, 3 * width]`. Also returns that matrix's column sums, the gradient of the projection's bias.
pub fn pack_gradients(
    launcher: &Launcher,
    [queries, keys, values]: [&Matrix; 3],
) -> Result<(Matrix, Matrix)> {
    let (dims @ [row_count, width], element) = (queries.dims(), queries.element());
    let tiling = Tiling::new(launcher, dims, element);
    let packed = launcher.allocate([row_count, 3 * width], element);
    let partial_sums = launcher.allocate([tiling.partial_row_count(), 3 * width], Element::F32);
    launch!(
        launcher, pack_attention_gradients::PackAttentionGradients, tiling.grid,
        buffers: [
            queries.bind_all(),
            keys.bind(row_count * width, element),
            values.bind(row_count * width, element),
            packed.bind_all(),
            partial_sums.bind_all(),
        ],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width],
        constants: [element.into(), tiling.vector_size],
    )?;
    Ok((packed, merge_rows(launcher, partial_sums)?))
}
