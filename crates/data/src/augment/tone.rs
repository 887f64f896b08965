//! Operations on levels. Those that Pillow has round as it does, and so give the same bytes.

use std::array::from_fn;

use super::canvas::{Canvas, fill_noise, to_level, with_scratch};
use crate::random::Rng;
use crate::simd::run_vectorized;

/// A value for each of a channel's levels.
type Levels<T> = [T; 256];

/// Interpolates from `other` at a `factor` of 0 to `level` at 1, and extrapolates beyond.
#[inline(always)]
fn blend(other: u8, level: u8, factor: f32) -> u8 {
    let other = f32::from(other);
    to_level(other + factor * (f32::from(level) - other))
}

/// ITU-R 601's luma, rounded.
#[inline(always)]
fn compute_luma([r, g, b]: [u8; 3]) -> u8 {
    ((19595 * u32::from(r) + 38470 * u32::from(g) + 7471 * u32::from(b) + (1 << 15)) >> 16) as u8
}

pub fn adjust_brightness(canvas: &mut Canvas, factor: f32) {
    canvas.map_levels(move |level| blend(0, level, factor));
}

pub fn adjust_saturation(canvas: &mut Canvas, factor: f32) {
    // Two passes, because only the first has to deinterleave the channels.
    with_scratch(|colors| {
        colors.extend_from_slice(canvas.pixels.as_flattened());
        canvas.map_pixels(|pixel| [compute_luma(pixel); 3]);
        let grays = canvas.pixels.as_flattened_mut();
        run_vectorized(
            #[inline(always)]
            move || {
                for (gray, &level) in grays.iter_mut().zip(colors.iter()) {
                    *gray = blend(*gray, level, factor);
                }
            },
        )
    });
}

pub fn adjust_contrast(canvas: &mut Canvas, factor: f32) {
    let (pixels, mut sum) = (&*canvas.pixels, 0);
    run_vectorized(
        #[inline(always)]
        || {
            // A block's sum fits in 32 bits, of which a vector holds more.
            for block in pixels.chunks(1 << 24) {
                let mut part = 0;
                for &pixel in block {
                    part += u32::from(compute_luma(pixel));
                }
                sum += u64::from(part);
            }
        },
    );
    let mean = (sum as f64 / pixels.len() as f64 + 0.5) as u8;
    canvas.map_levels(move |level| blend(mean, level, factor));
}

/// Blends with a 3 x 3 blur of center weight 5 and neighbor weights 1. The border pixels are unchanged.
pub fn adjust_sharpness(canvas: &mut Canvas, factor: f32) {
    let (stride, height) = (3 * canvas.size.width, canvas.size.height);
    let (inner, bytes) = (stride.saturating_sub(6), canvas.pixels.as_flattened_mut());
    if inner == 0 {
        return;
    }
    with_scratch(|source| {
        source.extend_from_slice(bytes);
        run_vectorized(
            #[inline(always)]
            move || {
                for y in 1..height - 1 {
                    let row = |y: usize| &source[y * stride..][..stride];
                    let out = &mut bytes[y * stride + 3..][..inner];
                    sharpen_row(row(y - 1), row(y), row(y + 1), factor, out);
                }
            },
        )
    });
}

/// `out` lacks the first and the last pixel of the three rows.
#[inline(always)]
fn sharpen_row(above: &[u8], row: &[u8], below: &[u8], factor: f32, out: &mut [u8]) {
    let len = out.len();
    let (a, b, c) = (&above[..len], &above[3..][..len], &above[6..][..len]);
    let (d, e, f) = (&row[..len], &row[3..][..len], &row[6..][..len]);
    let (g, h, i) = (&below[..len], &below[3..][..len], &below[6..][..len]);
    for x in 0..len {
        let at = |levels: &[u8]| u16::from(levels[x]);
        let sum = at(a) + at(b) + at(c) + at(d) + 5 * at(e) + at(f) + at(g) + at(h) + at(i);
        out[x] = blend(((sum + 6) / 13) as u8, e[x], factor);
    }
}

pub fn posterize(canvas: &mut Canvas, bits: u32) {
    let mask = u8::MAX << (8 - bits);
    canvas.map_levels(move |level| level & mask);
}

/// Inverts the levels from `threshold` up.
pub fn solarize(canvas: &mut Canvas, threshold: u8) {
    canvas.map_levels(move |level| if level < threshold { level } else { !level });
}

pub fn auto_contrast(canvas: &mut Canvas) {
    remap_channels(canvas, |counts| {
        let low = counts.iter().position(|&count| count > 0)?;
        let high = counts.iter().rposition(|&count| count > 0)?;
        let scale = 255.0 / (high - low) as f64;
        (high > low).then(|| from_fn(|level| (level as f64 * scale - low as f64 * scale) as u8))
    });
}

pub fn equalize(canvas: &mut Canvas) {
    remap_channels(canvas, |counts| {
        let high = counts.iter().rposition(|&count| count > 0)?;
        let step = counts[..high].iter().sum::<usize>() / 255;
        let mut below = step / 2;
        (step > 0).then(|| {
            counts.map(|count| {
                below += count;
                ((below - count) / step).min(255) as u8
            })
        })
    });
}

/// `cv2.equalizeHist`, which does not count the darkest level, and so ignores a crop's black padding.
pub fn equalize_above_minimum(canvas: &mut Canvas) {
    remap_channels(canvas, |counts| {
        let low = counts.iter().position(|&count| count > 0)?;
        let (total, mut sum) = (counts[low + 1..].iter().sum::<usize>(), 0);
        (total > 0).then(|| {
            from_fn(|level| {
                sum += if level > low { counts[level] } else { 0 };
                (sum as f32 * (255.0 / total as f32)).round_ties_even() as u8
            })
        })
    });
}

pub fn scale_levels(canvas: &mut Canvas, gain: f32, offset: f32) {
    canvas.map_levels(move |level| to_level(f32::from(level) * gain + offset));
}

pub fn adjust_gamma(canvas: &mut Canvas, exponent: f64) {
    let table: Levels<u8> = from_fn(|level| (255.0 * (level as f64 / 255.0).powf(exponent)) as u8);
    canvas.map_levels(|level| table[usize::from(level)]);
}

/// Multiplies each level by an independent uniform factor from 0.5 to 1.5.
pub fn multiply_by_noise(canvas: &mut Canvas, mut rng: Rng) {
    let mut noise = [0; 1024];
    for levels in canvas.pixels.as_flattened_mut().chunks_mut(noise.len()) {
        fill_noise(&mut noise, &mut rng);
        run_vectorized(
            #[inline(always)]
            || {
                for (level, &value) in levels.iter_mut().zip(&noise) {
                    *level =
                        ((u32::from(*level) * (257 + 2 * u32::from(value))) >> 9).min(255) as u8;
                }
            },
        );
    }
}

/// Maps each channel through the lookup table that `build_table` returns for its histogram, if any.
fn remap_channels(canvas: &mut Canvas, build_table: impl Fn(&Levels<usize>) -> Option<Levels<u8>>) {
    // Adjacent pixels often have the same level. Separate histograms avoid a dependency between their
    // increments.
    const HISTOGRAM_COUNT: usize = 4 * 3;
    let (groups, rest) = canvas
        .pixels
        .as_flattened_mut()
        .as_chunks_mut::<HISTOGRAM_COUNT>();
    let mut counts = [[0u32; 256]; HISTOGRAM_COUNT];
    let mut count = |levels: &[u8]| {
        for (counts, &level) in counts.iter_mut().zip(levels) {
            counts[usize::from(level)] += 1;
        }
    };
    groups.iter().for_each(|group| count(group));
    count(rest);
    let tables: [Levels<u8>; 3] = from_fn(|channel| {
        let parts = counts[channel..].iter().step_by(3);
        let total = from_fn(|level| parts.clone().map(|part| part[level] as usize).sum());
        build_table(&total).unwrap_or_else(|| from_fn(|level| level as u8))
    });
    let look_up = |levels: &mut [u8]| {
        for (index, level) in levels.iter_mut().enumerate() {
            *level = tables[index % 3][usize::from(*level)];
        }
    };
    groups.iter_mut().for_each(|group| look_up(group));
    look_up(rest);
}
