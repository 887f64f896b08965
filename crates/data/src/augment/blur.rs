//! Operations that remove detail. Borders are reflected, as in OpenCV.

use anyhow::Result;
use baton_config::Size;
use libjpeg_turbo_rs::{PixelFormat, Subsampling, compress, decompress_to};

use super::canvas::{Canvas, to_level, with_scratch};
use crate::simd::run_vectorized;

/// The pixel offsets (x, y) of the line from the origin to `end`, as `cv2.line` draws it.
pub(super) fn list_line_points(end: [isize; 2]) -> impl Iterator<Item = [isize; 2]> + Clone {
    // OpenCV draws from left to right, which decides how ties are rounded.
    let (start, delta) = match end[0] < 0 {
        true => (end, end.map(|distance| -distance)),
        false => ([0; 2], end),
    };
    let step_count = delta[0].max(delta[1].abs());
    (0..=step_count).map(move |step| {
        [0, 1].map(|axis| {
            let numerator = 2 * step * delta[axis].abs() + (step_count - 1).max(0);
            start[axis] + delta[axis].signum() * (numerator / (2 * step_count).max(1))
        })
    })
}

/// OpenCV's `BORDER_REFLECT_101`, which does not repeat the edge.
pub(super) fn reflect_index(index: isize, len: usize) -> usize {
    let period = (2 * (len - 1)).max(1);
    let phase = index.rem_euclid(period as isize) as usize;
    phase.min(period - phase)
}

/// Replaces each row with a mean of `term_count` levels, at most 257. `add_terms(padded, sums)` adds
/// them up, where `padded` is the image with `margin` more pixels on each side, from the row's window on.
#[inline(always)]
fn filter_rows(
    canvas: &mut Canvas,
    margin: usize,
    term_count: usize,
    mut add_terms: impl FnMut(&[u8], &mut [u16]),
) {
    let Size { height, width } = canvas.size;
    let (signed_margin, padded_stride) = (margin as isize, 3 * (width + 2 * margin));
    let list_columns = |start: isize| {
        Vec::from_iter((start..start + signed_margin).map(|x| reflect_index(x, width)))
    };
    let (left_columns, right_columns) =
        (list_columns(-signed_margin), list_columns(width as isize));
    with_scratch(|padded| {
        for y in -signed_margin..height as isize + signed_margin {
            let row = &canvas.pixels[reflect_index(y, height) * width..][..width];
            padded.extend(left_columns.iter().flat_map(|&x| row[x]));
            padded.extend_from_slice(row.as_flattened());
            padded.extend(right_columns.iter().flat_map(|&x| row[x]));
        }
        let (mut sums, scale) = (vec![0; 3 * width], 1.0 / term_count as f32);
        let rows = canvas.pixels.as_flattened_mut().chunks_exact_mut(3 * width);
        run_vectorized(
            #[inline(always)]
            move || {
                for (y, row) in rows.enumerate() {
                    sums.fill(0);
                    add_terms(&padded[y * padded_stride..], &mut sums);
                    for (level, &sum) in row.iter_mut().zip(&sums) {
                        *level = to_level(f32::from(sum) * scale + 0.5);
                    }
                }
            },
        )
    });
}

#[inline(always)]
fn add_row(sums: &mut [u16], terms: &[impl Copy + Into<u16>]) {
    for (sum, &term) in sums.iter_mut().zip(terms) {
        *sum += term.into();
    }
}

/// `cv2.blur` with a square of `side` pixels, from 1 to 16.
pub(super) fn apply_box_blur(canvas: &mut Canvas, side: usize) {
    let margin = side / 2;
    let stride = 3 * (canvas.size.width + 2 * margin);
    let mut column_sums = vec![0u16; stride];
    filter_rows(
        canvas,
        margin,
        side * side,
        #[inline(always)]
        |padded, sums| {
            column_sums.fill(0);
            for y in 0..side {
                add_row(&mut column_sums, &padded[y * stride..]);
            }
            for x in 0..side {
                add_row(sums, &column_sums[3 * x..]);
            }
        },
    );
}

/// Averages along the line from `-end` to `end`, which is (x, y) in pixels.
pub(super) fn apply_motion_blur(canvas: &mut Canvas, end: [isize; 2]) {
    let margin = end[0].abs().max(end[1].abs());
    let padded_width = canvas.size.width as isize + 2 * margin;
    let offsets: Vec<_> = list_line_points(end.map(|distance| 2 * distance))
        .map(|[x, y]| 3 * ((y - end[1] + margin) * padded_width + x - end[0] + margin) as usize)
        .collect();
    filter_rows(
        canvas,
        margin as usize,
        offsets.len(),
        #[inline(always)]
        |padded, sums| {
            for &offset in &offsets {
                add_row(sums, &padded[offset..]);
            }
        },
    );
}

/// Shrinks by `factor` and enlarges again, both times with `cv2.INTER_NEAREST`.
pub(super) fn pixelate(canvas: &mut Canvas, factor: f64) {
    let list_source_indices = |len: usize| {
        let small_len = (len as f64 * factor).round_ties_even().max(1.0);
        let (down_step, up_step) = (1.0 / factor, 1.0 / (len as f64 / small_len));
        Vec::from_iter((0..len).map(|index| {
            let small_index = (index as f64 * up_step).floor();
            ((small_index * down_step) as usize).min(len - 1)
        }))
    };
    let Size { height, width } = canvas.size;
    let (rows, columns) = (list_source_indices(height), list_source_indices(width));
    with_scratch(|source| {
        source.extend_from_slice(canvas.pixels.as_flattened());
        for (row, y) in canvas.pixels.chunks_exact_mut(width).zip(rows) {
            let source_row = &source.as_chunks().0[y * width..][..width];
            for (pixel, &x) in row.iter_mut().zip(&columns) {
                *pixel = source_row[x];
            }
        }
    });
}

/// Encodes and decodes a JPEG file, with OpenCV's chroma subsampling.
pub(super) fn add_jpeg_artifacts(canvas: &mut Canvas, quality: u8) -> Result<()> {
    let (Size { height, width }, format) = (canvas.size, PixelFormat::Rgb);
    let bytes = canvas.pixels.as_flattened_mut();
    let file = compress(bytes, width, height, format, quality, Subsampling::S420)?;
    bytes.copy_from_slice(&decompress_to(&file, format)?.data);
    Ok(())
}
