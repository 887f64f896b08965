//! A mutable view of an RGB image, for in-place augmentation.

use std::cell::RefCell;

use anyhow::{Result, ensure};
use baton_config::{ColorFormat, Fill, Size};
use image::RgbImage;

use crate::random::Rng;
use crate::simd::run_vectorized;

/// RGB pixels, row by row.
pub struct Canvas<'a> {
    pub(super) pixels: &'a mut [[u8; 3]],
    pub(super) size: Size,
}

impl<'a> From<&'a mut RgbImage> for Canvas<'a> {
    fn from(image: &'a mut RgbImage) -> Self {
        let (height, width) = (image.height() as usize, image.width() as usize);
        Self {
            pixels: &mut image.as_chunks_mut().0[..height * width],
            size: Size { height, width },
        }
    }
}

impl<'a> Canvas<'a> {
    /// `bytes` is `[height, width, 3]`.
    pub fn new(bytes: &'a mut [u8], size: Size) -> Result<Self> {
        ensure!(
            bytes.len() == size.byte_count(),
            "expected the {} bytes of an RGB image of {size}, found {}; convert gray and RGBA to RGB first",
            size.byte_count(),
            bytes.len()
        );
        let pixels = bytes.as_chunks_mut().0;
        Ok(Self { pixels, size })
    }

    /// Flips the image horizontally.
    pub fn flip(&mut self) {
        // Reversing a row's bytes vectorizes well. It also reverses the channels, which `convert` restores.
        let stride = 3 * self.size.width.max(1);
        let bytes = self.pixels.as_flattened_mut();
        run_vectorized(
            #[inline(always)]
            || {
                for row in bytes.chunks_exact_mut(stride) {
                    row.reverse();
                }
            },
        );
        self.convert(ColorFormat::Bgr);
    }

    /// Translates the image by integer distances. Negative distances are to the left and up.
    pub fn translate(&mut self, right: isize, down: isize, fill: Fill) {
        let Size { height, width } = self.size;
        let (columns_moved, rows) = (right.unsigned_abs(), down.unsigned_abs());
        if columns_moved >= width || rows >= height {
            return self.pixels.fill(fill.0);
        }
        // Shifts the buffer as one slice. Pixels that wrap into an adjacent row are then overwritten.
        let (shift, len) = (down * width as isize + right, self.pixels.len());
        let (from, to) = ((-shift).max(0) as usize, shift.max(0) as usize);
        self.pixels.copy_within(from..len - to, to);
        let get_uncovered_range = |distance: isize, side: usize| match distance {
            0.. => 0..distance as usize,
            _ => side - distance.unsigned_abs()..side,
        };
        let (columns, rows) = (
            get_uncovered_range(right, width),
            get_uncovered_range(down, height),
        );
        self.pixels[rows.start * width..rows.end * width].fill(fill.0);
        for row in self.pixels.chunks_exact_mut(width) {
            row[columns.clone()].fill(fill.0);
        }
    }

    /// From RGB to `format`. Converting to BGR twice gives RGB again.
    pub fn convert(&mut self, format: ColorFormat) {
        match format {
            ColorFormat::Rgb => {}
            ColorFormat::Bgr => self.map_pixels(|[r, g, b]| [b, g, r]),
            ColorFormat::Gray => self.map_pixels(|pixel| {
                let [r, g, b] = pixel.map(u16::from);
                [((19 * r + 38 * g + 7 * b) >> 6) as u8; 3]
            }),
        }
    }

    #[inline(always)]
    pub(super) fn map_pixels(&mut self, function: impl Fn([u8; 3]) -> [u8; 3]) {
        map(self.pixels, function);
    }

    /// Like `map_pixels`, for arithmetic that vectorizes only once the channels are separated.
    #[inline(always)]
    pub(super) fn map_planar_pixels(&mut self, function: impl Fn([u8; 3]) -> [u8; 3]) {
        const BLOCK_LEN: usize = 256;
        let [mut reds, mut greens, mut blues] = [[0; BLOCK_LEN]; 3];
        run_vectorized(
            #[inline(always)]
            move || {
                for block in self.pixels.chunks_mut(BLOCK_LEN) {
                    for (index, pixel) in block.iter().enumerate() {
                        [reds[index], greens[index], blues[index]] = *pixel;
                    }
                    for index in 0..BLOCK_LEN {
                        [reds[index], greens[index], blues[index]] =
                            function([reds[index], greens[index], blues[index]]);
                    }
                    for (index, pixel) in block.iter_mut().enumerate() {
                        *pixel = [reds[index], greens[index], blues[index]];
                    }
                }
            },
        )
    }

    #[inline(always)]
    pub(super) fn map_levels(&mut self, function: impl Fn(u8) -> u8) {
        map(self.pixels.as_flattened_mut(), function);
    }
}

#[inline(always)]
fn map<T: Copy>(items: &mut [T], function: impl Fn(T) -> T) {
    run_vectorized(
        #[inline(always)]
        move || {
            for item in items {
                *item = function(*item);
            }
        },
    )
}

/// Calls `operation` with this thread's scratch buffer, cleared. It is not reentrant.
pub(super) fn with_scratch(operation: impl FnOnce(&mut Vec<u8>)) {
    thread_local!(static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        scratch.clear();
        operation(scratch)
    })
}

/// Fills `bytes` with uniform noise.
pub(super) fn fill_noise(bytes: &mut [u8], rng: &mut Rng) {
    let (words, rest) = bytes.as_chunks_mut();
    words.fill_with(|| rng.next_u64().to_le_bytes());
    rest.fill_with(|| rng.next_u64() as u8);
}

/// `value as u8`, in a form that vectorizes: the low bits of a float above 2^23 are its excess.
#[inline(always)]
pub(super) fn to_level(value: f32) -> u8 {
    (value.clamp(0.0, 255.0).floor() + (1 << 23) as f32).to_bits() as u8
}
