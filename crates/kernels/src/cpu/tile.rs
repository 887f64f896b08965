//! The micro-kernel: one tile of a GEMM, accumulated in registers.

use std::ops::Range;

use super::simd::{Format, Vector};

/// The maximum row count of a tile.
pub const TILE_ROWS: usize = 6;

/// `R` rows of `W` vectors.
pub type Accumulators<F, const R: usize, const W: usize> = [[<F as Format>::V; W]; R];

/// Adds `left · panel` to `sums`. Each row of `left` has `depth` words with the stride `step`.
///
/// # Safety
///
/// The CPU must have `F`'s instructions, and all those words must be initialized.
#[inline(always)]
pub unsafe fn accumulate_tile<F: Format, const R: usize, const W: usize>(
    sums: &mut Accumulators<F, R, W>,
    left: [*const f32; R],
    step: usize,
    panel: *const f32,
    depth: usize,
) {
    // SAFETY: guaranteed by the caller. A row of bfloat16 may be unaligned.
    unsafe {
        for k in 0..depth {
            let mut right = [F::V::splat(0.0); W];
            for (w, right) in right.iter_mut().enumerate() {
                *right = F::V::load(panel.add(k * F::PANEL + w * F::LANES), F::LANES);
            }
            for r in 0..R {
                let word = F::V::splat(left[r].add(k * step).read_unaligned());
                for w in 0..W {
                    sums[r][w] = F::dot(sums[r][w], word, right[w]);
                }
            }
        }
    }
}

/// Calls `$function::<F, R, W>($arguments)` with the smallest tile that holds `$rows` by
/// `$column_count`.
macro_rules! with_tile {
    ($rows:expr, $column_count:expr, $function:ident::<$format:ident $(, $other:ident)?>($($argument:expr),*)) => {{
        let is_wide = const { $format::PANEL > 2 * $format::LANES } && $column_count > 2 * $format::LANES;
        match ($rows > 4, is_wide) {
            (true, true) => $function::<$format, $($other,)? 6, 4>($($argument),*),
            (true, false) => $function::<$format, $($other,)? 6, 2>($($argument),*),
            (false, true) => $function::<$format, $($other,)? 4, 4>($($argument),*),
            (false, false) => $function::<$format, $($other,)? 4, 2>($($argument),*),
        }
    }};
}
pub(super) use with_tile;

/// Rows of a left operand.
pub struct LeftOperand<S> {
    /// A tile uses the first `R`.
    pub rows: Range<usize>,
    pub words: *const f32,
    /// Maps a row and a word to an offset in `words`. The stride within a row must be constant.
    pub index: S,
}

/// The destination of a tile.
#[derive(Clone, Copy)]
pub struct TileOutput {
    /// Partial sums to add, in the layout of a panel.
    pub partial_sums: Option<*mut f32>,
    pub to: *mut f32,
    pub stride: usize,
    pub column_count: usize,
}

impl TileOutput {
    /// Writes rows of a panel at `to`, or adds to them if `accumulates`.
    pub fn for_panel<F: Format>(to: *mut f32, accumulates: bool) -> Self {
        Self {
            partial_sums: accumulates.then_some(to),
            to,
            stride: F::PANEL,
            column_count: F::PANEL,
        }
    }
}

/// Multiplies the first `R` rows of `left` by the panel `right`.
///
/// # Safety
///
/// The CPU must have `F`'s instructions, and `depth` words of both operands must be packed.
#[inline(never)]
pub unsafe fn multiply_and_store<F: Format, const R: usize, const W: usize>(
    left: &LeftOperand<impl Fn(usize, usize) -> usize>,
    right: *const f32,
    depth: usize,
    target: &TileOutput,
) {
    // SAFETY: guaranteed by the caller. Missing rows repeat the last one, and are not stored.
    unsafe {
        F::run_vectorized(
            #[inline(always)]
            || {
                let LeftOperand { rows, words, index } = left;
                let left: [_; R] = std::array::from_fn(|r| {
                    words.add(index((rows.start + r).min(rows.end - 1), 0))
                });
                let mut sums = [[F::V::splat(0.0); W]; R];
                accumulate_tile::<F, R, W>(
                    &mut sums,
                    left,
                    index(0, 1) - index(0, 0),
                    right,
                    depth,
                );
                let TileOutput {
                    partial_sums,
                    to,
                    stride,
                    column_count,
                } = *target;
                macro_rules! store {
                    ($height:expr, $column_count:expr) => {
                        for r in 0..R {
                            for w in 0..W {
                                if r < $height {
                                    let (mut sum, column) = (sums[r][w], w * F::LANES);
                                    if let Some(partial_sums) = partial_sums {
                                        let from = partial_sums.add(r * F::PANEL + column);
                                        sum = sum + F::V::load(from, F::LANES);
                                    }
                                    let count = $column_count.saturating_sub(column).min(F::LANES);
                                    sum.store(to.wrapping_add(r * stride + column), count);
                                }
                            }
                        }
                    };
                }
                if rows.len() >= R && column_count >= W * F::LANES {
                    store!(R, W * F::LANES);
                } else {
                    store!(rows.len(), column_count);
                }
            },
        )
    }
}
