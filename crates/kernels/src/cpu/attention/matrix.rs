//! Small matrices that one thread packs and multiplies.
//!
//! # Safety
//!
//! Every `unsafe fn` here requires a CPU with `F`'s instructions, and views of valid memory.

use crate::cpu::buffer::{ScratchBuffer, SharedPtr};
use crate::cpu::pack::{PackedMatrix, transpose};
use crate::cpu::simd::{Format, MAX_LANES, Vector, prefetch};
use crate::cpu::tile::{TILE_ROWS, accumulate_tile, with_tile};

/// A block of a larger matrix.
pub struct MatrixView<E> {
    pub start: SharedPtr<E>,
    /// The row stride, in elements.
    pub stride: usize,
    pub row_count: usize,
    pub column_count: usize,
}

impl<E> MatrixView<E> {
    #[inline(always)]
    pub fn get_ptr(&self, row: usize, column: usize) -> *mut E {
        self.start.get_ptr(row * self.stride + column)
    }

    /// The view of at most `row_count` rows, starting at row `top`.
    pub fn slice_rows(&self, top: usize, row_count: usize) -> Self {
        Self {
            start: self.start.offset(top * self.stride),
            row_count: row_count.min(self.row_count - top),
            ..*self
        }
    }

    /// The number of a vector's `lanes` that are in bounds, starting at (`row`, `column`).
    #[inline(always)]
    fn count_lanes(&self, row: usize, column: usize, lanes: usize) -> usize {
        match row < self.row_count {
            true => self.column_count.saturating_sub(column).min(lanes),
            false => 0,
        }
    }
}

/// The left operand of a GEMM.
pub struct LeftMatrix {
    pub words: ScratchBuffer,
    /// The stride between rows and the stride along the reduction axis, in words.
    pub strides: [usize; 2],
}

impl LeftMatrix {
    /// Allocates `row_count` rows of `column_count` elements, each padded to full vectors of words.
    pub fn new_row_major<F: Format>(row_count: usize, column_count: usize) -> Self {
        // An odd number of vectors prevents cache set conflicts between rows.
        let stride = (column_count.div_ceil(F::PACK * F::LANES) | 1) * F::LANES;
        Self {
            words: ScratchBuffer::new(row_count * stride),
            strides: [stride, 1],
        }
    }

    /// The address of an element. The matrix must come from [`new_row_major`](Self::new_row_major).
    #[inline(always)]
    pub fn get_element_ptr<F: Format>(&self, row: usize, column: usize) -> *mut F::Elem {
        let row = self.words.get_ptr(row * self.strides[0]);
        row.cast::<F::Elem>().wrapping_add(column)
    }

    /// Copies `view`, and pads each row with zeros.
    pub unsafe fn from_view<F: Format>(view: &MatrixView<F::Elem>) -> Self {
        let left = Self::new_row_major::<F>(view.row_count, view.column_count);
        // SAFETY: counts are zero outside the view, and `new_row_major` pads rows to full vectors.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    let end = view.column_count.next_multiple_of(F::PACK * F::LANES);
                    for row in 0..view.row_count {
                        for column in (0..end).step_by(F::LANES) {
                            prefetch(view.get_ptr(row + PREFETCH_ROWS, column));
                            let count = view.count_lanes(row, column, F::LANES);
                            let value = F::load(view.get_ptr(row, column), count);
                            F::store(value, left.get_element_ptr::<F>(row, column), F::LANES);
                        }
                    }
                },
            )
        };
        left
    }
}

/// The prefetch distance. The row stride is too large for the hardware prefetcher.
const PREFETCH_ROWS: usize = 16;

/// Packs `view` as the right operand of a GEMM.
pub unsafe fn pack_view<F: Format>(view: &MatrixView<F::Elem>) -> PackedMatrix {
    let packed = PackedMatrix::new::<F>(1, view.row_count, view.column_count);
    // SAFETY: counts are zero outside the view, and the stores stay inside the panels.
    unsafe {
        F::run_vectorized(
            #[inline(always)]
            || {
                for word in 0..packed.depth {
                    let row = word * F::PACK;
                    for column in
                        (0..view.column_count.next_multiple_of(F::PANEL)).step_by(F::LANES)
                    {
                        let mut rows = [F::V::splat(0.0); 2];
                        for (index, value) in rows.iter_mut().enumerate().take(F::PACK) {
                            prefetch(view.get_ptr(row + index + PREFETCH_ROWS, column));
                            let count = view.count_lanes(row + index, column, F::LANES);
                            *value = F::load(view.get_ptr(row + index, column), count);
                        }
                        F::pack_rows(rows).store(packed.get_ptr::<F>(word, column), F::LANES);
                    }
                }
            },
        )
    };
    packed
}

/// Packs the transpose of `view` as the right operand of a GEMM.
pub unsafe fn pack_transposed<F: Format>(view: &MatrixView<F::Elem>) -> PackedMatrix {
    let packed = PackedMatrix::new::<F>(1, view.column_count, view.row_count);
    // SAFETY: the copy has full vectors of words, and the stores stay inside the panels.
    unsafe {
        let copy = LeftMatrix::from_view::<F>(view);
        F::run_vectorized(
            #[inline(always)]
            || {
                for top in (0..view.row_count.next_multiple_of(F::PANEL)).step_by(F::LANES) {
                    for start in (0..packed.depth).step_by(F::LANES) {
                        let mut block = [F::V::splat(0.0); MAX_LANES];
                        for (lane, words) in block.iter_mut().enumerate().take(F::LANES) {
                            if top + lane < view.row_count {
                                let from =
                                    copy.words.get_ptr((top + lane) * copy.strides[0] + start);
                                *words = F::V::load(from, F::LANES);
                            }
                        }
                        for (lane, words) in transpose(block).into_iter().enumerate() {
                            if lane < F::LANES && start + lane < packed.depth {
                                words.store(packed.get_ptr::<F>(start + lane, top), F::LANES);
                            }
                        }
                    }
                }
            },
        )
    };
    packed
}

/// Writes `left · right` to `to`, which has the format `G`.
pub unsafe fn multiply_matrices<F: Format, G: Format<V = F::V>>(
    left: &LeftMatrix,
    right: &PackedMatrix,
    to: &MatrixView<G::Elem>,
) {
    for column in (0..to.column_count).step_by(F::PANEL) {
        for top in (0..to.row_count).step_by(TILE_ROWS) {
            // SAFETY: guaranteed by the caller.
            unsafe {
                with_tile!(
                    to.row_count - top,
                    to.column_count - column,
                    compute_tile::<F, G>(left, right, to, [top, column])
                )
            };
        }
    }
}

#[inline(never)]
unsafe fn compute_tile<F: Format, G: Format<V = F::V>, const R: usize, const W: usize>(
    left: &LeftMatrix,
    right: &PackedMatrix,
    to: &MatrixView<G::Elem>,
    [top, column]: [usize; 2],
) {
    // SAFETY: guaranteed by the caller. Missing rows repeat the last one, and are not stored.
    unsafe {
        F::run_vectorized(
            #[inline(always)]
            || {
                let (to, [stride, step]) = (MatrixView { ..*to }, left.strides);
                let rows: [_; R] = std::array::from_fn(|r| {
                    let row = (top + r).min(to.row_count - 1);
                    left.words.get_ptr(row * stride).cast_const()
                });
                let mut sums = [[F::V::splat(0.0); W]; R];
                accumulate_tile::<F, R, W>(
                    &mut sums,
                    rows,
                    step,
                    right.get_ptr::<F>(0, column),
                    right.depth,
                );
                let is_full_tile =
                    top + R <= to.row_count && column + W * F::LANES <= to.column_count;
                macro_rules! store {
                    (|$row:ident, $column:ident| $count:expr) => {
                        for r in 0..R {
                            for w in 0..W {
                                let ($row, $column) = (top + r, column + w * F::LANES);
                                G::store(sums[r][w], to.get_ptr($row, $column), $count);
                            }
                        }
                    };
                }
                if is_full_tile {
                    store!(|row, column| F::LANES);
                } else {
                    store!(|row, column| to.count_lanes(row, column, F::LANES));
                }
            },
        )
    }
}
