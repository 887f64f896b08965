//! A convolution's gradients when its output gradient is zero at most pixels.
//!
//! That is the case in a detector's heads, where hard negative mining selects few priors. The
//! windows of the nonzero pixels become the rows of a linear layer (im2col).

use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::buffer::{Contiguous, to_tensor};
use super::simd::{Format, for_each_vector};
use crate::{Backend, Epilogue, Window};

/// If more than one pixel in this many is nonzero, copying the windows costs more than it saves.
const MIN_PIXELS_PER_NONZERO: usize = 3;
/// The number of pixels that are sampled first, so that a dense gradient is rejected without a full
/// scan.
const PROBE_COUNT: usize = 61;

pub struct SparseGradient {
    window: Window,
    /// The shape of the convolution's input.
    dims: [usize; 4],
    /// The output pixels whose gradient is not zero, in order.
    nonzero_pixels: Vec<usize>,
    /// `[nonzero pixels, output_channels]`
    dy: Tensor<2>,
}

impl SparseGradient {
    /// Returns `None` unless few pixels of `dy` are nonzero. `dims` is the shape of the
    /// convolution's input.
    pub fn try_new<F: Format>(dy: &Tensor<4>, dims: [usize; 4], window: Window) -> Option<Self> {
        let (output_channels, values) =
            (dy.dims()[3], Contiguous::<F::Elem>::from_tensor(dy.clone()));
        let pixel_count = values.len() / output_channels;
        let get_row = |pixel: usize| &values[pixel * output_channels..][..output_channels];
        let is_nonzero = |&pixel: &usize| {
            // ORs all bits except the signs. There is no early exit, so that the loop vectorizes.
            let elements =
                bytemuck::cast_slice::<_, u8>(get_row(pixel)).chunks_exact(size_of::<F::Elem>());
            let combine_bits = |element: &[u8]| {
                element
                    .iter()
                    .rev()
                    .fold(0u32, |bits, &byte| bits << 8 | u32::from(byte))
            };
            elements.fold(0, |union, element| union | combine_bits(element))
                << (33 - 8 * size_of::<F::Elem>())
                != 0
        };
        if window.size == 1
            || (0..PROBE_COUNT)
                .map(|probe| probe * pixel_count / PROBE_COUNT)
                .all(|pixel| is_nonzero(&pixel))
        {
            return None;
        }
        let nonzero_pixels: Vec<_> = (0..pixel_count)
            .into_par_iter()
            .filter(is_nonzero)
            .collect();
        (1..=pixel_count / MIN_PIXELS_PER_NONZERO)
            .contains(&nonzero_pixels.len())
            .then(|| Self {
                dy: to_tensor(
                    Vec::from_iter(nonzero_pixels.iter().map(|&pixel| get_row(pixel))).concat(),
                    [nonzero_pixels.len(), output_channels],
                ),
                window,
                dims,
                nonzero_pixels,
            })
    }

    fn window_len(&self) -> usize {
        self.window.size.pow(2) * self.dims[3]
    }

    /// Returns the image index of output `pixel` and, for each row of its window without the
    /// padding, the element range in that image and the offset in the window.
    fn locate_window(&self, pixel: usize) -> (usize, impl Iterator<Item = (Range<usize>, usize)>) {
        let (
            [_, height, width, channel_count],
            Window {
                size,
                stride,
                padding,
            },
        ) = (self.dims, self.window);
        let [output_height, output_width] =
            [height, width].map(|side| self.window.compute_output_size(side));
        let clip_window = move |start: usize, side: usize| {
            padding.saturating_sub(start)..size.min((side + padding).saturating_sub(start))
        };
        let (top, left) = (
            pixel / output_width % output_height * stride,
            pixel % output_width * stride,
        );
        let columns = clip_window(left, width);
        let runs = clip_window(top, height).map(move |row| {
            let start =
                ((top + row - padding) * width + left + columns.start - padding) * channel_count;
            (
                start..start + columns.len() * channel_count,
                (row * size + columns.start) * channel_count,
            )
        });
        (pixel / (output_height * output_width), runs)
    }

    pub fn compute_weight_grad<F: Format>(self, backend: &dyn Backend, x: Tensor<4>) -> Tensor<4> {
        let (x, len) = (Contiguous::<F::Elem>::from_tensor(x), self.window_len());
        let image_len = x.len() / self.dims[0];
        let mut windows = bytemuck::zeroed_vec::<F::Elem>(self.nonzero_pixels.len() * len);
        windows
            .par_chunks_mut(len)
            .zip(&self.nonzero_pixels)
            .for_each(|(window, &pixel)| {
                let (image, runs) = self.locate_window(pixel);
                for (run, start) in runs {
                    window[start..][..run.len()].copy_from_slice(&x[image * image_len..][run]);
                }
            });
        let dims = [
            self.dy.dims()[1],
            self.window.size,
            self.window.size,
            self.dims[3],
        ];
        backend
            .compute_linear_weight_grad(
                to_tensor(windows, [self.nonzero_pixels.len(), len]),
                self.dy,
            )
            .reshape(dims)
    }

    pub fn compute_data_grad<F: Format>(
        self,
        backend: &dyn Backend,
        weight: Tensor<4>,
        accumulated_gradient: Option<Tensor<4>>,
    ) -> Tensor<4> {
        let (len, element_count) = (self.window_len(), self.dims.iter().product::<usize>());
        let windows = backend.compute_linear_data_grad(
            self.dy.clone(),
            weight.flatten(1, 3),
            Epilogue::Cast(backend.dtype()),
        );
        let windows = Contiguous::<F::Elem>::from_tensor(windows);
        let create_zeros = || to_tensor(bytemuck::zeroed_vec::<F::Elem>(element_count), self.dims);
        let mut sum =
            Contiguous::<F::Elem>::from_tensor(accumulated_gradient.unwrap_or_else(create_zeros));
        sum.make_mut()
            .par_chunks_mut(element_count / self.dims[0])
            .enumerate()
            .for_each(|(image_index, sum)| {
                let first = self
                    .nonzero_pixels
                    .partition_point(|&pixel| self.locate_window(pixel).0 < image_index);
                let pixel_count = self
                    .nonzero_pixels
                    .iter()
                    .map(|&pixel| self.locate_window(pixel));
                for ((_, runs), window) in pixel_count
                    .zip(windows.chunks(len))
                    .skip(first)
                    .take_while(|((image, _), _)| *image == image_index)
                {
                    for (run, start) in runs {
                        add_assign_slice::<F>(&mut sum[run], &window[start..]);
                    }
                }
            });
        sum.into_tensor()
    }
}

/// Adds the first `sum.len()` elements of `terms` to `sum`.
fn add_assign_slice<F: Format>(sum: &mut [F::Elem], terms: &[F::Elem]) {
    assert!(F::is_available() && terms.len() >= sum.len());
    let (len, to, from) = (sum.len(), sum.as_mut_ptr(), terms.as_ptr());
    // SAFETY: checked above.
    unsafe {
        F::run_vectorized(
            #[inline(always)]
            || {
                for_each_vector::<F>(
                    len,
                    #[inline(always)]
                    |offset, count| {
                        F::store(
                            F::load(to.add(offset), count) + F::load(from.add(offset), count),
                            to.add(offset),
                            count,
                        )
                    },
                )
            },
        )
    }
}
