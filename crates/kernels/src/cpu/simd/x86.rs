//! AVX2, AVX-512 and AVX-512 BF16.
//!
//! SAFETY (all blocks): the contract in the parent module guarantees the instructions and the
//! pointers' validity. Masked loads and stores touch no memory in the inactive lanes.

use std::arch::x86_64::*;
use std::mem::transmute;

use burn::tensor::bf16;

use super::{Format, Vector, impl_arithmetic};

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

impl_arithmetic!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

#[inline(always)]
unsafe fn create_mask_8(count: usize) -> __m256i {
    unsafe {
        _mm256_cmpgt_epi32(
            _mm256_set1_epi32(count as i32),
            _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7),
        )
    }
}

impl Vector for Avx2 {
    const NAME: &str = "AVX2";
    const LANES: usize = 8;
    const TILE_WIDTH: usize = 2;

    fn is_available() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, count: usize) -> Self {
        Self(unsafe {
            if count == 8 {
                _mm256_loadu_ps(from)
            } else {
                _mm256_maskload_ps(from, create_mask_8(count))
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, count: usize) {
        unsafe {
            if count == 8 {
                _mm256_storeu_ps(to, self.0)
            } else {
                _mm256_maskstore_ps(to, create_mask_8(count), self.0)
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn select_if_greater(self, threshold: Self, if_true: Self, if_false: Self) -> Self {
        Self(unsafe {
            _mm256_blendv_ps(
                if_false.0,
                if_true.0,
                _mm256_cmp_ps::<_CMP_GT_OQ>(self.0, threshold.0),
            )
        })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        unsafe {
            let (low, high) = (
                _mm256_unpacklo_ps(self.0, other.0),
                _mm256_unpackhi_ps(self.0, other.0),
            );
            [
                Self(_mm256_permute2f128_ps::<0x20>(low, high)),
                Self(_mm256_permute2f128_ps::<0x31>(low, high)),
            ]
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

impl_arithmetic!(Avx512: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

#[inline(always)]
fn create_mask_16(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

/// The `N` permutation indices that interleave the lanes from `start` with those from `start +
/// distance`.
const fn build_interleave_indices<const N: usize>(start: usize, distance: usize) -> [u8; 64] {
    let mut bytes = [0; 64];
    let mut lane = 0;
    while lane < N {
        bytes[lane * (64 / N)] = (start + lane / 2 + lane % 2 * distance) as u8;
        lane += 1;
    }
    bytes
}

#[inline(always)]
fn load_indices(bytes: [u8; 64]) -> __m512i {
    unsafe { transmute(bytes) }
}

impl Vector for Avx512 {
    const NAME: &str = "AVX-512";
    const LANES: usize = 16;
    const TILE_WIDTH: usize = 4;

    fn is_available() -> bool {
        is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(from: *const f32, count: usize) -> Self {
        Self(unsafe { _mm512_maskz_loadu_ps(create_mask_16(count), from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, count: usize) {
        unsafe { _mm512_mask_storeu_ps(to, create_mask_16(count), self.0) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn select_if_greater(self, threshold: Self, if_true: Self, if_false: Self) -> Self {
        Self(unsafe {
            _mm512_mask_blend_ps(
                _mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, threshold.0),
                if_false.0,
                if_true.0,
            )
        })
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        let (low, high) = (
            load_indices(const { build_interleave_indices::<16>(0, 16) }),
            load_indices(const { build_interleave_indices::<16>(8, 16) }),
        );
        unsafe {
            [
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            ]
        }
    }
}

/// bfloat16 activations and operands, with fp32 accumulators.
pub struct Avx512Bf16;

impl Format for Avx512Bf16 {
    type V = Avx512;
    type Elem = bf16;

    fn is_available() -> bool {
        Avx512::is_available() && is_x86_feature_detected!("avx512bf16")
    }

    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn run_vectorized<R>(body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline(always)]
    unsafe fn load(from: *const bf16, count: usize) -> Avx512 {
        unsafe {
            let halves = _mm256_maskz_loadu_epi16(create_mask_16(count), from.cast());
            Avx512(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(
                _mm512_cvtepu16_epi32(halves),
            )))
        }
    }

    #[inline(always)]
    unsafe fn store(value: Avx512, to: *mut bf16, count: usize) {
        unsafe {
            let halves = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(value.0));
            _mm256_mask_storeu_epi16(to.cast(), create_mask_16(count), halves);
        }
    }

    #[inline(always)]
    unsafe fn pack_consecutive(from: *const f32, count: usize) -> Avx512 {
        unsafe {
            let low = Avx512::load(from, count.min(16));
            let high = Avx512::load(from.wrapping_add(16), count.saturating_sub(16));
            Avx512(transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(
                high.0, low.0,
            )))
        }
    }

    #[inline(always)]
    fn pack_rows(rows: [Avx512; 2]) -> Avx512 {
        unsafe {
            let halves = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(rows[1].0, rows[0].0));
            Avx512(_mm512_castsi512_ps(_mm512_permutexvar_epi16(
                load_indices(const { build_interleave_indices::<32>(0, 16) }),
                halves,
            )))
        }
    }

    #[inline(always)]
    unsafe fn load_packed_rows(rows: [*const bf16; 2], count: usize) -> Avx512 {
        unsafe {
            let even = _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(
                create_mask_16(count),
                rows[0].cast(),
            ));
            let odd = _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(
                create_mask_16(count),
                rows[1].cast(),
            ));
            Avx512(_mm512_castsi512_ps(_mm512_permutex2var_epi16(
                even,
                load_indices(const { build_interleave_indices::<32>(0, 32) }),
                odd,
            )))
        }
    }

    #[inline(always)]
    fn dot(sum: Avx512, a: Avx512, b: Avx512) -> Avx512 {
        Avx512(unsafe {
            _mm512_dpbf16_ps(
                sum.0,
                transmute::<__m512, __m512bh>(a.0),
                transmute::<__m512, __m512bh>(b.0),
            )
        })
    }
}
