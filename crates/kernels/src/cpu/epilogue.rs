//! GEMM epilogues, which process each output tile while it is in the L1 cache.

use std::ops::Range;

use super::buffer::SharedPtr;
use super::gemm::Gemm;
use super::plan::PixelPair;
use super::simd::{Format, Vector, for_each_vector, prefetch};

/// Takes a tile's accumulators, with a row stride of four vectors, and its output rows and columns.
pub type EpilogueFn<'a> = &'a (dyn Fn(*const f32, &[PixelPair], Range<usize>) + Sync);

/// A matrix of the output's shape that an epilogue accesses, and that is therefore prefetched.
#[derive(Clone, Copy)]
pub struct PrefetchTarget {
    start: SharedPtr<u8>,
    element_bytes: usize,
}

impl PrefetchTarget {
    pub fn new<E>(matrix: SharedPtr<E>) -> Self {
        Self {
            start: matrix.cast_to_bytes(),
            element_bytes: size_of::<E>(),
        }
    }

    #[inline(always)]
    pub fn prefetch_range(self, offset: usize, len: usize) {
        for line in (0..len * self.element_bytes).step_by(64) {
            prefetch(self.start.get_ptr(offset * self.element_bytes + line));
        }
    }
}

/// The position of one vector in the output.
#[derive(Clone, Copy)]
pub struct VectorLocation {
    pub column: usize,
    /// The index of its first element.
    pub offset: usize,
    /// The number of lanes that are in bounds.
    pub count: usize,
}

impl<F: Format> Gemm<'_, F> {
    /// Runs the GEMM, and calls `body` once for each vector of its output. `body` must be
    /// `#[inline(always)]`.
    pub fn run_with_epilogue(
        &self,
        prefetch_targets: &[PrefetchTarget],
        body: impl Fn(F::V, VectorLocation) + Sync + Copy,
    ) {
        let stride = self.dims()[1];
        // SAFETY: `Gemm::new` checked the CPU, and a tile has an accumulator for each of its rows
        // and columns.
        let run_epilogue = |sums: *const f32, rows: &[PixelPair], columns: Range<usize>| unsafe {
            F::run_vectorized(
                #[inline(always)]
                move || {
                    // A copy on the stack cannot be aliased by the stores, so it stays in
                    // registers.
                    let body = body;
                    for (index, &PixelPair { target: row, .. }) in rows.iter().enumerate() {
                        for_each_vector::<F>(
                            columns.len(),
                            #[inline(always)]
                            |column_offset, count| {
                                let column = columns.start + column_offset;
                                let offset = row * stride + column;
                                let location = VectorLocation {
                                    column,
                                    offset,
                                    count,
                                };
                                let sum = sums.add(index * 4 * F::LANES + column_offset);
                                body(F::V::load(sum, F::LANES), location);
                            },
                        );
                    }
                },
            )
        };
        self.for_each_tile(prefetch_targets, &run_epilogue);
    }
}
