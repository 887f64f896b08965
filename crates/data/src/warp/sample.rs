//! Bilinear sampling along one row of the crop, in fixed point.

use std::ops::Range;

use glam::{DVec2, I64Vec2};

use super::{Border, Pixels};

/// Fractional bits of a position.
pub(super) const POSITION_BITS: i32 = 16;
/// Bits of an interpolation weight. Seven let a blended channel fit in an `i16`.
pub(super) const WEIGHT_BITS: i32 = 7;
/// Fractional bits of a color gain.
const GAIN_BITS: i32 = 13;
/// Fractional bits left after the gain has been applied by [`multiply_q15`].
pub(super) const RESULT_BITS: i32 = WEIGHT_BITS + GAIN_BITS - 15;

/// Each channel's gain in fixed point.
#[derive(Clone, Copy)]
pub(super) struct Gain(pub [i16; 3]);

impl Gain {
    pub fn new(gain: [f32; 3]) -> Self {
        Self(gain.map(|gain| (gain.max(0.0) * (1 << GAIN_BITS) as f32).round() as i16))
    }
}

/// The evenly spaced source positions of a row's pixels.
#[derive(Clone, Copy)]
pub(super) struct SampleLine {
    start: I64Vec2,
    pub step: I64Vec2,
}

impl SampleLine {
    pub fn new(start: DVec2, step: DVec2) -> Self {
        let to_fixed_point =
            |point: DVec2| (point * f64::from(1 << POSITION_BITS)).round().as_i64vec2();
        // Half a weight's unit, so that truncating a position to a weight rounds it.
        let rounding = 1i64 << (POSITION_BITS - WEIGHT_BITS - 1);
        Self {
            start: to_fixed_point(start) + rounding,
            step: to_fixed_point(step),
        }
    }

    pub fn position_at(self, index: usize) -> I64Vec2 {
        self.start + self.step * index as i64
    }

    /// Those of `indices` whose 2 x 2 neighbors are at most `margin` pixels outside the source.
    fn clip(self, source: Pixels, margin: i64, indices: Range<usize>) -> Range<usize> {
        let (mut first, mut end) = (indices.start as i64, indices.end as i64);
        for (axis, len) in [source.width, source.height].into_iter().enumerate() {
            let low = (-margin << POSITION_BITS) - self.start[axis];
            let high = ((len as i64 - 1 + margin) << POSITION_BITS) - 1 - self.start[axis];
            // Solve low <= step * index <= high.
            let step = self.step[axis];
            let (low, high) = if step < 0 { (-high, -low) } else { (low, high) };
            if step != 0 {
                first = first.max(-(-low).div_euclid(step.abs()));
                end = end.min(high.div_euclid(step.abs()) + 1);
            } else if low > 0 || high < 0 {
                end = 0;
            }
        }
        if first < end {
            first as usize..end as usize
        } else {
            indices.start..indices.start
        }
    }
}

/// Fills a row: the border outside the source, checked reads across its edge, and a fast span inside.
pub(super) fn sample_row(
    source: Pixels,
    line: SampleLine,
    gain: Gain,
    border: Border,
    row: &mut [[u8; 3]],
) {
    let mut overlapping = 0..row.len();
    if let Border::Constant(color) = border {
        overlapping = line.clip(source, 1, overlapping);
        let outside = blend([color; 4], I64Vec2::ZERO, gain);
        row[..overlapping.start].fill(outside);
        row[overlapping.end..].fill(outside);
    }
    let inside = line.clip(source, 0, overlapping.clone());
    for index in (overlapping.start..inside.start).chain(inside.end..overlapping.end) {
        row[index] = sample_checked_pixel(source, line.position_at(index), gain, border);
    }
    let line = SampleLine {
        start: line.position_at(inside.start),
        ..line
    };
    let span = &mut row[inside];
    #[cfg(target_arch = "x86_64")]
    if super::avx2::sample_interior_span(source, line, gain, span) {
        return;
    }
    if !super::portable::sample_interior_span(source, line, gain, span) {
        for (index, pixel) in span.iter_mut().enumerate() {
            *pixel = sample_checked_pixel(source, line.position_at(index), gain, border);
        }
    }
}

fn sample_checked_pixel(source: Pixels, position: I64Vec2, gain: Gain, border: Border) -> [u8; 3] {
    let pixels = source.bytes.as_chunks().0;
    let corner = position >> POSITION_BITS;
    let last = I64Vec2::new(source.width as i64, source.height as i64) - 1;
    let neighbors = [(0, 0), (1, 0), (0, 1), (1, 1)].map(|(right, down)| {
        let requested = corner + I64Vec2::new(right, down);
        let nearest = requested.clamp(I64Vec2::ZERO, last);
        match border {
            Border::Constant(color) if nearest != requested => color,
            _ => pixels[nearest.y as usize * source.width + nearest.x as usize],
        }
    });
    blend(neighbors, position, gain)
}

/// Blends the top left, top right, bottom left and bottom right neighbors of `position`.
#[inline(always)]
fn blend(neighbors: [[u8; 3]; 4], position: I64Vec2, gain: Gain) -> [u8; 3] {
    let (right, down) = (extract_weight(position.x), extract_weight(position.y));
    std::array::from_fn(|channel| {
        let [a, b, c, d] = neighbors.map(|pixel| i32::from(pixel[channel]));
        let top = (a << WEIGHT_BITS) + (b - a) * right;
        let bottom = (c << WEIGHT_BITS) + (d - c) * right;
        let value = top + multiply_q15(bottom - top, down << (15 - WEIGHT_BITS));
        let value = multiply_q15(value, gain.0[channel].into());
        ((value + (1 << (RESULT_BITS - 1))) >> RESULT_BITS).min(255) as u8
    })
}

/// The interpolation weight of the right or lower neighbor at a fixed-point `position`.
#[inline(always)]
pub(super) fn extract_weight(position: i64) -> i32 {
    (position >> (POSITION_BITS - WEIGHT_BITS)) as i32 & ((1 << WEIGHT_BITS) - 1)
}

/// The rounded product over 2^15, which x86 and Arm both have as one vector instruction.
#[inline(always)]
fn multiply_q15(a: i32, b: i32) -> i32 {
    (a * b + (1 << 14)) >> 15
}
