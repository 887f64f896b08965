//! Run-time selection of wider SIMD instructions for auto-vectorized loops.
#![allow(unsafe_code)]

/// Runs `operation` with AVX2 and BMI2 code for whatever is inlined into it, if the CPU has both.
#[inline(always)]
pub(crate) fn run_vectorized<T>(operation: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi2")]
        fn run_avx2<T>(operation: impl FnOnce() -> T) -> T {
            operation()
        }
        // SAFETY: the CPU has AVX2 and BMI2.
        return unsafe { run_avx2(operation) };
    }
    operation()
}
