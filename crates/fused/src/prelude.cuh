// The 16-bit storage types that generated code names. Kernels only convert them to and from float.
// The host executor defines the `host_` functions.
//
// They are defined here so that no CUDA header is needed at run time.

struct alignas(2) __half {
  unsigned short bits;
  __half() = default;
#ifdef __CUDA_ARCH__
  __device__ __half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  __device__ operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#else
  __half(float value) : bits(host_float_to_half(value)) {}
  operator float() const { return host_half_to_float(bits); }
#endif
};

struct alignas(2) __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  __device__ __nv_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    // Rounds to nearest, with ties to even.
    const unsigned word = __float_as_uint(value);
    bits = value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
