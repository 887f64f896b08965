//! Packs fp32 weights as the right operand of a GEMM, and casts them to the format's element type.

use std::borrow::Cow;
use std::ops::Range;

use super::buffer::{ScratchBuffer, run_parallel, run_parallel_blocks};
use super::simd::{Format, MAX_LANES, Vector, prefetch};
use super::winograd::{ConvAlgorithm, transform_weights};

/// The prefetch distance, in elements.
const PREFETCH_DISTANCE: usize = 128;

/// A layer's weight, and the algorithm to pack it for.
#[derive(Clone, Copy)]
pub struct Weight<'a> {
    pub values: &'a [f32],
    /// `[output_channels, tap_count, input_channels]`
    pub dims: [usize; 3],
    pub algorithm: ConvAlgorithm,
}

impl<'a> Weight<'a> {
    fn packed_dims<F: Format>(self) -> [usize; 3] {
        let [output_channels, tap_count, input_channels] = self.dims;
        assert!(
            F::is_available() && self.values.len() == output_channels * tap_count * input_channels
        );
        [
            output_channels,
            self.algorithm.count_matrices(tap_count),
            input_channels,
        ]
    }

    /// The weights of the output channels in `range`, clamped to the channel count, and transformed
    /// if the algorithm is Winograd.
    fn get_output_channels<F: Format>(
        self,
        range: Range<usize>,
        is_backward: bool,
    ) -> Cow<'a, [f32]> {
        let [output_channels, tap_count, input_channels] = self.dims;
        let [start, end] = [range.start, range.end]
            .map(|offset| offset.min(output_channels) * tap_count * input_channels);
        match self.algorithm {
            ConvAlgorithm::Direct => self.values[start..end].into(),
            ConvAlgorithm::Winograd => {
                transform_weights::<F>(&self.values[start..end], input_channels, is_backward).into()
            }
        }
    }
}

/// A matrix as `[panels][depth][F::PANEL]` words, zero-padded after its last column. Its rows are
/// the window's taps, or Winograd's points, each with `channel_count` padded to full words.
pub struct PackedMatrix {
    pub words: ScratchBuffer,
    pub depth: usize,
    pub column_count: usize,
    pub algorithm: ConvAlgorithm,
}

impl PackedMatrix {
    pub fn new<F: Format>(tap_count: usize, channel_count: usize, column_count: usize) -> Self {
        let depth = tap_count * channel_count.div_ceil(F::PACK);
        Self {
            words: ScratchBuffer::new(depth * column_count.next_multiple_of(F::PANEL)),
            depth,
            column_count,
            algorithm: ConvAlgorithm::Direct,
        }
    }

    #[inline(always)]
    pub fn get_ptr<F: Format>(&self, row: usize, column: usize) -> *mut f32 {
        self.words
            .get_ptr((column / F::PANEL * self.depth + row) * F::PANEL + column % F::PANEL)
    }

    /// For the forward pass: the columns are the outputs of `weight`.
    pub fn pack_forward<F: Format>(weight: Weight) -> Self {
        let [output_channels, tap_count, input_channels] = weight.packed_dims::<F>();
        let packed = Self {
            algorithm: weight.algorithm,
            ..Self::new::<F>(tap_count, input_channels, output_channels)
        };
        // If each tap fills its last word, a row of the weight is one contiguous segment.
        let (segment_count, len) = if input_channels.is_multiple_of(F::PACK) {
            (1, tap_count * input_channels)
        } else {
            (tap_count, input_channels)
        };
        let depth = len.div_ceil(F::PACK);
        run_parallel(
            output_channels.next_multiple_of(F::PANEL) / F::LANES,
            |block| {
                let column = block * F::LANES;
                let weight = weight.get_output_channels::<F>(column..column + F::LANES, false);
                // SAFETY: reads stay within a segment of an existing output; only this job writes
                // these columns.
                unsafe {
                    F::run_vectorized(
                        #[inline(always)]
                        || {
                            for segment in 0..segment_count {
                                for start in (0..depth).step_by(F::LANES) {
                                    let count = (len - start * F::PACK).min(F::LANES * F::PACK);
                                    let mut vector_block = [F::V::splat(0.0); MAX_LANES];
                                    for (lane, row) in
                                        vector_block.iter_mut().enumerate().take(F::LANES)
                                    {
                                        if column + lane < output_channels {
                                            let offset = (lane * segment_count + segment) * len
                                                + start * F::PACK;
                                            *row = F::pack_consecutive(
                                                weight.as_ptr().add(offset),
                                                count,
                                            );
                                            // The hardware prefetcher does not track this many
                                            // rows.
                                            for line in 0..F::PACK {
                                                prefetch(weight.as_ptr().wrapping_add(
                                                    offset + PREFETCH_DISTANCE + line * F::LANES,
                                                ));
                                            }
                                        }
                                    }
                                    for (lane, words) in transpose(vector_block)
                                        .into_iter()
                                        .enumerate()
                                        .take(F::LANES)
                                    {
                                        if start + lane < depth {
                                            words.store(
                                                packed.get_ptr::<F>(
                                                    segment * depth + start + lane,
                                                    column,
                                                ),
                                                F::LANES,
                                            );
                                        }
                                    }
                                }
                            }
                        },
                    )
                }
            },
        );
        packed
    }

    /// For the data gradient: the columns are the inputs of `weight`.
    pub fn pack_backward<F: Format>(weight: Weight) -> Self {
        let [output_channels, tap_count, input_channels] = weight.packed_dims::<F>();
        let packed = Self {
            algorithm: weight.algorithm,
            ..Self::new::<F>(tap_count, output_channels, input_channels)
        };
        let depth = output_channels.div_ceil(F::PACK);
        run_parallel_blocks(depth, 16, |_, words| {
            // SAFETY: counts are zero outside the weight; only this job writes these rows.
            unsafe {
                F::run_vectorized(
                    #[inline(always)]
                    || {
                        for word in words {
                            let first = word * F::PACK;
                            let weight =
                                weight.get_output_channels::<F>(first..first + F::PACK, true);
                            for tap in 0..tap_count {
                                for column in
                                    (0..input_channels.next_multiple_of(F::PANEL)).step_by(F::LANES)
                                {
                                    let count = input_channels.saturating_sub(column).min(F::LANES);
                                    let mut rows = [F::V::splat(0.0); 2];
                                    for (index, row) in rows.iter_mut().enumerate().take(F::PACK) {
                                        let from = weight.as_ptr().wrapping_add(
                                            (index * tap_count + tap) * input_channels + column,
                                        );
                                        prefetch(from.wrapping_add(4 * PREFETCH_DISTANCE));
                                        *row = F::V::load(
                                            from,
                                            if first + index < output_channels {
                                                count
                                            } else {
                                                0
                                            },
                                        );
                                    }
                                    let to = packed.get_ptr::<F>(tap * depth + word, column);
                                    prefetch(to.wrapping_add(F::PANEL));
                                    F::pack_rows(rows).store(to, F::LANES);
                                }
                            }
                        }
                    },
                )
            }
        });
        packed
    }
}

/// Transposes the first `LANES` vectors, by log2(`LANES`) perfect shuffles.
#[inline(always)]
pub fn transpose<V: Vector>(mut vector_block: [V; MAX_LANES]) -> [V; MAX_LANES] {
    for _ in 0..V::LANES.ilog2() {
        let previous = vector_block;
        for index in 0..V::LANES / 2 {
            [vector_block[2 * index], vector_block[2 * index + 1]] =
                previous[index].interleave(previous[index + V::LANES / 2]);
        }
    }
    vector_block
}
