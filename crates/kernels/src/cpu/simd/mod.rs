//! The instruction sets. Each kernel is written once over [`Format`].
//!
//! # Safety
//!
//! Every `unsafe fn` here needs a CPU that has its instruction set, and pointers that are valid
//! for the stated count. A [`Vector`] can only come from such a function, which is why its
//! arithmetic is safe.

mod baseline;
pub mod math;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::marker::PhantomData;
use std::ops::{Add, Div, Mul, Sub};

use burn::tensor::Element;
use bytemuck::Pod;

pub use baseline::Baseline;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Avx512, Avx512Bf16};

/// The maximum lane count of any [`Vector`].
pub const MAX_LANES: usize = 16;

/// A register of 32-bit words. Arithmetic treats them as `f32`.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + 'static
{
    const NAME: &str;
    const LANES: usize;
    /// The width of a six-row tile in vectors: 2 or 4, depending on the register count.
    const TILE_WIDTH: usize;

    /// Whether this CPU has the instructions.
    fn is_available() -> bool;

    /// Compiles `body` for the instructions and runs it. `body` must be `#[inline(always)]`.
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R;

    unsafe fn splat(value: f32) -> Self;

    /// Reads `count <= LANES` words; the other lanes are zero.
    unsafe fn load(from: *const f32, count: usize) -> Self;

    /// Writes the first `count <= LANES` words.
    unsafe fn store(self, to: *mut f32, count: usize);

    /// `self * factor + addend`
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// `if self > threshold { if_true } else { if_false }` in each lane.
    fn select_if_greater(self, threshold: Self, if_true: Self, if_false: Self) -> Self;

    /// Interleaves the lanes of `self` and `other`. Returns the low half, then the high half.
    fn interleave(self, other: Self) -> [Self; 2];

    /// Each word shifted left by 23 bits, which makes its lowest byte the exponent of a power of 2.
    fn low_bits_as_exponent(self) -> Self;

    /// The lanes, padded with zeros.
    #[inline(always)]
    fn to_array(self) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: no vector is longer.
        unsafe { self.store(lanes.as_mut_ptr(), Self::LANES) };
        lanes
    }
}

/// A number format on an instruction set.
///
/// GEMMs operate on 32-bit *words*, each of which holds [`PACK`](Self::PACK) elements that are
/// adjacent along the reduction axis.
pub trait Format: Send + Sync + 'static {
    type V: Vector;
    /// The storage type of activations.
    type Elem: Element + Pod;
    const PACK: usize = 4 / size_of::<Self::Elem>();
    const LANES: usize = Self::V::LANES;
    /// The columns of one tile, and of one panel of a packed matrix.
    const PANEL: usize = Self::V::LANES * Self::V::TILE_WIDTH;

    /// See [`Vector::is_available`].
    fn is_available() -> bool;

    /// See [`Vector::run_vectorized`].
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R;

    /// Reads `count <= LANES` elements as `f32`; the other lanes are zero.
    unsafe fn load(from: *const Self::Elem, count: usize) -> Self::V;

    /// Rounds and writes the first `count <= LANES` lanes.
    unsafe fn store(value: Self::V, to: *mut Self::Elem, count: usize);

    /// Packs `count <= LANES * PACK` consecutive values into words; the rest is zero.
    unsafe fn pack_consecutive(from: *const f32, count: usize) -> Self::V;

    /// Packs one value from each of the first `PACK` rows into each word.
    fn pack_rows(rows: [Self::V; 2]) -> Self::V;

    /// [`pack_rows`](Self::pack_rows) for `count` elements of rows in memory.
    unsafe fn load_packed_rows(rows: [*const Self::Elem; 2], count: usize) -> Self::V;

    /// `sum` plus the dot product of the words of `a` and `b`, in each lane.
    fn dot(sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
}

/// Single precision on the instruction set `V`.
pub struct Fp32<V>(PhantomData<fn() -> V>);

// SAFETY (all blocks): each function forwards its safety contract unchanged.
impl<V: Vector> Format for Fp32<V> {
    type V = V;
    type Elem = f32;

    fn is_available() -> bool {
        V::is_available()
    }

    #[inline(always)]
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R {
        unsafe { V::run_vectorized(body) }
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, count: usize) -> V {
        unsafe { V::load(from, count) }
    }

    #[inline(always)]
    unsafe fn store(value: V, to: *mut f32, count: usize) {
        unsafe { value.store(to, count) }
    }

    #[inline(always)]
    unsafe fn pack_consecutive(from: *const f32, count: usize) -> V {
        unsafe { V::load(from, count) }
    }

    #[inline(always)]
    fn pack_rows(rows: [V; 2]) -> V {
        rows[0]
    }

    #[inline(always)]
    unsafe fn load_packed_rows(rows: [*const f32; 2], count: usize) -> V {
        unsafe { V::load(rows[0], count) }
    }

    #[inline(always)]
    fn dot(sum: V, a: V, b: V) -> V {
        a.mul_add(b, sum)
    }
}

/// Calls `body(start, count)` for each vector in `0..len`. All but the last call have a constant
/// count.
#[inline(always)]
pub fn for_each_vector<F: Format>(len: usize, mut body: impl FnMut(usize, usize)) {
    let full_count = len / F::LANES;
    for index in 0..full_count {
        body(index * F::LANES, F::LANES);
    }
    if !len.is_multiple_of(F::LANES) {
        body(full_count * F::LANES, len % F::LANES);
    }
}

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 CPU has it.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast())
    };
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Implements operators for a wrapper of a register, each from a function.
macro_rules! impl_arithmetic {
    ($vector:ident: $($operator:ident $method:ident $function:path),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            #[allow(unused_unsafe, reason = "the baseline's functions are safe")]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector exists only on a CPU that has its instructions.
                Self(unsafe { $function(self.0, other.0) })
            }
        }
    )*};
}
use impl_arithmetic;
