//! The destinations of a GEMM's output tiles.

use std::mem::MaybeUninit;

use super::buffer::SharedPtr;
use super::epilogue::{EpilogueFn, PrefetchTarget};
use super::moments::PartialMoments;
use super::plan::PixelPair;
use super::simd::{Format, Vector};

/// The destination of the output, which is `[target pixels, column_count]`.
pub enum Sink<'a, F: Format> {
    Write(SharedPtr<F::Elem>),
    /// Also accumulates each column's moments while the tile is still in registers.
    WriteWithMoments(SharedPtr<F::Elem>, &'a PartialMoments),
    Accumulate(SharedPtr<F::Elem>),
    Epilogue(EpilogueFn<'a>, &'a [PrefetchTarget]),
}

/// The position of a tile in the output.
#[derive(Clone, Copy)]
pub struct TileLocation<'a> {
    /// The index of its chunk.
    pub index: usize,
    pub rows: &'a [PixelPair],
    /// Whether these are the chunk's first rows.
    pub is_first: bool,
    pub column: usize,
}

impl<F: Format> Sink<'_, F> {
    /// Prefetches `len` columns of `rows`, starting at `column`. `column_count` is the row stride.
    #[inline(always)]
    pub fn prefetch(&self, rows: &[PixelPair], column_count: usize, column: usize, len: usize) {
        for row in rows {
            let prefetch_row = |matrix: &PrefetchTarget| {
                matrix.prefetch_range(row.target * column_count + column, len)
            };
            match *self {
                Self::Write(to) | Self::WriteWithMoments(to, _) | Self::Accumulate(to) => {
                    prefetch_row(&PrefetchTarget::new(to))
                }
                Self::Epilogue(_, prefetch_targets) => {
                    prefetch_targets.iter().for_each(prefetch_row)
                }
            }
        }
    }

    /// Stores the in-bounds part of a tile. The output has `column_count` columns.
    ///
    /// # Safety
    ///
    /// The sink must be valid for `location`, with exclusive access.
    #[inline(always)]
    pub unsafe fn store_tile<const R: usize, const W: usize>(
        &self,
        sums: [[F::V; W]; R],
        location: &TileLocation,
        column_count: usize,
    ) {
        let (height, width) = (location.rows.len(), column_count - location.column);
        // SAFETY: guaranteed by the caller.
        unsafe {
            if height == R && width >= W * F::LANES {
                store_in_bounds::<F, R, W>(sums, location, self, column_count, R, W * F::LANES);
            } else {
                store_in_bounds::<F, R, W>(sums, location, self, column_count, height, width);
            }
        }
    }
}

/// Stores the first `height` rows and `width` columns of a tile. The safety contract is that of
/// [`Sink::store_tile`].
#[inline(always)]
unsafe fn store_in_bounds<F: Format, const R: usize, const W: usize>(
    sums: [[F::V; W]; R],
    location: &TileLocation,
    sink: &Sink<F>,
    column_count: usize,
    height: usize,
    width: usize,
) {
    let starts: [_; R] = std::array::from_fn(|r| {
        location.rows[r.min(height - 1)].target * column_count + location.column
    });
    let count_lanes = |w: usize| width.saturating_sub(w * F::LANES).min(F::LANES);
    macro_rules! for_each_accumulator {
        (|$sum:ident, $offset:ident, $w:ident| $body:expr) => {
            for r in 0..R {
                for $w in 0..W {
                    if r < height {
                        let ($sum, $offset) = (sums[r][$w], starts[r] + $w * F::LANES);
                        $body
                    }
                }
            }
        };
    }
    // SAFETY: guaranteed by the caller.
    unsafe {
        match *sink {
            Sink::Write(to) => {
                for_each_accumulator!(|sum, offset, w| F::store(
                    sum,
                    to.get_ptr(offset),
                    count_lanes(w)
                ))
            }
            Sink::Accumulate(to) => for_each_accumulator!(|sum, offset, w| F::store(
                sum + F::load(to.get_ptr(offset), count_lanes(w)),
                to.get_ptr(offset),
                count_lanes(w)
            )),
            Sink::Epilogue(epilogue, _) => {
                let mut tile = MaybeUninit::<[[F::V; 4]; R]>::uninit();
                let tile = tile.as_mut_ptr().cast::<f32>();
                for (r, sums) in sums.into_iter().enumerate() {
                    for (w, sum) in sums.into_iter().enumerate() {
                        sum.store(tile.add(r * 4 * F::LANES + w * F::LANES), F::LANES);
                    }
                }
                epilogue(
                    tile,
                    location.rows,
                    location.column..location.column + width.min(W * F::LANES),
                );
            }
            Sink::WriteWithMoments(to, partials) => {
                for_each_accumulator!(|sum, offset, w| F::store(
                    sum,
                    to.get_ptr(offset),
                    count_lanes(w)
                ));
                for w in 0..W {
                    let mut values = [sums[0][w]; R];
                    for r in 0..R {
                        values[r] = sums[r][w];
                    }
                    partials.add(
                        location.index,
                        location.column + w * F::LANES,
                        values,
                        height,
                        location.is_first,
                    );
                }
            }
        }
    }
}
