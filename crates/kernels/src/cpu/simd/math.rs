//! Functions of a vector's lanes, the same on every instruction set.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E, TAU};

use super::Vector;

/// Broadcasts `value`. `_witness` proves that the CPU has `V`'s instructions.
#[inline(always)]
fn splat_like<V: Vector>(_witness: V, value: f32) -> V {
    // SAFETY: a vector exists only on a CPU that has its instructions.
    unsafe { V::splat(value) }
}

/// Evaluates a polynomial by Horner's method. `coefficients` start with the highest power.
#[inline(always)]
fn evaluate_polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut value = splat_like(x, coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, splat_like(x, coefficient));
    }
    value
}

/// `max(x, lower_bound)` in each lane. A NaN in `x` propagates.
#[inline(always)]
pub fn clamp_min<V: Vector>(x: V, lower_bound: V) -> V {
    lower_bound.select_if_greater(x, lower_bound, x)
}

/// The sum of all lanes, in every lane.
#[inline(always)]
pub fn reduce_sum<V: Vector>(mut x: V) -> V {
    for _ in 0..V::LANES.ilog2() {
        let [low, high] = x.interleave(x);
        x = low + high;
    }
    x
}

/// 2 to the power of `x <= 0`, with a relative error under 3e-7.
#[inline(always)]
pub fn exp2<V: Vector>(x: V) -> V {
    // Adding this constant rounds `x` to an integer, and leaves the biased exponent of 2ˣ in the
    // low bits.
    let rounding_constant = splat_like(x, 1.5 * (1 << 23) as f32 + 127.0);
    let x = clamp_min(x, splat_like(x, -127.0));
    let rounded = x + rounding_constant;
    let fraction = x - (rounded - rounding_constant);
    evaluate_polynomial(fraction, EXP2_COEFFICIENTS) * rounded.low_bits_as_exponent()
}

/// A minimax fit of 2ˣ between -1/2 and 1/2.
#[expect(clippy::approx_constant, reason = "a coefficient is close to ln 2")]
const EXP2_COEFFICIENTS: [f32; 6] = [
    0.0013264724,
    0.009671519,
    0.05550734,
    0.24022242,
    0.693147,
    1.0,
];

/// Exact GELU and its derivative, within 1e-6, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> [V; 2] {
    const TAIL_COEFFICIENTS: [f32; 5] = [
        1.061_405_4 / 2.0,
        -1.453_152_1 / 2.0,
        1.421_413_8 / 2.0,
        -0.284_496_72 / 2.0,
        0.254_829_6 / 2.0,
    ];
    let (zero, one) = (splat_like(x, 0.0), splat_like(x, 1.0));
    let gaussian = exp2(x * x * splat_like(x, -0.5 * LOG2_E));
    let t = one / clamp_min(x, zero - x).mul_add(splat_like(x, 0.327_591_1 * FRAC_1_SQRT_2), one);
    let tail = evaluate_polynomial(t, TAIL_COEFFICIENTS) * t * gaussian;
    let cdf = x.select_if_greater(zero, one - tail, tail);
    let derivative = (x * gaussian).mul_add(splat_like(x, TAU.sqrt().recip()), cdf);
    [x * cdf, derivative]
}
