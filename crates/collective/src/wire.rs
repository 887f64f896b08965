//! The wire formats of values, and their summation in rank order.

use bytemuck::Pod;

/// The number of values that are summed at a time, so that the partial sums stay in the L1 cache.
const BLOCK_LEN: usize = 512;

/// The type in which a value is sent between ranks.
pub(crate) trait Wire: Pod {
    fn encode(value: f32) -> Self;
    fn decode(self) -> f32;
}

impl Wire for f32 {
    fn encode(value: f32) -> Self {
        value
    }

    fn decode(self) -> f32 {
        self
    }
}

/// The bits of a bfloat16.
pub(crate) type Bf16 = u16;

impl Wire for Bf16 {
    /// Rounds to the nearest, ties to even, in a form that the compiler vectorizes.
    fn encode(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        let bits = if value.is_nan() { 0x7fc0_0000 } else { rounded };
        (bits as i32 >> 16) as u16
    }

    fn decode(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }
}

pub(crate) fn encode<W: Wire>(values: &[f32], wire: &mut [W]) {
    for (wire, &value) in wire.iter_mut().zip(values) {
        *wire = W::encode(value);
    }
}

pub(crate) fn decode<W: Wire>(wire: &[W], values: &mut [f32]) {
    for (value, &wire) in values.iter_mut().zip(wire) {
        *value = wire.decode();
    }
}

/// Rounds `values` to the precision of `W`.
pub(crate) fn round_in_place<W: Wire>(values: &mut [f32]) {
    for value in values {
        *value = W::encode(*value).decode();
    }
}

/// Replaces `values`, the input of `caller_rank`, by the sum of all `world_size` inputs, added in
/// rank order.
///
/// The local input and the sum are rounded to `W` too, so the result is the same on every rank.
pub(crate) fn sum_in_order<'a, W: Wire>(
    values: &mut [f32],
    caller_rank: usize,
    world_size: usize,
    get_input: impl Fn(usize) -> &'a [W],
) {
    let mut lower_rank_sum = [0.0; BLOCK_LEN];
    for (index, block) in values.chunks_mut(BLOCK_LEN).enumerate() {
        let range = index * BLOCK_LEN..index * BLOCK_LEN + block.len();
        let get_input_slice = |rank| &get_input(rank)[range.clone()];
        round_in_place::<W>(block);
        // Addition commutes, so adding the lower ranks' sum to the local input preserves the order.
        if caller_rank == 1 {
            accumulate(block, get_input_slice(0));
        } else if caller_rank > 1 {
            let lower_rank_sum = &mut lower_rank_sum[..block.len()];
            decode(get_input_slice(0), lower_rank_sum);
            (1..caller_rank).for_each(|rank| accumulate(lower_rank_sum, get_input_slice(rank)));
            accumulate(block, lower_rank_sum);
        }
        (caller_rank + 1..world_size).for_each(|rank| accumulate(block, get_input_slice(rank)));
        for total in block {
            // The payload of a sum of two NaNs depends on their order, so NaNs are canonicalized.
            let value = if total.is_nan() { f32::NAN } else { *total };
            *total = W::encode(value).decode();
        }
    }
}

fn accumulate<W: Wire>(totals: &mut [f32], part: &[W]) {
    for (total, value) in totals.iter_mut().zip(part) {
        *total += value.decode();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounds_to_nearest_even_and_keeps_special_values() {
        for (bits, expected) in [
            (0x3f80_7fff, 0x3f80),
            (0x3f80_8000, 0x3f80),
            (0x3f80_8001, 0x3f81),
            (0xbf81_8000, 0xbf82),
            (0x7f7f_ffff, 0x7f80),
            (0xff80_0000, 0xff80),
            (0x7f80_0001, 0x7fc0),
            (0xffff_ffff, 0x7fc0),
        ] {
            assert_eq!(Bf16::encode(f32::from_bits(bits)), expected, "{bits:x}");
        }
    }
}
