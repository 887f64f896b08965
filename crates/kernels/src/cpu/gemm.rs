//! The implicit GEMM of pixels and packed weights: a convolution, its data gradient, or a linear
//! layer.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use rayon::prelude::*;

use super::buffer::{SharedPtr, create_vec_with, run_parallel};
use super::epilogue::{EpilogueFn, PrefetchTarget};
use super::moments::PartialMoments;
use super::pack::PackedMatrix;
use super::plan::{ConvPlan, PixelPair, RowChunk, TapRun};
use super::simd::{Format, Vector};
use super::sink::{Sink, TileLocation};
use super::tile::{TILE_ROWS, accumulate_tile, with_tile};
use super::winograd::{self, ConvAlgorithm};

/// The row count per job.
const JOB_ROWS: usize = 32 * TILE_ROWS;
/// The size of one job's weights, which must stay in the L2 cache for all its rows.
const JOB_WEIGHT_BYTES: usize = 384 << 10;

/// A tile with an epilogue prefetches one output row before each segment of its reduction. The two
/// extra segments cover the latency of the last prefetch.
const PREFETCH_SEGMENTS: usize = TILE_ROWS + 2;

/// The rows of a GEMM, split into chunks.
enum Jobs<'a, F: Format> {
    Direct(Vec<RowChunk<'a>>),
    Winograd(winograd::Jobs<'a, F>),
}

/// A GEMM whose operands are prepared.
pub struct Gemm<'a, F: Format> {
    plan: &'a ConvPlan,
    source: Cow<'a, [F::Elem]>,
    /// The word count per source pixel.
    pixel_words: usize,
    weights: Arc<PackedMatrix>,
}

impl<'a, F: Format> Gemm<'a, F> {
    /// `source` is `[source pixels, channel_count]`.
    pub fn new(
        plan: &'a ConvPlan,
        source: &'a [F::Elem],
        channel_count: usize,
        weights: Arc<PackedMatrix>,
    ) -> Self {
        let pixel_words = channel_count.div_ceil(F::PACK);
        assert!(F::is_available() && source.len() == plan.source_pixel_count() * channel_count);
        assert_eq!(
            weights.depth,
            weights.algorithm.count_matrices(plan.tap_count) * pixel_words
        );
        let source = if channel_count.is_multiple_of(F::PACK) {
            Cow::Borrowed(source)
        } else {
            Cow::Owned(pad_channels(source, channel_count))
        };
        Self {
            plan,
            source,
            pixel_words,
            weights,
        }
    }

    /// The rows and columns of the result.
    pub fn dims(&self) -> [usize; 2] {
        [self.plan.target_pixel_count(), self.weights.column_count]
    }

    fn len(&self) -> usize {
        self.dims().iter().product()
    }

    pub fn compute(&self) -> Vec<F::Elem> {
        // SAFETY: `run` writes every column of every target pixel.
        unsafe {
            create_vec_with(self.len(), |to| {
                self.run(&self.plan_jobs(), Sink::Write(to))
            })
        }
    }

    /// The result, and its mean and biased variance as `[2, columns]`.
    pub fn compute_with_moments(&self) -> (Vec<F::Elem>, Vec<f32>) {
        let jobs = self.plan_jobs();
        let pixel_counts = match &jobs {
            Jobs::Direct(chunks) => chunks.iter().map(|chunk| chunk.rows.len()).collect(),
            Jobs::Winograd(jobs) => jobs.iter_pixel_counts().collect(),
        };
        let partials = PartialMoments::new(pixel_counts, self.weights.column_count);
        // SAFETY: `run` writes every column of every target pixel, and of every chunk's partials.
        unsafe {
            (
                create_vec_with(self.len(), |to| {
                    self.run(&jobs, Sink::WriteWithMoments(to, &partials))
                }),
                partials.merge(),
            )
        }
    }

    /// Calls `epilogue` for each tile, after prefetching the tile's part of `prefetch_targets`.
    pub fn for_each_tile(&self, prefetch_targets: &[PrefetchTarget], epilogue: EpilogueFn) {
        self.run(
            &self.plan_jobs(),
            Sink::Epilogue(epilogue, prefetch_targets),
        );
    }

    pub fn accumulate_into(&self, sum: &mut [F::Elem]) {
        assert_eq!(sum.len(), self.len());
        self.run(&self.plan_jobs(), Sink::Accumulate(SharedPtr::new(sum)));
    }

    fn plan_jobs(&self) -> Jobs<'_, F> {
        match self.weights.algorithm {
            ConvAlgorithm::Direct => Jobs::Direct(self.plan.split_into_chunks(JOB_ROWS)),
            ConvAlgorithm::Winograd => {
                Jobs::Winograd(winograd::Jobs::new(self.plan, &self.source, &self.weights))
            }
        }
    }

    fn run(&self, jobs: &Jobs<F>, sink: Sink<F>) {
        let PackedMatrix {
            depth,
            column_count,
            ..
        } = *self.weights;
        let panel_count = column_count.div_ceil(F::PANEL);
        // With few row chunks, the columns are split too, for parallelism.
        let (chunks, group_count) = match jobs {
            Jobs::Direct(chunks) => {
                let max_job_panels = (JOB_WEIGHT_BYTES / (depth * F::PANEL * 4)).max(1);
                let group_count = 16usize.div_ceil(chunks.len().max(1));
                (
                    chunks.len(),
                    group_count.max(panel_count.div_ceil(max_job_panels)),
                )
            }
            // Each group transforms the same pixels again. The result does not depend on the group
            // count.
            Jobs::Winograd(jobs) => {
                let chunks = jobs.iter_pixel_counts().len();
                (
                    chunks,
                    (2 * rayon::current_num_threads()).div_ceil(chunks.max(1)),
                )
            }
        };
        let width = panel_count.div_ceil(group_count) * F::PANEL;
        run_parallel(column_count.div_ceil(width) * chunks, |job| {
            let (start, index) = (job / chunks * width, job % chunks);
            let columns = start..column_count.min(start + width);
            match jobs {
                Jobs::Direct(chunks) => self.run_direct_job(&chunks[index], index, columns, &sink),
                // SAFETY: `new` checked the sizes, and no other job accesses these rows and
                // columns.
                Jobs::Winograd(jobs) => unsafe { jobs.run(index, columns, &sink) },
            }
        });
    }

    fn run_direct_job(
        &self,
        chunk: &RowChunk,
        index: usize,
        columns: Range<usize>,
        sink: &Sink<F>,
    ) {
        if matches!(sink, Sink::Accumulate(_)) && chunk.class.runs.is_empty() {
            return;
        }
        let rows = self.plan.list_rows(chunk);
        for start in (0..rows.len()).step_by(TILE_ROWS) {
            let (rows, next_rows) = rows[start..].split_at(TILE_ROWS.min(rows.len() - start));
            let next_rows = &next_rows[..TILE_ROWS.min(next_rows.len())];
            for column in columns.clone().step_by(F::PANEL) {
                let location = TileLocation {
                    index,
                    rows,
                    is_first: start == 0,
                    column,
                };
                // SAFETY: `new` checked the CPU and the sizes; no other job accesses these rows and
                // columns.
                unsafe {
                    with_tile!(
                        rows.len(),
                        columns.end - column,
                        compute_tile::<F>(
                            self,
                            &Tile {
                                location,
                                runs: &chunk.class.runs,
                                next_rows
                            },
                            sink
                        )
                    )
                };
            }
        }
    }
}

/// Appends a zero to each pixel of `channel_count` elements.
fn pad_channels<E: Zeroable + Copy + Send + Sync>(source: &[E], channel_count: usize) -> Vec<E> {
    const JOB_PIXELS: usize = 1 << 12;
    let mut padded = bytemuck::zeroed_vec(source.len() / channel_count * (channel_count + 1));
    let blocks = padded
        .par_chunks_mut(JOB_PIXELS * (channel_count + 1))
        .zip(source.par_chunks(JOB_PIXELS * channel_count));
    blocks.for_each(|(padded, source)| match channel_count {
        // A constant lets the compiler unroll the copy of an RGB pixel.
        3 => padded
            .as_chunks_mut::<4>()
            .0
            .iter_mut()
            .zip(source.as_chunks::<3>().0)
            .for_each(|(to, from)| to[..3].copy_from_slice(from)),
        _ => padded
            .chunks_mut(channel_count + 1)
            .zip(source.chunks(channel_count))
            .for_each(|(to, from)| to[..channel_count].copy_from_slice(from)),
    });
    padded
}

/// A tile to compute.
struct Tile<'a> {
    location: TileLocation<'a>,
    runs: &'a [TapRun],
    /// The rows of the tile below.
    next_rows: &'a [PixelPair],
}

/// # Safety
///
/// `tile` must come from `gemm`'s plan, and `sink` must be valid for it, with exclusive access.
#[inline(never)]
unsafe fn compute_tile<F: Format, const R: usize, const W: usize>(
    gemm: &Gemm<F>,
    tile: &Tile,
    sink: &Sink<F>,
) {
    // SAFETY: a plan's runs stay inside the source, and counts stop at the last column.
    unsafe {
        F::run_vectorized(
            #[inline(always)]
            move || {
                // Outside this closure, `tile` would be loaded in wider pieces than it was stored
                // in. That defeats store forwarding, and waits for the previous tile's stores.
                let TileLocation { rows, column, .. } = tile.location;
                let (words, column_count) = (gemm.pixel_words, gemm.weights.column_count);
                let source = gemm.source.as_ptr().cast::<f32>();
                let interleaves_prefetch = matches!(sink, Sink::Epilogue(..));
                if !interleaves_prefetch {
                    sink.prefetch(tile.next_rows, column_count, column, W * F::LANES);
                }
                // Missing rows repeat the last one, and are not stored.
                let pixels: [_; R] =
                    std::array::from_fn(|r| source.add(rows[r.min(rows.len() - 1)].source * words));
                let mut sums = [[F::V::splat(0.0); W]; R];
                for (index, run) in tile.runs.iter().enumerate() {
                    let left = pixels.map(|pixel| pixel.offset(run.offset * words as isize));
                    let panel = gemm.weights.get_ptr::<F>(run.tap * words, column);
                    let (depth, mut depth_offset) = (run.len * words, 0);
                    // Prefetching all these cache lines at once would stall, so each row's prefetch
                    // is followed by one segment of the reduction.
                    if interleaves_prefetch && index == 0 {
                        for row in rows.chunks(1) {
                            sink.prefetch(row, column_count, column, W * F::LANES);
                            let (left, len) = (
                                left.map(|row| row.add(depth_offset)),
                                depth / PREFETCH_SEGMENTS,
                            );
                            accumulate_tile::<F, R, W>(
                                &mut sums,
                                left,
                                1,
                                panel.add(depth_offset * F::PANEL),
                                len,
                            );
                            depth_offset += len;
                        }
                    }
                    let left = left.map(|row| row.add(depth_offset));
                    accumulate_tile::<F, R, W>(
                        &mut sums,
                        left,
                        1,
                        panel.add(depth_offset * F::PANEL),
                        depth - depth_offset,
                    );
                }
                sink.store_tile(sums, &tile.location, column_count);
            },
        )
    }
}
