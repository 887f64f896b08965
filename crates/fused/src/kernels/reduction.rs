//! Sums in a fixed order: within a block through shared memory, and across blocks in a second launch.

use anyhow::Result;
use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::tiling::{Tile, Tiling, UNROLL_COUNT};
use super::{BLOCK_SIZE, WARP_SIZE, choose_vector_size};
use crate::launcher::launch;
use crate::{Element, Launcher, Matrix};

/// The sum of `value` over the threads of the tile that have the caller's column. All threads enter.
#[cube]
pub fn sum_tile_column<N: Size>(value: Vector<f32, N>, tile: &Tile) -> Vector<f32, N> {
    let mut shared = Shared::<[Vector<f32, N>]>::new_slice(BLOCK_SIZE);
    let thread = UNIT_POS_X as usize;
    let mut sum = value;
    // An earlier call may have used the same memory.
    sync_cube();
    shared[thread] = sum;
    let mut offset = CUBE_DIM_X as usize / 2;
    sync_cube();
    while offset >= tile.width {
        if thread < offset {
            sum += shared[thread + offset];
            shared[thread] = sum;
        }
        offset /= 2;
        sync_cube();
    }
    shared[thread % tile.width]
}

/// The sum of `value` over the warp. All its threads enter.
#[cube]
pub fn sum_warp(value: f32) -> f32 {
    // CubeCL's shuffles do not make the warp reconverge.
    sync_plane();
    plane_sum(value)
}

/// The sum of `value` over the block's `block_size` threads. All of them enter.
#[cube]
pub fn sum_block<N: Size>(value: Vector<f32, N>, #[comptime] block_size: usize) -> Vector<f32, N> {
    let warp_count = comptime![block_size / WARP_SIZE];
    let mut shared = Shared::<[Vector<f32, N>]>::new_slice(warp_count);
    // This makes the warp reconverge, and ends the reads of an earlier call.
    sync_cube();
    let warp_sum = plane_sum(value);
    if UNIT_POS_PLANE == 0 {
        shared[UNIT_POS_X as usize / WARP_SIZE] = warp_sum;
    }
    sync_cube();
    let mut sum = shared[0];
    #[unroll]
    for warp in 1..warp_count {
        sum += shared[warp];
    }
    sum
}

/// The column sum of part `part` of `partial_sums`, `[rows, part_count, columns]`. All threads enter.
#[cube]
pub fn sum_partial_rows<N: Size>(
    partial_sums: &[Vector<f32, N>],
    tile: &Tile,
    part: usize,
    part_count: usize,
) -> Vector<f32, N> {
    let zero = Vector::<f32, N>::new(0.0f32);
    let mut sum = zero;
    let mut row = tile.first_row;
    while row < tile.row_count {
        #[unroll]
        for step in 0..UNROLL_COUNT {
            let start = (tile.get_row(row, step) * part_count + part) * tile.column_count;
            sum += select(
                tile.contains(row, step),
                partial_sums[start + tile.column],
                zero,
            );
        }
        row += tile.row_step;
    }
    sum_tile_column(sum, tile)
}

#[cube(launch_unchecked)]
fn merge_partial_sums<N: Size>(
    partial_sums: &[Vector<f32, N>],
    sums: &mut [Vector<f32, N>],
    row_count: u32,
    column_count: u32,
    tile_width: u32,
    #[define(N)] _vector_size: usize,
) {
    let tile = Tile::locate(row_count, column_count, tile_width);
    let sum = sum_partial_rows(partial_sums, &tile, 0usize, 1usize);
    if tile.is_leader {
        sums[tile.column] = sum;
    }
}

/// The tiling for fp32 partial sums of `dims`. Its tiles are tall enough for about one iteration.
pub fn tile_partial_sums(dims: [usize; 2]) -> Tiling {
    let height = dims[0].div_ceil(UNROLL_COUNT).next_power_of_two();
    let vector_size = choose_vector_size(dims[1], Element::F32);
    Tiling::with_one_block_row(dims, vector_size, (BLOCK_SIZE / height).max(2))
}

/// The sum of the rows of fp32 `partial_sums`, as one row.
pub fn merge_rows(launcher: &Launcher, partial_sums: Matrix) -> Result<Matrix> {
    let dims = partial_sums.dims();
    if dims[0] == 1 {
        return Ok(partial_sums);
    }
    let (tiling, sums) = (
        tile_partial_sums(dims),
        launcher.allocate([1, dims[1]], Element::F32),
    );
    launch!(
        launcher, merge_partial_sums::MergePartialSums, tiling.grid,
        buffers: [partial_sums.bind(dims[0] * dims[1], Element::F32), sums.bind_all()],
        scalars: [tiling.row_count, tiling.column_count, tiling.tile_width],
        constants: [tiling.vector_size],
    )?;
    Ok(sums)
}
