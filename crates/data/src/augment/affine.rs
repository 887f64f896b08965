//! Shears and rotations, with the conventions of Pillow's affine transform.
//!
//! Pixel centers are at half-integer coordinates. A pixel whose center maps outside the image is set to
//! `fill` without blending, and filters replicate the edge. [`warp`](crate::warp) does neither.

use baton_config::{Fill, Interpolation, Size};
use glam::{DAffine2, DVec2, I64Vec2};

use super::canvas::{Canvas, to_level, with_scratch};
use crate::simd::run_vectorized;

/// Fractional bits of a position.
const POSITION_BITS: i32 = 32;
/// The fractional bits that Pillow uses for `Nearest`. Its rounding determines the selected pixel.
const NEAREST_BITS: i32 = 16;
/// The pixels that a filter can read beyond the edge.
const MARGIN: usize = 2;
/// Results are truncated to integers. This bias keeps a uniform area from losing a level to rounding.
const ROUNDING_BIAS: f32 = 1e-3;

/// `to_source` maps an output position to an input position.
pub fn transform(
    canvas: &mut Canvas,
    to_source: DAffine2,
    interpolation: Interpolation,
    fill: Fill,
) {
    with_scratch(|source| {
        run_vectorized(
            #[inline(always)]
            || match interpolation {
                Interpolation::Nearest => resample_nearest(canvas, source, to_source, fill),
                Interpolation::Bilinear | Interpolation::Area => {
                    resample_filtered(canvas, source, to_source, fill, |t| [1.0 - t, t])
                }
                Interpolation::Bicubic => {
                    resample_filtered(canvas, source, to_source, fill, compute_cubic_weights)
                }
            },
        )
    })
}

/// The weights of Keys' cubic with a = -1, at fraction `t` between the second and the third tap.
#[inline(always)]
fn compute_cubic_weights(t: f32) -> [f32; 4] {
    let u = 1.0 - t;
    [-t * u * u, u * (1.0 + t * u), t * (1.0 + t * u), -t * t * u]
}

/// Sets each pixel to the `sample` at its position in the source, whose steps are rounded to `bits`.
#[inline(always)]
fn resample_canvas(
    canvas: &mut Canvas,
    to_source: DAffine2,
    bits: i32,
    fill: Fill,
    sample: impl Fn(I64Vec2) -> [u8; 3],
) {
    let to_fixed_point =
        |v: DVec2| (v * 2f64.powi(bits) + 0.5).floor().as_i64vec2() << (POSITION_BITS - bits);
    let (column_step, row_step) = (
        to_fixed_point(to_source.x_axis),
        to_fixed_point(to_source.y_axis),
    );
    let mut start = to_fixed_point(to_source.transform_point2(DVec2::splat(0.5)));
    let Size { height, width } = canvas.size;
    let (right, bottom) = (
        (width as u64) << POSITION_BITS,
        (height as u64) << POSITION_BITS,
    );
    for row in canvas.pixels.chunks_exact_mut(width) {
        let mut position = start;
        for pixel in row {
            // The cast wraps a negative position to a value that is out of bounds.
            if (position.x as u64) < right && (position.y as u64) < bottom {
                *pixel = sample(position);
            } else {
                *pixel = fill.0;
            }
            position += column_step;
        }
        start += row_step;
    }
}

#[inline(always)]
fn resample_nearest(canvas: &mut Canvas, source: &mut Vec<u8>, to_source: DAffine2, fill: Fill) {
    source.extend_from_slice(canvas.pixels.as_flattened());
    let (source, width) = (source.as_chunks().0, canvas.size.width);
    resample_canvas(canvas, to_source, NEAREST_BITS, fill, move |position| {
        source[(position.y >> POSITION_BITS) as usize * width
            + (position.x >> POSITION_BITS) as usize]
    });
}

/// Blends `TAPS` x `TAPS` pixels by the `weights` of a position's fractions.
#[inline(always)]
fn resample_filtered<const TAPS: usize>(
    canvas: &mut Canvas,
    source: &mut Vec<u8>,
    to_source: DAffine2,
    fill: Fill,
    weights: impl Fn(f32) -> [f32; TAPS],
) {
    let (source, stride) = pad_edges(canvas, source);
    let to_first_tap =
        (((MARGIN + 1 - TAPS / 2) as i64) << POSITION_BITS) - (1 << (POSITION_BITS - 1));
    let fraction = |position: i64| position as u32 as f32 / (1u64 << POSITION_BITS) as f32;
    resample_canvas(
        canvas,
        to_source,
        POSITION_BITS,
        fill,
        #[inline(always)]
        move |position| {
            let position = position + to_first_tap;
            let first = (position.y >> POSITION_BITS) as usize * stride
                + (position.x >> POSITION_BITS) as usize;
            // All taps of a row are one vector, which is blended vertically and then horizontally.
            let mut columns = [[0.0; 4]; TAPS];
            for (row, weight) in weights(fraction(position.y)).into_iter().enumerate() {
                let taps = source[first + row * stride..][..TAPS].as_flattened();
                for (sum, &level) in columns.as_flattened_mut().iter_mut().zip(taps) {
                    *sum += weight * f32::from(level);
                }
            }
            let mut pixel = [ROUNDING_BIAS; 4];
            for (column, weight) in columns.into_iter().zip(weights(fraction(position.x))) {
                for (sum, level) in pixel.iter_mut().zip(column) {
                    *sum += weight * level;
                }
            }
            [to_level(pixel[0]), to_level(pixel[1]), to_level(pixel[2])]
        },
    );
}

/// Returns the image with four bytes per pixel and [`MARGIN`] pixels of edge padding, and its padded width.
#[inline(always)]
fn pad_edges<'a>(canvas: &Canvas, bytes: &'a mut Vec<u8>) -> (&'a [[u8; 4]], usize) {
    let Size { height, width } = canvas.size;
    let stride = width + 2 * MARGIN;
    bytes.resize(4 * stride * (height + 2 * MARGIN), 0);
    let padded = bytes.as_chunks_mut().0;
    for (y, row) in padded.chunks_exact_mut(stride).enumerate() {
        let source_row =
            &canvas.pixels[y.saturating_sub(MARGIN).min(height - 1) * width..][..width];
        for (target_pixel, &[r, g, b]) in row[MARGIN..].iter_mut().zip(source_row) {
            *target_pixel = [r, g, b, 0];
        }
        let (first, last) = (row[MARGIN], row[MARGIN + width - 1]);
        row[..MARGIN].fill(first);
        row[MARGIN + width..].fill(last);
    }
    (padded, stride)
}
