//! The weight gradient: at each point, the transformed `dyᵀ` times the transformed `x`, summed over
//! all patches.

use std::ops::Range;

use super::conv::PointPlanes;
use super::transform::{inverse_transform_weights, transform_gradient, transform_input};
use super::{POINT_COUNT, PaddedImage, Patch, Patches};
use crate::cpu::plan::ConvPlan;
use crate::cpu::simd::{Format, Vector, for_each_vector};
use crate::cpu::tile::{LeftOperand, TILE_ROWS, TileOutput, multiply_and_store, with_tile};
use crate::cpu::weight_grad::compute_split_reduction;

/// The output and the input channel count per job. Its accumulators and operands must stay in the
/// L2 cache.
const JOB_CHANNELS: usize = 64;
/// The words in a chunk of patches.
const DEPTH: usize = 48;

struct Operands<'a, F: Format> {
    patches: Patches,
    x: PaddedImage<'a, F>,
    dy: PaddedImage<'a, F>,
}

/// The gradient, `[output_channels, 9, input_channels]`, for the forward `plan` from `x` to `dy`.
pub fn compute_weight_grad<F: Format>(
    plan: &ConvPlan,
    x: &[F::Elem],
    input_channels: usize,
    dy: &[F::Elem],
    output_channels: usize,
) -> Vec<f32> {
    let patches = Patches::from_plan(plan);
    let operands = Operands::<F> {
        patches,
        x: PaddedImage::new(patches, x, input_channels),
        dy: PaddedImage::new(patches, dy, output_channels),
    };
    compute_split_reduction(
        output_channels * 9 * input_channels,
        [output_channels, input_channels],
        [JOB_CHANNELS, JOB_CHANNELS],
        plan.target_pixel_count(),
        &patches.split_into_blocks(DEPTH * F::PACK, F::PACK),
        // SAFETY: the images checked the CPU and the sizes, and this job has exclusive access to
        // the block.
        |chunks, output_channels, input_channels, to| unsafe {
            operands.run_job(chunks, output_channels, input_channels, to)
        },
    )
}

impl<F: Format> Operands<'_, F> {
    /// The offset of `channel` of `word` in a plane, which is a sequence of panels.
    #[inline(always)]
    fn get_plane_offset(word: usize, channel: usize) -> usize {
        (channel / F::PANEL * DEPTH + word) * F::PANEL + channel % F::PANEL
    }

    /// Writes one block of the gradient over `chunks`.
    ///
    /// # Safety
    ///
    /// `to` must point to the entire gradient, with exclusive access to this block.
    #[expect(clippy::redundant_closure, reason = "a function would not be inlined")]
    unsafe fn run_job(
        &self,
        chunks: &[&Range<usize>],
        output_channels: Range<usize>,
        input_channels: Range<usize>,
        to: *mut f32,
    ) {
        let (height, width) = (
            output_channels.len(),
            input_channels.len().next_multiple_of(F::PANEL),
        );
        let sums = PointPlanes::new(height * width);
        let [left, right] =
            [height, width].map(|len| PointPlanes::new(DEPTH * len.next_multiple_of(F::PANEL)));
        let list_patches = |chunk: &&Range<usize>| {
            self.patches
                .iter_range((*chunk).clone())
                .collect::<Vec<_>>()
        };
        let mut remaining_chunks = chunks.iter().map(list_patches);
        let mut next = remaining_chunks.next().unwrap_or_default();

        // SAFETY: all planes are written before they are read, within the sizes above.
        unsafe {
            for index in 0..chunks.len() {
                let patches =
                    std::mem::replace(&mut next, remaining_chunks.next().unwrap_or_default());
                self.pack(
                    &self.dy,
                    &patches,
                    &output_channels,
                    &left,
                    #[inline(always)]
                    |pixels| transform_gradient(pixels),
                );
                self.pack(
                    &self.x,
                    &patches,
                    &input_channels,
                    &right,
                    #[inline(always)]
                    |pixels| transform_input(pixels),
                );
                let (depth, mut prefetch_queue) = (patches.len().div_ceil(F::PACK), next.iter());
                for point in 0..POINT_COUNT {
                    for column in (0..width).step_by(F::PANEL) {
                        let right = right.get_ptr(point, Self::get_plane_offset(0, column));
                        for top in (0..height).step_by(TILE_ROWS) {
                            // Each tile prefetches one patch of the next chunk, which overlaps
                            // memory access with computation.
                            if let Some(patch) = prefetch_queue.next() {
                                self.dy.locate_pixels::<2>(patch).prefetch(&output_channels);
                                self.x.locate_pixels::<4>(patch).prefetch(&input_channels);
                            }
                            let rows = LeftOperand {
                                rows: top..height,
                                words: left.get_ptr(point, 0),
                                index: |row, word| Self::get_plane_offset(word, row),
                            };
                            let sums = sums.get_ptr(point, column * height + top * F::PANEL);
                            with_tile!(
                                height - top,
                                input_channels.len() - column,
                                multiply_and_store::<F>(
                                    &rows,
                                    right,
                                    depth,
                                    &TileOutput::for_panel::<F>(sums, index > 0)
                                )
                            );
                        }
                    }
                }
            }
            self.store_gradient(&sums, output_channels, input_channels, to);
        }
    }

    /// Transforms `patches` and packs them as words, zero-padded to a full panel. See
    /// [`run_job`](Self::run_job) for safety.
    unsafe fn pack<const N: usize>(
        &self,
        image: &PaddedImage<F>,
        patches: &[Patch],
        channels: &Range<usize>,
        to: &PointPlanes,
        transform: impl Fn([[F::V; N]; N]) -> [[F::V; 4]; 4],
    ) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    for (word, pair) in patches.chunks(F::PACK).enumerate() {
                        // An odd last patch is paired with one that is entirely out of bounds, and
                        // so zero.
                        let first = image.locate_pixels::<N>(&pair[0]);
                        let second =
                            image.locate_pixels::<N>(&pair.get(1).copied().unwrap_or_default());
                        for_each_vector::<F>(
                            channels.len(),
                            #[inline(always)]
                            |offset, count| {
                                let first = transform(first.load(channels.start + offset, count));
                                let second = transform(second.load(channels.start + offset, count));
                                for (point, to) in to
                                    .iter_pointers(Self::get_plane_offset(word, offset))
                                    .enumerate()
                                {
                                    let (y, x) = (point / 4, point % 4);
                                    F::pack_rows([first[y][x], second[y][x]]).store(to, F::LANES);
                                }
                            },
                        );
                        let [start, end] = [F::LANES, F::PANEL]
                            .map(|alignment| channels.len().next_multiple_of(alignment));
                        for offset in (start..end).step_by(F::LANES) {
                            for to in to.iter_pointers(Self::get_plane_offset(word, offset)) {
                                F::V::splat(0.0).store(to, F::LANES);
                            }
                        }
                    }
                },
            )
        }
    }

    /// Inverse-transforms `sums` into one block of the gradient. See [`run_job`](Self::run_job) for
    /// safety.
    unsafe fn store_gradient(
        &self,
        sums: &PointPlanes,
        output_channels: Range<usize>,
        input_channels: Range<usize>,
        to: *mut f32,
    ) {
        let (height, channel_count) = (output_channels.len(), self.x.channel_count);
        // SAFETY: guaranteed by the caller.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    for (row, output) in output_channels.enumerate() {
                        for_each_vector::<F>(
                            input_channels.len(),
                            #[inline(always)]
                            |input_offset, count| {
                                let word = (input_offset / F::PANEL * height + row) * F::PANEL
                                    + input_offset % F::PANEL;
                                let taps =
                                    inverse_transform_weights(sums.load(word), F::V::splat(0.5));
                                for (tap, value) in taps.as_flattened().iter().enumerate() {
                                    let offset = (output * 9 + tap) * channel_count
                                        + input_channels.start
                                        + input_offset;
                                    value.store(to.add(offset), count);
                                }
                            },
                        );
                    }
                },
            )
        }
    }
}
