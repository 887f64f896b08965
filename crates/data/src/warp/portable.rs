//! The warp's inner loop on 128-bit vectors, for every CPU. It gives the bytes of the scalar blend.

use bytemuck::cast;
use wide::{i16x8, u8x16};

use super::Pixels;
use super::sample::{Gain, POSITION_BITS, RESULT_BITS, SampleLine, WEIGHT_BITS, extract_weight};

const BLOCK_PIXELS: usize = 4;

/// Fills a span whose neighbors all lie inside the source, or returns false if it is too short.
pub(super) fn sample_interior_span(
    source: Pixels,
    line: SampleLine,
    gain: Gain,
    span: &mut [[u8; 3]],
) -> bool {
    let Some(last_block) = span.len().checked_sub(BLOCK_PIXELS) else {
        return false;
    };
    let [r, g, b] = gain.0;
    let (gain, stride) = (
        i16x8::from_array([r, g, b, 0, r, g, b, 0]),
        source.width * 3,
    );
    // The last block overlaps the one before it, which leaves no remainder.
    for block in 0..span.len().div_ceil(BLOCK_PIXELS) {
        let start = (block * BLOCK_PIXELS).min(last_block);
        // Four lanes to a pixel, of which the last is unused.
        let (mut neighbors, mut weights) =
            ([[0u32; BLOCK_PIXELS]; 4], [[[0i16; 4]; BLOCK_PIXELS]; 2]);
        for pixel in 0..BLOCK_PIXELS {
            let position = line.position_at(start + pixel);
            let corner = (position >> POSITION_BITS).as_usizevec2();
            let bytes = &source.bytes[corner.y * stride + corner.x * 3..][..stride + 6];
            let word = |offset: usize| {
                u32::from_le_bytes(*bytes[offset..].first_chunk().expect("offset is in bounds"))
            };
            // The last is read from a byte earlier, so as not to pass the end of the image.
            let words = [word(0), word(3), word(stride), word(stride + 2) >> 8];
            for (neighbor, word) in neighbors.iter_mut().zip(words) {
                neighbor[pixel] = word.to_le();
            }
            for (axis, weights) in weights.iter_mut().enumerate() {
                weights[pixel] = [extract_weight(position[axis]) as i16; 4];
            }
        }
        let [right, down]: [[i16x8; 2]; 2] = cast(weights);
        let blend = |half: usize, [a, b, c, d]: [i16x8; 4]| {
            let top = (a << WEIGHT_BITS) + (b - a) * right[half];
            let bottom = (c << WEIGHT_BITS) + (d - c) * right[half];
            let value = top + (bottom - top).mul_scale_round(down[half] << (15 - WEIGHT_BITS));
            (value.mul_scale_round(gain) + i16x8::splat(1 << (RESULT_BITS - 1))) >> RESULT_BITS
        };
        let neighbors: [u8x16; 4] = cast(neighbors);
        let blended: [[u8; 4]; BLOCK_PIXELS] = cast(u8x16::narrow_i16x8(
            blend(0, neighbors.map(i16x8::from_u8x16_low)),
            blend(1, neighbors.map(i16x8::from_u8x16_high)),
        ));
        span[start..start + BLOCK_PIXELS].copy_from_slice(&blended.map(|[r, g, b, _]| [r, g, b]));
    }
    true
}
