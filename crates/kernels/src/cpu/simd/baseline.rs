//! The 128-bit vectors that every CPU of the target has: NEON on Arm, SSE2 on x86-64.

use std::ops::{Add, Div, Mul, Sub};

use wide::{f32x4, u32x4};

use super::{Vector, impl_arithmetic};

#[derive(Clone, Copy)]
pub struct Baseline(f32x4);

impl_arithmetic!(Baseline: Add add Add::add, Sub sub Sub::sub, Mul mul Mul::mul, Div div Div::div);

impl Vector for Baseline {
    const NAME: &str = if cfg!(target_arch = "aarch64") {
        "NEON"
    } else {
        "128-bit SIMD"
    };
    const LANES: usize = 4;
    const TILE_WIDTH: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

    fn is_available() -> bool {
        true
    }

    #[inline(never)]
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(f32x4::splat(value))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, count: usize) -> Self {
        // SAFETY: the caller guarantees that `count` words are readable.
        Self(f32x4::from_array(unsafe {
            if count == 4 {
                from.cast::<[f32; 4]>().read()
            } else {
                std::array::from_fn(|lane| if lane < count { *from.add(lane) } else { 0.0 })
            }
        }))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, count: usize) {
        let lanes = self.0.to_array();
        // SAFETY: the caller guarantees that `count <= 4` words are writable.
        unsafe {
            if count == 4 {
                to.cast::<[f32; 4]>().write(lanes);
            } else {
                to.copy_from_nonoverlapping(lanes.as_ptr(), count);
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }

    #[inline(always)]
    fn select_if_greater(self, threshold: Self, if_true: Self, if_false: Self) -> Self {
        Self(self.0.simd_gt(threshold.0).select(if_true.0, if_false.0))
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(bytemuck::cast(bytemuck::cast::<_, u32x4>(self.0) << 23))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        [
            Self(self.0.interleave_low(other.0)),
            Self(self.0.interleave_high(other.0)),
        ]
    }
}
