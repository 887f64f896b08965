//! The prefilter: averages square blocks of the region under a crop, so that the warp that follows
//! runs at a scale near 1.

use std::ops::Range;

use baton_config::Size;
use glam::{DAffine2, DVec2};

use super::{Border, Pixels};

/// The largest block whose sum fits in 16 bits. A larger factor takes several passes.
const MAX_FACTOR: f64 = 16.0;

/// A downsampled region of a source, and the crop's transform into it.
pub(super) struct Downsampled {
    bytes: Vec<u8>,
    width: usize,
    height: usize,
    pub to_source: DAffine2,
}

impl Downsampled {
    pub fn pixels(&self) -> Pixels<'_> {
        Pixels {
            bytes: &self.bytes,
            width: self.width,
            height: self.height,
        }
    }
}

/// Downsamples by the integer factor nearest to the crop's scale, unless that is 1 or less.
pub(super) fn downsample_for_crop(
    source: Pixels,
    to_source: DAffine2,
    border: Border,
    size: Size,
) -> Option<Downsampled> {
    let scale = to_source
        .matrix2
        .x_axis
        .length()
        .max(to_source.matrix2.y_axis.length());
    let factor = scale.round().min(MAX_FACTOR);
    if factor < 2.0 {
        return None;
    }
    // Blocks are aligned to the image's corner, and a block's position is that of its center.
    let to_blocks = DAffine2::from_scale(DVec2::splat(1.0 / factor))
        * DAffine2::from_translation(DVec2::splat((1.0 - factor) / 2.0))
        * to_source;
    let half = (DVec2::new(size.width as f64, size.height as f64) - 1.0) / 2.0;
    let center = to_blocks.transform_point2(half);
    let extent = to_blocks.matrix2.abs() * half;
    // The margin is for the bilinear neighbors, which a further pass makes wider.
    let radius = extent + 2.0 * scale / factor + 1.0;
    let blocks = (DVec2::new(source.width as f64, source.height as f64) / factor).ceil();
    let first = (center - radius).floor().clamp(DVec2::ZERO, blocks - 1.0);
    let end = (center + radius + 1.0).floor().clamp(first + 1.0, blocks);

    let (columns, rows) = (
        first.x as usize..end.x as usize,
        first.y as usize..end.y as usize,
    );
    let (width, height) = (columns.len(), rows.len());
    let bytes = crate::simd::run_vectorized(
        // Small factors have the most blocks, and gain from having their loops unrolled.
        #[inline(always)]
        || match factor as usize {
            2 => average_blocks(source, 2, columns, rows, border),
            3 => average_blocks(source, 3, columns, rows, border),
            4 => average_blocks(source, 4, columns, rows, border),
            factor => average_blocks(source, factor, columns, rows, border),
        },
    );
    Some(Downsampled {
        bytes,
        width,
        height,
        to_source: DAffine2::from_translation(-first) * to_blocks,
    })
}

/// The part of a block outside the image is filled with `border`.
#[inline(always)]
fn average_blocks(
    source: Pixels,
    factor: usize,
    columns: Range<usize>,
    rows: Range<usize>,
    border: Border,
) -> Vec<u8> {
    let (width, area) = (columns.len(), (factor * factor) as u32);
    let reciprocal = (1u32 << 24).div_ceil(area);
    let byte_range = columns.start * factor * 3..(columns.end * factor).min(source.width) * 3;
    // One padding element each lets a pixel's three sums move as one 64-bit word.
    let mut column_sums = vec![0u16; width * factor * 3 + 1];
    let mut block_sums = vec![0u16; width * 3 + 1];
    let mut bytes = vec![0; width * rows.len() * 3];

    for (row, averages) in rows.zip(bytes.chunks_exact_mut(width * 3)) {
        let line = |y: usize| &source.bytes[y * source.width * 3..][byte_range.clone()];
        for (sum, &value) in column_sums.iter_mut().zip(line(row * factor)) {
            *sum = value.into();
        }
        for y in row * factor + 1..((row + 1) * factor).min(source.height) {
            for (sum, &value) in column_sums.iter_mut().zip(line(y)) {
                *sum += u16::from(value);
            }
        }
        let padding_row_count = ((row + 1) * factor).saturating_sub(source.height) as u16;
        let (inside, outside) = column_sums.split_at_mut(byte_range.len());
        if padding_row_count > 0 {
            for (index, (sum, &edge)) in inside.iter_mut().zip(line(source.height - 1)).enumerate()
            {
                *sum += padding_row_count
                    * u16::from(match border {
                        Border::Constant(color) => color[index % 3],
                        Border::Replicate => edge,
                    });
            }
        }
        outside.as_chunks_mut().0.fill(match border {
            Border::Constant(color) => color.map(|value| u16::from(value) * factor as u16),
            Border::Replicate => *inside
                .last_chunk()
                .expect("a block starts inside the image"),
        });
        for (x, block) in column_sums
            .windows(factor * 3 + 1)
            .step_by(factor * 3)
            .enumerate()
        {
            let mut sums = 0u64;
            for column in 0..factor {
                sums += bytemuck::pod_read_unaligned::<u64>(bytemuck::cast_slice(
                    &block[column * 3..][..4],
                ));
            }
            block_sums[x * 3..x * 3 + 4].copy_from_slice(&bytemuck::cast::<_, [u16; 4]>(sums));
        }
        for (average, &sum) in averages.iter_mut().zip(&block_sums) {
            *average = (((u32::from(sum) + area / 2) * reciprocal) >> 24) as u8;
        }
    }
    bytes
}
