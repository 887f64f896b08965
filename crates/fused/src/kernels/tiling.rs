//! The grid of kernels that have a parameter or a sum for each column of a matrix.
//!
//! A block is a tile of `tile_width` vectors by `BLOCK_SIZE / tile_width` rows. A thread stays in one
//! column, so it loads that column's parameters once. It takes `UNROLL_COUNT` rows per iteration, whose
//! loads are in flight together. Row indices past the end are clamped instead of skipped, since a
//! branch would serialize those loads: a store then repeats the last row's store, and a sum ignores it.

use cubecl::prelude::*;
use cubecl_core as cubecl;

use super::{BLOCK_SIZE, choose_vector_size};
use crate::launcher::Grid;
use crate::{Element, Launcher};

pub const UNROLL_COUNT: usize = 4;
const MAX_TILE_WIDTH: usize = 16;
const BLOCKS_PER_MULTIPROCESSOR: usize = 3;
/// Up to this many rows, one block sums a column faster than several blocks and a second launch.
const MAX_SINGLE_BLOCK_ROWS: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct Tiling {
    pub row_count: usize,
    /// The vectors in a row.
    pub column_count: usize,
    pub vector_size: usize,
    pub tile_width: usize,
    pub grid: Grid,
}

impl Tiling {
    /// For a matrix of `dims`, with vectors that suit `element`.
    pub fn new(launcher: &Launcher, dims: [usize; 2], element: Element) -> Self {
        let vector_size = choose_vector_size(dims[1], element);
        let mut tiling = Self::with_one_block_row(dims, vector_size, MAX_TILE_WIDTH);
        if tiling.row_count > MAX_SINGLE_BLOCK_ROWS {
            let chunk_count = dims[0].div_ceil(BLOCK_SIZE / tiling.tile_width * UNROLL_COUNT);
            let [width, height] = &mut tiling.grid.block_counts;
            let max_height = launcher.multiprocessor_count() * BLOCKS_PER_MULTIPROCESSOR / *width;
            // All blocks are resident at once, and have the same number of iterations.
            *height = chunk_count.div_ceil(chunk_count.div_ceil(max_height.max(1)));
        }
        tiling
    }

    /// Each block takes all rows of its columns. `max_tile_width` is a power of 2.
    pub fn with_one_block_row(dims: [usize; 2], vector_size: usize, max_tile_width: usize) -> Self {
        let (row_count, column_count) = (dims[0], dims[1] / vector_size);
        assert!(
            row_count * column_count < 1 << 31,
            "a matrix of dims {dims:?} is too large for 32-bit indices"
        );
        let tile_width = column_count.next_power_of_two().min(max_tile_width);
        Self {
            row_count,
            column_count,
            vector_size,
            tile_width,
            grid: Grid {
                resident_block_count: Some(BLOCKS_PER_MULTIPROCESSOR),
                ..Grid::new([column_count.div_ceil(tile_width), 1], BLOCK_SIZE)
            },
        }
    }

    /// The number of blocks that share a column, each of which writes one row of partial sums.
    pub fn partial_row_count(&self) -> usize {
        self.grid.block_counts[1]
    }
}

/// A thread's part of the matrix.
#[derive(CubeType)]
pub struct Tile {
    /// Its column, clamped to the last one.
    pub column: usize,
    pub column_count: usize,
    pub row_count: usize,
    pub width: usize,
    pub height: usize,
    /// The first row of its first iteration.
    pub first_row: usize,
    /// The rows from one iteration to the next.
    pub row_step: usize,
    /// Whether it writes its block's sums for its column.
    pub is_leader: bool,
}

#[cube]
impl Tile {
    pub fn locate(row_count: u32, column_count: u32, tile_width: u32) -> Tile {
        let width = tile_width as usize;
        let height = CUBE_DIM_X as usize / width;
        let thread = UNIT_POS_X as usize;
        let column = CUBE_POS_X as usize * width + thread % width;
        let is_active = column < column_count as usize;
        let row = CUBE_POS_Y as usize * height * UNROLL_COUNT + thread / width;
        Tile {
            column: min(column, column_count as usize - 1),
            column_count: column_count as usize,
            row_count: row_count as usize,
            width,
            height,
            first_row: select(is_active, row, row_count as usize),
            row_step: CUBE_COUNT_Y as usize * height * UNROLL_COUNT,
            is_leader: is_active && thread < width,
        }
    }

    /// The row at `step` of the iteration that starts at `row`.
    pub fn get_row(&self, row: usize, step: usize) -> usize {
        min(row + step * self.height, self.row_count - 1)
    }

    /// The index of the vector in that row.
    pub fn get_index(&self, row: usize, step: usize) -> usize {
        self.get_row(row, step) * self.column_count + self.column
    }

    /// The same, counting rows from the end. The previous kernel left those in the L2 cache.
    pub fn get_reversed_index(&self, row: usize, step: usize) -> usize {
        (self.row_count - 1 - self.get_row(row, step)) * self.column_count + self.column
    }

    /// Whether that row is inside the matrix, and so counts in a sum.
    pub fn contains(&self, row: usize, step: usize) -> bool {
        row + step * self.height < self.row_count
    }

    /// The index of the thread's column in sum `part` of its block's row of `part_count` sums.
    pub fn get_partial_index(&self, part: usize, part_count: usize) -> usize {
        (CUBE_POS_Y as usize * part_count + part) * self.column_count + self.column
    }
}
