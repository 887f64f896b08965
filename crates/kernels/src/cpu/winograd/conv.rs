//! The forward convolution. With flipped weights, it is also the data gradient.

use std::ops::Range;

use super::transform::{inverse_transform_output, transform_input};
use super::{POINT_COUNT, PaddedImage, Patch, Patches};
use crate::cpu::buffer::ScratchBuffer;
use crate::cpu::pack::PackedMatrix;
use crate::cpu::plan::ConvPlan;
use crate::cpu::simd::{Format, Vector, prefetch};
use crate::cpu::sink::{Sink, TileLocation};
use crate::cpu::tile::{LeftOperand, TILE_ROWS, TileOutput, multiply_and_store, with_tile};

/// The patch count per job. Their transformed inputs must stay in the L2 cache.
const JOB_PATCHES: usize = 8 * TILE_ROWS;

/// A convolution, split into blocks of patches.
pub struct Jobs<'a, F: Format> {
    patches: Patches,
    blocks: Vec<Range<usize>>,
    source: PaddedImage<'a, F>,
    weights: &'a PackedMatrix,
}

/// One matrix, or *plane*, for each point. A cache line of padding prevents cache set conflicts.
pub(super) struct PointPlanes {
    words: ScratchBuffer,
    stride: usize,
}

impl PointPlanes {
    pub fn new(words: usize) -> Self {
        let stride = words.next_multiple_of(32) + 16;
        Self {
            words: ScratchBuffer::new(POINT_COUNT * stride),
            stride,
        }
    }

    #[inline(always)]
    pub fn get_ptr(&self, point: usize, word: usize) -> *mut f32 {
        self.words.get_ptr(point * self.stride + word)
    }

    /// Iterates over the address of `word` in each plane, without the multiplication of
    /// [`get_ptr`](Self::get_ptr).
    #[inline(always)]
    pub fn iter_pointers(&self, word: usize) -> impl Iterator<Item = *mut f32> + use<> {
        let (first, stride) = (self.words.get_ptr(word), self.stride);
        (0..POINT_COUNT).map(move |point| first.wrapping_add(point * stride))
    }

    /// # Safety
    ///
    /// The CPU must have `V`'s instructions, and a vector at `word` of each plane must be
    /// initialized.
    #[inline(always)]
    pub unsafe fn load<V: Vector>(&self, word: usize) -> [[V; 4]; 4] {
        // SAFETY: guaranteed by the caller.
        unsafe {
            let mut points = [[V::splat(0.0); 4]; 4];
            for (value, from) in points
                .as_flattened_mut()
                .iter_mut()
                .zip(self.iter_pointers(word))
            {
                *value = V::load(from, V::LANES);
            }
            points
        }
    }
}

impl<'a, F: Format> Jobs<'a, F> {
    pub fn new(plan: &ConvPlan, source: &'a [F::Elem], weights: &'a PackedMatrix) -> Self {
        let (patches, channel_count) = (
            Patches::from_plan(plan),
            weights.depth / POINT_COUNT * F::PACK,
        );
        assert!(channel_count.is_multiple_of(F::LANES));
        Self {
            patches,
            blocks: patches.split_into_blocks(JOB_PATCHES, TILE_ROWS),
            source: PaddedImage::new(patches, source, channel_count),
            weights,
        }
    }

    /// The pixel count of each block.
    pub fn iter_pixel_counts(&self) -> impl ExactSizeIterator<Item = usize> {
        self.blocks.iter().map(|block| {
            let patches = self.patches.iter_range(block.clone());
            patches
                .map(|patch| self.patches.list_output_rows(&patch).1)
                .sum()
        })
    }

    /// Computes `columns` of block `index` into `sink`. `columns` must start at a panel boundary.
    ///
    /// # Safety
    ///
    /// `sink` must be valid for that range, with exclusive access.
    pub unsafe fn run(&self, index: usize, columns: Range<usize>, sink: &Sink<F>) {
        let patches: Vec<_> = self
            .patches
            .iter_range(self.blocks[index].clone())
            .collect();
        let (height, depth) = (patches.len(), self.weights.depth / POINT_COUNT);
        let (left, sums) = (
            PointPlanes::new(height * depth),
            PointPlanes::new(height * F::PANEL),
        );
        let prefetch_line_count = (depth * F::PANEL / 16).div_ceil(height.div_ceil(TILE_ROWS));
        // SAFETY: `new` checked the CPU and the sizes, and the planes are written before they are
        // read.
        unsafe {
            self.transform_patches(&patches, &left);
            for column in columns.clone().step_by(F::PANEL) {
                let mut prefetch_queue = patches.iter();
                for point in 0..POINT_COUNT {
                    let right = self.weights.get_ptr::<F>(point * depth, column);
                    let mut next = right.wrapping_add(depth * F::PANEL);
                    for top in (0..height).step_by(TILE_ROWS) {
                        // Each tile prefetches its part of the next point's weights.
                        for _ in 0..prefetch_line_count {
                            prefetch(next);
                            next = next.wrapping_add(16);
                        }
                        // During the last points, each tile prefetches one patch of the output.
                        if point >= POINT_COUNT - TILE_ROWS
                            && let Some(patch) = prefetch_queue.next()
                        {
                            let (rows, len) = self.patches.list_output_rows(patch);
                            sink.prefetch(
                                &rows[..len],
                                self.weights.column_count,
                                column,
                                F::PANEL,
                            );
                        }
                        let rows = LeftOperand {
                            rows: top..height,
                            words: left.get_ptr(point, 0),
                            index: |row, word| row * depth + word,
                        };
                        let to =
                            TileOutput::for_panel::<F>(sums.get_ptr(point, top * F::PANEL), false);
                        with_tile!(
                            height - top,
                            columns.end - column,
                            multiply_and_store::<F>(&rows, right, depth, &to)
                        );
                    }
                }
                match const { F::PANEL > 2 * F::LANES } && columns.end - column > 2 * F::LANES {
                    true => self.store_patches::<4>(index, &patches, &sums, column, sink),
                    false => self.store_patches::<2>(index, &patches, &sums, column, sink),
                }
            }
        }
    }

    /// Transforms each patch's input into one row of each plane. See [`run`](Self::run) for safety.
    unsafe fn transform_patches(&self, patches: &[Patch], to: &PointPlanes) {
        let channel_count = self.source.channel_count;
        // SAFETY: guaranteed by the caller.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    for (row, patch) in patches.iter().enumerate() {
                        let pointers = self.source.locate_pixels::<4>(patch);
                        for channel in (0..channel_count).step_by(F::LANES) {
                            let points = transform_input(pointers.load(channel, F::LANES));
                            let planes =
                                to.iter_pointers((row * channel_count + channel) / F::PACK);
                            for (&value, to) in points.as_flattened().iter().zip(planes) {
                                F::store(value, to.cast(), F::LANES);
                            }
                        }
                    }
                },
            )
        }
    }

    /// Inverse-transforms `W` vectors of each patch into `sink`. See [`run`](Self::run) for safety.
    unsafe fn store_patches<const W: usize>(
        &self,
        index: usize,
        patches: &[Patch],
        sums: &PointPlanes,
        column: usize,
        sink: &Sink<F>,
    ) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    for (row, patch) in patches.iter().enumerate() {
                        let mut pixels = [[F::V::splat(0.0); W]; 4];
                        for w in 0..W {
                            let [[a, b], [c, d]] =
                                inverse_transform_output(sums.load(row * F::PANEL + w * F::LANES));
                            let second = if patch.in_bounds[1][2] { b } else { c };
                            for (pixel, value) in pixels.iter_mut().zip([a, second, c, d]) {
                                pixel[w] = value;
                            }
                        }
                        let (rows, len) = self.patches.list_output_rows(patch);
                        let location = TileLocation {
                            index,
                            rows: &rows[..len],
                            is_first: row == 0,
                            column,
                        };
                        sink.store_tile(pixels, &location, self.weights.column_count);
                    }
                },
            )
        }
    }
}
