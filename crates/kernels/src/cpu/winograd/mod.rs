//! 3x3 convolutions by Winograd's F(2x2, 3x3), which takes 16 multiplications for 4 pixels, not 36.
//!
//! The output is split into *patches* of 2x2 pixels. A patch's input, the weights and a patch's
//! gradient are each transformed to 4x4 *points*, mostly by additions. Each point is then one dense
//! GEMM, and an inverse transform gives the result.
//!
//! Small or narrow images use the direct convolution, where skipping the padding saves as much. The
//! choice never depends on the batch size, so neither does a sample's result. Larger tiles round too
//! coarsely for bf16.

mod conv;
mod transform;
mod weight_grad;

use std::ops::Range;

use super::plan::{ConvPlan, PixelPair};
use super::simd::{Format, MAX_LANES, Vector, prefetch};
use crate::Window;
pub use conv::Jobs;
pub use transform::transform_weights;
pub use weight_grad::compute_weight_grad;

const POINT_COUNT: usize = 16;

/// How a convolution is computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum ConvAlgorithm {
    Direct,
    Winograd,
}

impl ConvAlgorithm {
    /// Chooses the faster algorithm for an input of the given shape and `output_channels`. It
    /// ignores the batch size, so that a sample's result does not depend on it.
    pub fn choose(
        [_, height, width, input_channels]: [usize; 4],
        output_channels: usize,
        window: Window,
    ) -> Self {
        // The direct algorithm skips the padding, and Winograd wastes half a patch on an odd side
        // length.
        let count_taps = |side: usize| (3 * side).saturating_sub(2);
        let count_points = |side: usize| 4 * side.div_ceil(2);
        let saves_multiplications = 2 * count_taps(height) * count_taps(width)
            >= 3 * count_points(height) * count_points(width);
        // The cost of each transform is amortized over the other operand's channels.
        let has_enough_channels =
            input_channels.min(output_channels) >= 32 && input_channels.is_multiple_of(MAX_LANES);
        match window == Window::centred(3, 1) && saves_multiplications && has_enough_channels {
            true => Self::Winograd,
            false => Self::Direct,
        }
    }

    /// The number of matrices in a packed weight whose window has `tap_count` taps.
    pub fn count_matrices(self, tap_count: usize) -> usize {
        match self {
            Self::Direct => tap_count,
            Self::Winograd => POINT_COUNT,
        }
    }
}

/// The 4x4 input pixels of a patch. Its output pixels are the central 2x2.
#[derive(Clone, Copy, Default)]
struct Patch {
    /// The index of its first output pixel in the batch.
    pixel: usize,
    /// Whether each of the rows, and each of the columns, is in bounds.
    in_bounds: [[bool; 4]; 2],
}

/// The patches of a batch, image by image and row by row.
#[derive(Clone, Copy)]
struct Patches {
    batch_size: usize,
    size: [usize; 2],
}

impl Patches {
    fn from_plan(plan: &ConvPlan) -> Self {
        assert!(plan.source == plan.target && plan.tap_count == 9);
        Self {
            batch_size: plan.batch_size,
            size: plan.target,
        }
    }

    fn len(self) -> usize {
        self.batch_size * self.size[0].div_ceil(2) * self.size[1].div_ceil(2)
    }

    /// Splits the patches into near-equal blocks of at most `max_len`, which is a multiple of
    /// `alignment`.
    fn split_into_blocks(self, max_len: usize, alignment: usize) -> Vec<Range<usize>> {
        let len = self.len();
        let count = len.div_ceil(max_len).max(1);
        let block = len.div_ceil(count).max(1).next_multiple_of(alignment);
        let starts = (0..len).step_by(block);
        starts.map(|start| start..len.min(start + block)).collect()
    }

    fn iter_range(self, range: Range<usize>) -> impl Iterator<Item = Patch> {
        let [height, width] = self.size;
        let (line, column) = (
            range.start / width.div_ceil(2),
            range.start % width.div_ceil(2),
        );
        let (mut image, mut y, mut x) = (
            line / height.div_ceil(2),
            line % height.div_ceil(2) * 2,
            column * 2,
        );
        range.map(move |_| {
            let in_bounds = |coordinate: usize, side| {
                [
                    coordinate > 0,
                    true,
                    coordinate + 1 < side,
                    coordinate + 2 < side,
                ]
            };
            let patch = Patch {
                pixel: (image * height + y) * width + x,
                in_bounds: [in_bounds(y, height), in_bounds(x, width)],
            };
            (image, y, x) = match (y + 2 < height, x + 2 < width) {
                (_, true) => (image, y, x + 2),
                (true, false) => (image, y + 2, 0),
                (false, false) => (image + 1, 0, 0),
            };
            patch
        })
    }

    /// Returns a patch's output pixels, with those in bounds first, and the number in bounds.
    #[inline(always)]
    fn list_output_rows(self, patch: &Patch) -> ([PixelPair; 4], usize) {
        let ([has_second_row, has_second_column], width) =
            (patch.in_bounds.map(|in_bounds| in_bounds[2]), self.size[1]);
        let rows = [
            0,
            if has_second_column { 1 } else { width },
            width,
            width + 1,
        ]
        .map(|offset| PixelPair {
            source: patch.pixel + offset,
            target: patch.pixel + offset,
        });
        (
            rows,
            1 << (usize::from(has_second_row) + usize::from(has_second_column)),
        )
    }
}

/// `[pixels, channels]`, with implicit zero padding.
struct PaddedImage<'a, F: Format> {
    values: &'a [F::Elem],
    channel_count: usize,
    width: usize,
    zeros: Vec<F::Elem>,
}

impl<'a, F: Format> PaddedImage<'a, F> {
    fn new(patches: Patches, values: &'a [F::Elem], channel_count: usize) -> Self {
        let [height, width] = patches.size;
        assert!(
            F::is_available()
                && values.len() == patches.batch_size * height * width * channel_count
        );
        Self {
            values,
            channel_count,
            width,
            zeros: bytemuck::zeroed_vec(channel_count),
        }
    }

    /// Locates the central `N` by `N` input pixels of `patch`.
    #[inline(always)]
    fn locate_pixels<const N: usize>(&self, patch: &Patch) -> PixelPointers<F, N> {
        let margin = (4 - N) / 2;
        let mut pointers = [[self.zeros.as_ptr(); N]; N];
        for (y, row) in (margin..).zip(&mut pointers) {
            for (x, start) in (margin..).zip(row) {
                let pixel = (patch.pixel + y * self.width + x).wrapping_sub(self.width + 1);
                if patch.in_bounds[0][y] & patch.in_bounds[1][x] {
                    *start = (self.values.as_ptr()).wrapping_add(pixel * self.channel_count);
                }
            }
        }
        PixelPointers(pointers)
    }
}

/// The addresses of `N` by `N` pixels of a [`PaddedImage`].
struct PixelPointers<F: Format, const N: usize>([[*const F::Elem; N]; N]);

impl<F: Format, const N: usize> PixelPointers<F, N> {
    /// Prefetches `channels` of the last 2x2 pixels. Earlier patches have loaded the others.
    #[inline(always)]
    fn prefetch(&self, channels: &Range<usize>) {
        for pixel in self.0[N - 2..].iter().flat_map(|row| &row[N - 2..]) {
            for channel in channels.clone().step_by(64 / size_of::<F::Elem>()) {
                prefetch(pixel.wrapping_add(channel));
            }
        }
    }

    /// # Safety
    ///
    /// The image must be alive, and have `count` channels from `channel` on.
    #[inline(always)]
    unsafe fn load(&self, channel: usize, count: usize) -> [[F::V; N]; N] {
        // SAFETY: guaranteed by the caller, and the image checked the CPU.
        unsafe {
            let mut values = [[F::V::splat(0.0); N]; N];
            for (values, starts) in values.iter_mut().zip(&self.0) {
                for (value, start) in values.iter_mut().zip(starts) {
                    *value = F::load(start.add(channel), count);
                }
            }
            values
        }
    }
}
