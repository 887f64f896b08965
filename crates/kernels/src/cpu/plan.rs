//! Decomposes a convolution into dense GEMMs.
//!
//! The output pixels are partitioned into a few *classes*. Those of one class use the same taps of
//! the window, because they overlap the same padding (and, in a strided data gradient, have the
//! same parity). A class needs no bounds checks and skips the padding, which is over half of a 3x3
//! window on a 2x2 image.

use std::ops::Range;

use crate::Window;

/// The coordinates along one axis that use the same taps.
#[derive(Clone)]
struct AxisClass {
    /// Each tap, and its source offset relative to the first tap.
    taps: Vec<(usize, isize)>,
    /// Each target coordinate, and the source coordinate of its first tap.
    coordinates: Vec<(usize, usize)>,
}

fn group_coordinates(
    target_count: usize,
    tap_count: usize,
    find_source: impl Fn(usize, usize) -> Option<usize>,
) -> Vec<AxisClass> {
    let mut axis_classes = Vec::<AxisClass>::new();
    for target in 0..target_count {
        let iter_sources =
            || (0..tap_count).filter_map(|tap| Some((tap, find_source(target, tap)?)));
        let first = iter_sources()
            .next()
            .map_or(0, |(_, coordinate)| coordinate);
        let iter_offsets =
            || iter_sources().map(|(tap, coordinate)| (tap, coordinate as isize - first as isize));
        match axis_classes
            .iter_mut()
            .find(|axis_class| axis_class.taps.iter().copied().eq(iter_offsets()))
        {
            Some(axis_class) => axis_class.coordinates.push((target, first)),
            None => axis_classes.push(AxisClass {
                taps: iter_offsets().collect(),
                coordinates: vec![(target, first)],
            }),
        }
    }
    axis_classes
}

/// Taps that are contiguous both in the window and in the source image.
#[derive(Debug, Clone, Copy)]
pub struct TapRun {
    /// The first tap, in the window's row-major order.
    pub tap: usize,
    /// The pixel it reads, relative to [`PixelPair::source`].
    pub offset: isize,
    pub len: usize,
}

/// Target pixels that use the same taps.
pub struct PixelClass {
    pub runs: Vec<TapRun>,
    vertical: AxisClass,
    horizontal: AxisClass,
}

/// A row of a class's matrix, as indices of pixels in the entire batch.
#[derive(Debug, Clone, Copy)]
pub struct PixelPair {
    pub source: usize,
    pub target: usize,
}

/// Consecutive rows of one class.
pub struct RowChunk<'a> {
    pub class: &'a PixelClass,
    pub rows: Range<usize>,
}

/// Which source pixels each target pixel reads, through which taps.
pub struct ConvPlan {
    pub batch_size: usize,
    pub source: [usize; 2],
    pub target: [usize; 2],
    /// The number of taps in the window.
    pub tap_count: usize,
    classes: Vec<PixelClass>,
}

impl ConvPlan {
    /// From a convolution's input, of shape `dims`, to its output.
    pub fn for_forward(dims: [usize; 4], window: Window) -> Self {
        let input = [dims[1], dims[2]];
        Self::new(
            dims[0],
            input,
            input.map(|side| window.compute_output_size(side)),
            window.size,
            |target, tap| (target * window.stride + tap).checked_sub(window.padding),
        )
    }

    /// From a convolution's output back to its input, of shape `dims`.
    pub fn for_backward(dims: [usize; 4], window: Window) -> Self {
        let input = [dims[1], dims[2]];
        Self::new(
            dims[0],
            input.map(|side| window.compute_output_size(side)),
            input,
            window.size,
            |target, tap| {
                let strided = (target + window.padding).checked_sub(tap)?;
                strided
                    .is_multiple_of(window.stride)
                    .then_some(strided / window.stride)
            },
        )
    }

    fn new(
        batch_size: usize,
        source: [usize; 2],
        target: [usize; 2],
        size: usize,
        find_source: impl Fn(usize, usize) -> Option<usize>,
    ) -> Self {
        let [verticals, horizontals] = [0, 1].map(|axis| {
            group_coordinates(target[axis], size, |coordinate, tap| {
                find_source(coordinate, tap).filter(|&coordinate| coordinate < source[axis])
            })
        });
        let mut classes = Vec::new();
        for vertical in &verticals {
            for horizontal in &horizontals {
                let mut runs = Vec::<TapRun>::new();
                for &(tap_y, dy) in &vertical.taps {
                    for &(tap_x, dx) in &horizontal.taps {
                        let (tap, offset) = (tap_y * size + tap_x, dy * source[1] as isize + dx);
                        match runs.last_mut() {
                            Some(run)
                                if run.tap + run.len == tap
                                    && run.offset + run.len as isize == offset =>
                            {
                                run.len += 1
                            }
                            _ => runs.push(TapRun {
                                tap,
                                offset,
                                len: 1,
                            }),
                        }
                    }
                }
                classes.push(PixelClass {
                    runs,
                    vertical: vertical.clone(),
                    horizontal: horizontal.clone(),
                });
            }
        }
        Self {
            batch_size,
            source,
            target,
            tap_count: size * size,
            classes,
        }
    }

    pub fn source_pixel_count(&self) -> usize {
        self.batch_size * self.source[0] * self.source[1]
    }

    pub fn target_pixel_count(&self) -> usize {
        self.batch_size * self.target[0] * self.target[1]
    }

    /// Partitions the target pixels into chunks of at most `max_rows` rows.
    pub fn split_into_chunks(&self, max_rows: usize) -> Vec<RowChunk<'_>> {
        let mut chunks = Vec::new();
        for class in &self.classes {
            let len = self.batch_size
                * class.vertical.coordinates.len()
                * class.horizontal.coordinates.len();
            chunks.extend((0..len).step_by(max_rows).map(|start| RowChunk {
                class,
                rows: start..len.min(start + max_rows),
            }));
        }
        chunks
    }

    pub fn list_rows(&self, chunk: &RowChunk) -> Vec<PixelPair> {
        let (ys, xs) = (
            &chunk.class.vertical.coordinates,
            &chunk.class.horizontal.coordinates,
        );
        let mut rows = Vec::with_capacity(chunk.rows.len());
        let (mut line, mut column) = (chunk.rows.start / xs.len(), chunk.rows.start % xs.len());
        while rows.len() < chunk.rows.len() {
            let (image, (target_y, source_y)) = (line / ys.len(), ys[line % ys.len()]);
            let source = (image * self.source[0] + source_y) * self.source[1];
            let target = (image * self.target[0] + target_y) * self.target[1];
            let coordinates = xs[column..].iter().take(chunk.rows.len() - rows.len());
            rows.extend(coordinates.map(|&(target_x, source_x)| PixelPair {
                source: source + source_x,
                target: target + target_x,
            }));
            (line, column) = (line + 1, 0);
        }
        rows
    }
}
