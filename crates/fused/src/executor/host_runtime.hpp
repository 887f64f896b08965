// What generated CUDA C++ needs in order to run on a CPU. Used only by tests.
// `host.rs` defines BLOCK_SIZE, SHARED_BYTES, SYNCHRONIZES and SHARED_MEMORY before this text.
// It includes only C headers, which keeps each compilation short.

#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct Index { unsigned x, y, z; };
static Index threadIdx, blockIdx, gridDim;
constexpr Index blockDim = {BLOCK_SIZE, 1, 1};
constexpr unsigned warpSize = 32;
extern "C" { __attribute__((visibility("hidden"), aligned(64))) char SHARED_MEMORY[SHARED_BYTES + 1]; }

template <class To, class From> static To cast_bits(From value) { return __builtin_bit_cast(To, value); }
static unsigned __float_as_uint(float value) { return cast_bits<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return cast_bits<float>(bits); }
static unsigned short host_float_to_half(float value) { return cast_bits<unsigned short>(_Float16(value)); }
static float host_half_to_float(unsigned short bits) { return cast_bits<_Float16>(bits); }

namespace generated {
template <class T> static T min(T left, T right) { return left < right ? left : right; }
template <class T> static T max(T left, T right) { return left > right ? left : right; }
// As on a GPU, these two ignore a NaN.
static float min(float left, float right) { return __builtin_fminf(left, right); }
static float max(float left, float right) { return __builtin_fmaxf(left, right); }
static float abs(float value) { return __builtin_fabsf(value); }
static float fabs(float value) { return __builtin_fabsf(value); }
static float exp(float value) { return __builtin_expf(value); }
static float expm1(float value) { return __builtin_expm1f(value); }
static float sqrt(float value) { return __builtin_sqrtf(value); }
static float rsqrt(float value) { return 1 / __builtin_sqrtf(value); }
static float fma(float left, float right, float addend) { return double(left) * right + addend; }
}  // namespace generated

// Each thread of a block is a coroutine that runs until it has to wait at a barrier.
struct Thread {
  jmp_buf resume_point;
  bool is_finished;
  alignas(64) char stack[32 << 10];
};
struct Barrier { unsigned arrival_count, generation; };

static Thread threads[SYNCHRONIZES ? BLOCK_SIZE : 1];
static jmp_buf scheduler;
static Barrier block_barrier, warp_barriers[32];
static unsigned progress_count;

static void yield_to_scheduler() {
  if (!_setjmp(threads[threadIdx.x].resume_point)) _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void wait_at(Barrier &barrier, unsigned thread_count) {
  const unsigned generation = barrier.generation;
  ++progress_count;
  if (++barrier.arrival_count == thread_count) barrier = {0, generation + 1};
  do yield_to_scheduler();
  while (barrier.generation == generation);
}

static void __syncthreads() { wait_at(block_barrier, BLOCK_SIZE); }
static void __syncwarp() { wait_at(warp_barriers[threadIdx.x / warpSize], warpSize); }
static unsigned __activemask() { return ~0u; }

static float __shfl_xor_sync(unsigned, float value, unsigned lane_mask) {
  // Two buffers, since a lane may start its next shuffle before the others have read this one.
  static float values[2][BLOCK_SIZE];
  float *const buffer = values[warp_barriers[threadIdx.x / warpSize].generation % 2];
  buffer[threadIdx.x] = value;
  __syncwarp();
  return buffer[threadIdx.x ^ lane_mask];
}

static void (*run_thread)();

// Coroutines are created once, since `swapcontext` makes a system call and `_longjmp` does not.
static void create_threads() {
  for (threadIdx.x = 0; threadIdx.x < BLOCK_SIZE; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {threads[threadIdx.x].stack, 0, sizeof(Thread::stack)};
    makecontext(&context, [] {
      for (;;) {
        yield_to_scheduler();
        run_thread();
        threads[threadIdx.x].is_finished = true, ++progress_count;
      }
    }, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

__attribute__((noinline)) static void resume_thread() {
  if (!_setjmp(scheduler)) _longjmp(threads[threadIdx.x].resume_point, 1);
}

// Runs a warp until none of its threads can continue. Returns whether any is unfinished.
static bool run_warp(unsigned warp) {
  bool is_running;
  unsigned previous_count;
  do {
    is_running = false, previous_count = progress_count;
    for (threadIdx.x = warp * warpSize; threadIdx.x < (warp + 1) * warpSize; ++threadIdx.x)
      if (!threads[threadIdx.x].is_finished) resume_thread(), is_running = true;
  } while (progress_count != previous_count);
  return is_running;
}

// Each warp runs as far ahead of the others as the barriers allow, and odd blocks take their warps in
// reverse order. A missing barrier therefore shows in the result.
static void run_block_with_barriers() {
  static const bool are_threads_created = (create_threads(), true);
  constexpr unsigned warp_count = BLOCK_SIZE / warpSize;
  // These bytes are NaN as floats, so a read of shared memory before its write shows too.
  __builtin_memset(SHARED_MEMORY, 0xff, SHARED_BYTES);
  for (Thread &thread : threads) thread.is_finished = false;
  for (bool is_running = true; is_running;) {
    const unsigned previous_count = progress_count;
    is_running = false;
    for (unsigned warp = 0; warp < warp_count; ++warp)
      is_running |= run_warp((blockIdx.x + blockIdx.y) % 2 ? warp_count - 1 - warp : warp);
    // A barrier that only some threads reach.
    if (is_running && progress_count == previous_count) __builtin_trap();
  }
}

static void **current_parameters;

template <class... Parameters> static void call_kernel(void (*kernel)(Parameters...)) {
  // The elements of a braced list are evaluated in order.
  struct Call {
    Call(void (*kernel)(Parameters...), const Parameters &...values) { kernel(values...); }
  };
  void **next = current_parameters;
  Call{kernel, *static_cast<Parameters *>(*next++)...};
}

template <auto kernel> static void run_blocks(unsigned x, unsigned y, void **parameters) {
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&mutex);
  gridDim = {x, y, 1}, current_parameters = parameters, run_thread = [] { call_kernel(kernel); };
  for (blockIdx.y = 0; blockIdx.y < y; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < x; ++blockIdx.x)
      if constexpr (SYNCHRONIZES) run_block_with_barriers();
      else for (threadIdx.x = 0; threadIdx.x < BLOCK_SIZE; ++threadIdx.x) run_thread();
  pthread_mutex_unlock(&mutex);
}
