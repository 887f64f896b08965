//! The weight gradient: `dyᵀ` times the windows of `x`, summed over all pixels.
//!
//! The reduction axis is the pixels, so both operands are packed, one chunk of pixels at a time.

use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{ScratchBuffer, SharedPtr, create_vec_with, run_parallel};
use super::plan::{ConvPlan, PixelPair, RowChunk};
use super::simd::{Format, Vector, for_each_vector, prefetch};
use super::tile::{LeftOperand, TILE_ROWS, TileOutput, multiply_and_store, with_tile};

/// The words in a chunk of pixels: one packed panel of `x` stays in the L1 cache.
const DEPTH: usize = 128;
/// The maximum output channel count per job.
const JOB_OUTPUTS: usize = 256;
/// The accumulator count per job, which must fit in the L2 cache.
const JOB_SUMS: usize = 128 << 10;
/// The multiplication count that amortizes a separate copy of the partial sums.
const JOB_MULTIPLICATIONS: usize = 1 << 27;

struct Operands<'a, F: Format> {
    plan: &'a ConvPlan,
    x: &'a [F::Elem],
    dy: &'a [F::Elem],
    input_channels: usize,
    output_channels: usize,
}

/// The gradient, `[output_channels, taps, input_channels]`, for the forward `plan` from `x` to
/// `dy`.
pub fn compute_weight_grad<F: Format>(
    plan: &ConvPlan,
    x: &[F::Elem],
    input_channels: usize,
    dy: &[F::Elem],
    output_channels: usize,
) -> Vec<f32> {
    assert!(
        F::is_available()
            && x.len() == plan.source_pixel_count() * input_channels
            && dy.len() == plan.target_pixel_count() * output_channels
    );
    let operands = Operands::<F> {
        plan,
        x,
        dy,
        input_channels,
        output_channels,
    };
    let column_count = plan.tap_count * input_channels;
    let height = output_channels.div_ceil(output_channels.div_ceil(JOB_OUTPUTS));
    let panel_count = column_count.div_ceil(F::PANEL);
    let width =
        panel_count.div_ceil(panel_count.div_ceil(JOB_SUMS / (height * F::PANEL))) * F::PANEL;
    compute_split_reduction(
        plan.tap_count * input_channels * output_channels,
        [output_channels, column_count],
        [height, width],
        plan.target_pixel_count(),
        &plan.split_into_chunks(DEPTH * F::PACK),
        // SAFETY: checked above, and this job has exclusive access to the block.
        |chunks, output_channels, columns, to| unsafe {
            operands.run_job(chunks, output_channels, columns, to)
        },
    )
}

/// Computes a gradient of `len` elements as a sum over `chunks`, which have `pixel_count` pixels in
/// total.
///
/// `job(chunks, rows, columns, gradient)` must write one entire block. The blocks have the shape
/// `[height, width]`, and tile a matrix of `[output_channels, column_count]`.
pub fn compute_split_reduction<C: Sync>(
    len: usize,
    [output_channels, column_count]: [usize; 2],
    [height, width]: [usize; 2],
    pixel_count: usize,
    chunks: &[C],
    job: impl Fn(&[&C], Range<usize>, Range<usize>, *mut f32) + Sync,
) -> Vec<f32> {
    let (row_block_count, column_block_count) = (
        output_channels.div_ceil(height),
        column_count.div_ceil(width),
    );
    // A small weight makes too few jobs, so its pixels are split too. The split depends on the
    // shapes alone, which keeps the result the same for any number of threads.
    let target_job_count = (len * pixel_count / JOB_MULTIPLICATIONS)
        .clamp(4, 64)
        .next_power_of_two();
    let part_count = target_job_count
        .div_ceil(row_block_count * column_block_count)
        .min(chunks.len());

    let run = |to: SharedPtr<f32>| {
        run_parallel(part_count * row_block_count * column_block_count, |index| {
            let (part, top, left) = (
                index / (row_block_count * column_block_count),
                index / column_block_count % row_block_count * height,
                index % column_block_count * width,
            );
            let assigned_chunks: Vec<_> = chunks.iter().skip(part).step_by(part_count).collect();
            let (rows, columns) = (
                top..output_channels.min(top + height),
                left..column_count.min(left + width),
            );
            job(&assigned_chunks, rows, columns, to.get_ptr(part * len));
        });
    };
    // SAFETY: the jobs' blocks cover every part.
    let partial = unsafe { create_vec_with(part_count * len, run) };
    if part_count == 1 {
        return partial;
    }
    const BLOCK_LEN: usize = 1 << 12;
    let mut total = partial[..len].to_vec();
    total
        .par_chunks_mut(BLOCK_LEN)
        .enumerate()
        .for_each(|(block, total)| {
            for part in 1..part_count {
                total
                    .iter_mut()
                    .zip(&partial[part * len + block * BLOCK_LEN..])
                    .for_each(|(total, value)| *total += value);
            }
        });
    total
}

/// Columns of a panel that are contiguous in `x`.
struct Segment {
    /// The first column in the panel.
    column: usize,
    /// The offset in `x`, in elements from the row's source pixel.
    offset: isize,
    len: usize,
}

impl<F: Format> Operands<'_, F> {
    /// The words from one `[DEPTH][LANES]` strip of packed `dy` to the next. The extra vector
    /// prevents cache set conflicts.
    const STRIP: usize = (DEPTH + 1) * F::LANES;

    /// Writes one block of the gradient over `chunks`.
    ///
    /// # Safety
    ///
    /// The assertions of [`compute_weight_grad`] must hold. `to` must point to the entire gradient,
    /// with exclusive access to this block.
    unsafe fn run_job(
        &self,
        chunks: &[&RowChunk],
        output_channels: Range<usize>,
        columns: Range<usize>,
        to: *mut f32,
    ) {
        let (height, panel_count) = (output_channels.len(), columns.len().div_ceil(F::PANEL));
        let sums = ScratchBuffer::new(panel_count * height * F::PANEL);
        let left = ScratchBuffer::new(height.div_ceil(F::LANES) * Self::STRIP);
        let right = ScratchBuffer::new(DEPTH * F::PANEL);
        // SAFETY: all scratch is written before it is read, within the sizes above.
        unsafe {
            let mut remaining_chunks = chunks.iter().map(|chunk| self.plan.list_rows(chunk));
            let mut next = remaining_chunks.next().unwrap_or_default();
            for (index, chunk) in chunks.iter().enumerate() {
                let (is_first, is_last) = (index == 0, index + 1 == chunks.len());
                let rows =
                    std::mem::replace(&mut next, remaining_chunks.next().unwrap_or_default());
                let depth = rows.len().div_ceil(F::PACK);
                self.pack_dy(&rows, output_channels.clone(), &left);
                // Each tile prefetches a few rows of the next chunk, which overlaps memory access
                // with computation.
                let mut prefetch_queue = next.chunks(
                    next.len()
                        .div_ceil(panel_count * height.div_ceil(TILE_ROWS))
                        .max(1),
                );
                let job_segments = self.list_segments(chunk, columns.clone());
                for (panel, start) in columns.clone().step_by(F::PANEL).enumerate() {
                    let end = columns.end.min(start + F::PANEL);
                    let segments = self.list_segments(chunk, start..end);
                    let depth = match segments.is_empty() {
                        true if is_first || is_last => 0,
                        true => continue,
                        false => {
                            self.pack_x(&rows, &segments, &right);
                            depth
                        }
                    };
                    for top in (0..height).step_by(TILE_ROWS) {
                        self.prefetch_rows(
                            prefetch_queue.next().unwrap_or_default(),
                            &output_channels,
                            job_segments.last(),
                        );
                        let sums = sums.get_ptr((panel * height + top) * F::PANEL);
                        // The last chunk's tiles write directly to the gradient, which overlaps the
                        // stores with computation.
                        let stride = self.plan.tap_count * self.input_channels;
                        let result = to.add((output_channels.start + top) * stride + start);
                        let target = TileOutput {
                            partial_sums: (!is_first).then_some(sums),
                            to: if is_last { result } else { sums },
                            stride: if is_last { stride } else { F::PANEL },
                            column_count: if is_last { end - start } else { F::PANEL },
                        };
                        let rows = LeftOperand {
                            rows: top..height,
                            words: left.get_ptr(0),
                            index: |row, word| {
                                row / F::LANES * Self::STRIP + word * F::LANES + row % F::LANES
                            },
                        };
                        with_tile!(
                            height - top,
                            end - start,
                            multiply_and_store::<F>(&rows, right.get_ptr(0), depth, &target)
                        );
                    }
                }
            }
        }
    }

    /// The parts of `columns` that `chunk`'s taps reach.
    fn list_segments(&self, chunk: &RowChunk, columns: Range<usize>) -> Vec<Segment> {
        let overlaps = chunk.class.runs.iter().filter_map(|run| {
            let first = run.tap * self.input_channels;
            let (start, end) = (
                first.max(columns.start),
                (first + run.len * self.input_channels).min(columns.end),
            );
            let offset = run.offset * self.input_channels as isize + (start - first) as isize;
            (start < end).then(|| Segment {
                column: start - columns.start,
                offset,
                len: end - start,
            })
        });
        overlaps.collect()
    }

    /// Prefetches `output_channels` of `dy`, and the end of `segment` of `x`. Earlier rows
    /// have loaded the rest.
    #[inline(always)]
    fn prefetch_rows(
        &self,
        rows: &[PixelPair],
        output_channels: &Range<usize>,
        segment: Option<&Segment>,
    ) {
        let line = 64 / size_of::<F::Elem>();
        for row in rows {
            for output in output_channels.clone().step_by(line) {
                prefetch(
                    self.dy
                        .as_ptr()
                        .wrapping_add(row.target * self.output_channels + output),
                );
            }
            if let Some(segment) = segment {
                let from = self
                    .x
                    .as_ptr()
                    .wrapping_add(row.source * self.input_channels)
                    .wrapping_offset(segment.offset);
                for offset in
                    (segment.len.saturating_sub(self.input_channels)..segment.len).step_by(line)
                {
                    prefetch(from.wrapping_add(offset));
                }
            }
        }
    }

    /// Packs `output_channels` of `dy` into strips. See [`run_job`](Self::run_job) for safety.
    unsafe fn pack_dy(
        &self,
        rows: &[PixelPair],
        output_channels: Range<usize>,
        to: &ScratchBuffer,
    ) {
        // SAFETY: guaranteed by the caller.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    for (word, rows) in rows.chunks(F::PACK).enumerate() {
                        let from = [rows[0], rows[rows.len() - 1]].map(|row| {
                            self.dy
                                .as_ptr()
                                .add(row.target * self.output_channels + output_channels.start)
                        });
                        for_each_vector::<F>(
                            output_channels.len(),
                            #[inline(always)]
                            |offset, count| {
                                // An odd last row is paired with zero here, and with itself in `x`.
                                let words = if rows.len() == F::PACK {
                                    F::load_packed_rows(
                                        [from[0].add(offset), from[1].add(offset)],
                                        count,
                                    )
                                } else {
                                    F::pack_rows([
                                        F::load(from[0].add(offset), count),
                                        F::V::splat(0.0),
                                    ])
                                };
                                words.store(
                                    to.get_ptr(offset / F::LANES * Self::STRIP + word * F::LANES),
                                    F::LANES,
                                );
                            },
                        );
                    }
                },
            )
        }
    }

    /// Packs one panel of the windows of `x`. See [`run_job`](Self::run_job) for safety.
    unsafe fn pack_x(&self, rows: &[PixelPair], segments: &[Segment], to: &ScratchBuffer) {
        // SAFETY: guaranteed by the caller, and a plan's runs stay inside the source.
        unsafe {
            F::run_vectorized(
                #[inline(always)]
                || {
                    if segments.iter().map(|segment| segment.len).sum::<usize>() < F::PANEL {
                        to.get_ptr(0)
                            .write_bytes(0, rows.len().div_ceil(F::PACK) * F::PANEL);
                    }
                    for segment in segments {
                        for (word, rows) in rows.chunks(F::PACK).enumerate() {
                            let from = [rows[0], rows[rows.len() - 1]].map(|row| {
                                self.x
                                    .as_ptr()
                                    .add(row.source * self.input_channels)
                                    .offset(segment.offset)
                            });
                            let to = to.get_ptr(word * F::PANEL + segment.column);
                            for_each_vector::<F>(
                                segment.len,
                                #[inline(always)]
                                |offset, count| {
                                    F::load_packed_rows(
                                        [from[0].add(offset), from[1].add(offset)],
                                        count,
                                    )
                                    .store(to.add(offset), count);
                                },
                            );
                        }
                    }
                },
            )
        }
    }
}
