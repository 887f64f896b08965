//! Changes of hue, saturation and value, vectorized over eight pixels.

use wide::f32x8;

use super::Canvas;

/// The number of pixels in a block.
pub const LANES: usize = 8;

/// Converts to HSV and back. `hue_shift` is in OpenCV's range of 0 to 180. `adjust` maps the value
/// (the largest channel) and the chroma (value times saturation) to new ones.
#[inline(always)]
pub fn adjust_hsv(
    [red, green, blue]: [f32x8; 3],
    hue_shift: f32,
    adjust: impl Fn(f32x8, f32x8) -> (f32x8, f32x8),
) -> [f32x8; 3] {
    let value = red.fast_max(green).fast_max(blue);
    let chroma = value - red.fast_min(green).fast_min(blue);
    let non_red_hue = value
        .simd_eq(green)
        .select(blue - red + chroma * 2.0, red - green + chroma * 4.0);
    // In units of 60 degrees.
    let hue = value.simd_eq(red).select(green - blue, non_red_hue)
        / chroma.fast_max(f32x8::splat(1e-6))
        + hue_shift / 30.0;
    let (value, chroma) = adjust(value, chroma);
    // A channel is at its maximum within 1 unit of its primary hue, and at its minimum from 2
    // units.
    [0.0, 2.0, 4.0].map(|primary_hue: f32| {
        let hue_distance = (hue - primary_hue).abs();
        value
            - chroma * clamp_to_limit(hue_distance.fast_min((hue_distance - 6.0).abs()) - 1.0, 1.0)
    })
}

/// Adds to the channels of OpenCV's 8-bit HSV.
pub(super) fn shift_hsv(canvas: &mut Canvas, [hue, saturation, value]: [f32; 3]) {
    let shift = |old_value: f32x8, chroma: f32x8| {
        let old_saturation = chroma / old_value.fast_max(f32x8::ONE);
        let new_value = clamp_to_limit(old_value + value, 255.0);
        let new_saturation = clamp_to_limit(old_saturation + saturation / 255.0, 1.0);
        (new_value, new_value * new_saturation)
    };
    map_blocks(
        canvas.pixels.as_flattened_mut(),
        |rgb| adjust_hsv(rgb, hue, shift),
        |channel, lane| lane * 3 + channel,
    );
}

/// Clamps to the range from 0 to `limit`.
#[inline(always)]
pub fn clamp_to_limit(values: f32x8, limit: f32) -> f32x8 {
    values.fast_max(f32x8::ZERO).fast_min(f32x8::splat(limit))
}

/// Applies `transform` to each block of 24 bytes. `byte_index(vector, lane)` maps a lane to a byte of
/// the block.
#[inline(always)]
pub fn map_blocks(
    bytes: &mut [u8],
    transform: impl Fn([f32x8; 3]) -> [f32x8; 3],
    byte_index: impl Fn(usize, usize) -> usize,
) {
    let (blocks, remainder) = bytes.as_chunks_mut::<{ 3 * LANES }>();
    let mut padded_remainder = [0; 3 * LANES];
    padded_remainder[..remainder.len()].copy_from_slice(remainder);
    for block in blocks.iter_mut().chain([&mut padded_remainder]) {
        let load = |vector| {
            f32x8::from(std::array::from_fn::<_, LANES, _>(|lane| {
                f32::from(block[byte_index(vector, lane)])
            }))
        };
        for (vector, lanes) in transform([load(0), load(1), load(2)])
            .into_iter()
            .enumerate()
        {
            for (lane, value) in lanes.fast_round_int().to_array().into_iter().enumerate() {
                block[byte_index(vector, lane)] = value as u8;
            }
        }
    }
    let len = remainder.len();
    remainder.copy_from_slice(&padded_remainder[..len]);
}
