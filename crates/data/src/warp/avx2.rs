//! The warp's inner loops for AVX2. They give the same bytes as the portable ones.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::Pixels;
use super::sample::{Gain, POSITION_BITS, RESULT_BITS, SampleLine, WEIGHT_BITS};

const BLOCK_PIXELS: usize = 8;

/// Fills a span whose neighbors all lie inside the source, or returns false if it cannot.
pub(super) fn sample_interior_span(
    source: Pixels,
    line: SampleLine,
    gain: Gain,
    span: &mut [[u8; 3]],
) -> bool {
    let is_supported = span.len() >= BLOCK_PIXELS && is_x86_feature_detected!("avx2");
    if is_supported {
        // SAFETY: the CPU has AVX2.
        unsafe { sample_blocks(source, line, gain, span) }
    }
    is_supported
}

#[target_feature(enable = "avx2")]
fn sample_blocks(source: Pixels, line: SampleLine, gain: Gain, span: &mut [[u8; 3]]) {
    // Each pixel has one 64-bit lane: first for its (x, y), then for its (r, g, b, unused).
    let pack = |point: glam::I64Vec2| point.y << 32 | point.x & 0xffff_ffff;
    let steps =
        |indices: [i64; 4]| -> __m256i { cast(indices.map(|index| pack(line.step * index))) };
    // Packing to bytes interleaves the two vectors' halves, which puts these pixels in order.
    let (first, second) = (steps([0, 1, 4, 5]), steps([2, 3, 6, 7]));
    let [r, g, b] = gain.0;
    let gain: __m256i = cast([[r, g, b, 0]; 4]);
    let drop_unused: __m256i =
        cast([[0i8, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1]; 2]);
    let join_halves = _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 7, 7);

    let stride = source.width * 3;
    assert!(stride >= 6 && source.bytes.len() >= stride + 6);
    let last_offset = (source.bytes.len() - stride - 6).min(u32::MAX as usize);

    let sample_four_pixels = |positions: __m256i| {
        let corners = _mm256_srli_epi32::<POSITION_BITS>(positions);
        let offsets = _mm256_add_epi64(
            _mm256_mul_epu32(corners, _mm256_set1_epi64x(3)),
            _mm256_mul_epu32(
                _mm256_srli_epi64::<32>(corners),
                _mm256_set1_epi64x(stride as i64),
            ),
        );
        // The clamp changes no position inside the source, and keeps the loads in bounds for any input.
        let offsets: [u64; 4] = cast(_mm256_min_epu32(
            offsets,
            _mm256_set1_epi64x(last_offset as i64),
        ));
        // Plain loads, because gathers are slower on AMD and on Intel with the Downfall microcode.
        let load = |shift: usize| -> __m256i {
            // SAFETY: offset <= len - stride - 6 and shift <= stride - 2, so all 8 bytes are there.
            let read = |offset: u64| unsafe {
                source
                    .bytes
                    .as_ptr()
                    .add(offset as usize + shift)
                    .cast::<i64>()
                    .read_unaligned()
            };
            _mm256_setr_epi64x(
                read(offsets[0]),
                read(offsets[1]),
                read(offsets[2]),
                read(offsets[3]),
            )
        };
        // The lower pair is read from two bytes earlier, so as not to pass the end of the image.
        let top = shuffle(load(0), [0, 3, 1, 4, 2, 5, 0, 0]);
        let bottom = shuffle(load(stride - 2), [2, 5, 3, 6, 4, 7, 2, 2]);
        blend(top, bottom, positions, gain)
    };

    // The last block overlaps the one before it, which leaves no remainder.
    let last_block = span.len() - BLOCK_PIXELS;
    for block in 0..span.len().div_ceil(BLOCK_PIXELS) {
        let index = (block * BLOCK_PIXELS).min(last_block);
        let start = _mm256_set1_epi64x(pack(line.position_at(index)));
        let packed = _mm256_packus_epi16(
            sample_four_pixels(_mm256_add_epi32(start, first)),
            sample_four_pixels(_mm256_add_epi32(start, second)),
        );
        let packed =
            _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(packed, drop_unused), join_halves);
        let bytes: [u8; 32] = cast(packed);
        span[index..index + BLOCK_PIXELS]
            .as_flattened_mut()
            .copy_from_slice(&bytes[..BLOCK_PIXELS * 3]);
    }
}

/// `top` and `bottom` hold each channel's left and right neighbor side by side.
#[inline]
#[target_feature(enable = "avx2")]
fn blend(top: __m256i, bottom: __m256i, positions: __m256i, gain: __m256i) -> __m256i {
    let weights = _mm256_srli_epi32::<{ POSITION_BITS - WEIGHT_BITS }>(positions);
    let weights = _mm256_and_si256(weights, _mm256_set1_epi32(127));
    // Pairs of bytes (128 - x, x).
    let horizontal_weights = _mm256_xor_si256(shuffle(weights, [0; 8]), _mm256_set1_epi16(127));
    let horizontal_weights = _mm256_add_epi8(horizontal_weights, _mm256_set1_epi16(1));
    // Byte 1 is zero, so each 16-bit value is y << 8.
    let down = shuffle(weights, [1, 4, 1, 4, 1, 4, 1, 4]);

    // The instruction multiplies unsigned by signed bytes. A weight of 128 needs the unsigned operand, so
    // 128 is subtracted from the pixels here and added back below.
    let blend_horizontally = |pairs| {
        _mm256_maddubs_epi16(
            horizontal_weights,
            _mm256_xor_si256(pairs, _mm256_set1_epi8(-128)),
        )
    };
    let (top, bottom) = (blend_horizontally(top), blend_horizontally(bottom));
    let value = _mm256_add_epi16(
        top,
        _mm256_mulhrs_epi16(_mm256_sub_epi16(bottom, top), down),
    );
    let value = _mm256_add_epi16(value, _mm256_set1_epi16(128 << WEIGHT_BITS));
    let value = _mm256_mulhrs_epi16(value, gain);
    _mm256_srli_epi16::<RESULT_BITS>(_mm256_add_epi16(
        value,
        _mm256_set1_epi16(1 << (RESULT_BITS - 1)),
    ))
}

/// Rearranges the bytes of each 64-bit lane.
#[inline]
#[target_feature(enable = "avx2")]
fn shuffle(lanes: __m256i, order: [u8; 8]) -> __m256i {
    let even = i64::from_le_bytes(order);
    let odd = even + 0x0808_0808_0808_0808;
    _mm256_shuffle_epi8(lanes, _mm256_setr_epi64x(even, odd, even, odd))
}
