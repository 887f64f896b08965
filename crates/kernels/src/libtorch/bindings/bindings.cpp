// The calls into libtorch that tch lacks. They only bind: all logic is in Rust.
// Each returns null, or the message of the exception that it caught.

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_zero.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention.h>
#include <ATen/ops/_scaled_dot_product_cudnn_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_backward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/profiler_kineto.h>

#ifdef WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/cuda/Sleep.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#define CUDA_ONLY(...) __VA_ARGS__
#else
#define CUDA_ONLY(...) TORCH_CHECK(false, "this libtorch was built without CUDA")
#endif

using at::Tensor;

template <class Call> static const char *catch_exceptions(Call call) {
  thread_local std::string message;
  try {
    call();
    return nullptr;
  } catch (const c10::Error &error) {
    message = error.what_without_backtrace();
  } catch (const std::exception &error) {
    message = error.what();
  }
  return message.c_str();
}

#define BIND(name, parameters, ...) \
  extern "C" const char *name parameters { return catch_exceptions([&] { __VA_ARGS__; }); }

static std::vector<Tensor> to_vector(const Tensor *const *tensors, size_t count) {
  std::vector<Tensor> result;
  for (size_t index = 0; index < count; ++index) result.push_back(*tensors[index]);
  return result;
}

static void store_outputs(Tensor **out, const std::tuple<Tensor, Tensor, Tensor> &tensors) {
  auto &[first, second, third] = tensors;
  out[0] = new Tensor(first), out[1] = new Tensor(second), out[2] = new Tensor(third);
}

BIND(baton_conv_backward,
     (const Tensor *dy, const Tensor *x, const Tensor *weight, int64_t stride, int64_t padding, bool is_weight_gradient, Tensor **out),
     auto [dx, dweight, dbias] = at::convolution_backward(
         *dy, *x, *weight, std::nullopt, {stride, stride}, {padding, padding}, {1, 1}, false, {0, 0}, 1,
         {!is_weight_gradient, is_weight_gradient, false});
     *out = new Tensor(is_weight_gradient ? dweight : dx))

BIND(baton_batch_norm_parameter_gradients, (const Tensor *const *in, Tensor **out),
     store_outputs(out, at::native_batch_norm_backward(*in[0], *in[1], *in[2], std::nullopt, std::nullopt, *in[3], *in[4], true, 0,
                                              {false, true, true})))

BIND(baton_layer_norm_backward, (const Tensor *const *in, Tensor **out),
     store_outputs(out, at::native_layer_norm_backward(*in[0], *in[1], in[4]->sizes(), *in[2], *in[3], *in[4], *in[5],
                                              {true, true, true})))

BIND(baton_flash_attention, (const Tensor *const *in, Tensor **out),
     if (in[0]->is_cuda()) {
       auto all = at::_scaled_dot_product_flash_attention(*in[0], *in[1], *in[2]);
       store_outputs(out, {std::get<0>(all), std::get<1>(all), std::get<6>(all)});
     } else {
       auto [y, sums] = at::_scaled_dot_product_flash_attention_for_cpu(*in[0], *in[1], *in[2]);
       store_outputs(out, {y, sums, Tensor()});
     })

BIND(baton_flash_attention_backward, (const Tensor *dy, const Tensor *const *in, const Tensor *const *saved, Tensor **out),
     store_outputs(out, dy->is_cuda()
                   ? at::_scaled_dot_product_flash_attention_backward(*dy, *in[0], *in[1], *in[2], *saved[0], *saved[1], {}, {},
                                                                      in[0]->size(2), in[1]->size(2), 0, false, *saved[2], *saved[2])
                   : at::_scaled_dot_product_flash_attention_for_cpu_backward(*dy, *in[0], *in[1], *in[2], *saved[0], *saved[1], 0, false)))

BIND(baton_cudnn_attention, (const Tensor *const *in, Tensor **out),
     auto all = at::_scaled_dot_product_cudnn_attention(*in[0], *in[1], *in[2], std::nullopt, true);
     store_outputs(out, {std::get<0>(all), std::get<1>(all), std::get<6>(all)}))

BIND(baton_cudnn_attention_backward, (const Tensor *dy, const Tensor *const *in, const Tensor *const *saved, Tensor **out),
     store_outputs(out, at::_scaled_dot_product_cudnn_attention_backward(*dy, *in[0], *in[1], *in[2], *saved[0], *saved[1], *saved[2],
                                                                *saved[2], {}, {}, {}, in[0]->size(2), in[1]->size(2), 0, false)))

BIND(baton_multiply_into, (const Tensor *output, const Tensor *left, const Tensor *right, bool accumulates),
     Tensor result = *output;
     if (left->scalar_type() == at::kFloat)
       accumulates ? at::addmm_out(result, result, *left, *right) : at::mm_out(result, *left, *right);
     else
       accumulates ? at::addmm_out(result, result, *left, *right, at::kFloat) : at::mm_out(result, *left, *right, at::kFloat))

BIND(baton_zero_each, (const Tensor *const *tensors, size_t count), at::_foreach_zero_(to_vector(tensors, count)))

BIND(baton_copy_each, (const Tensor *const *to, const Tensor *const *from, size_t count),
     at::_foreach_copy_(to_vector(to, count), to_vector(from, count)))

BIND(baton_adamw,
     (const Tensor *weights, const Tensor *gradient, const Tensor *first, const Tensor *second, const Tensor *count,
      const Tensor *rate, double beta1, double beta2, double decay, double epsilon, const Tensor *divisor, const Tensor *skip),
     at::_fused_adamw_({*weights}, {*gradient}, {*first}, {*second}, {}, {*count}, *rate, beta1, beta2, decay, epsilon,
                       false, false, *divisor, *skip))

BIND(baton_sgd,
     (const Tensor *weights, const Tensor *gradient, const Tensor *buffer, const Tensor *rate, double decay,
      double momentum, bool nesterov, const Tensor *divisor, const Tensor *skip),
     at::_fused_sgd_({*weights}, {*gradient}, {*buffer}, decay, momentum, *rate, 0, nesterov, false, false, *divisor, *skip))

BIND(baton_pin, (const Tensor *host, Tensor **out), *out = new Tensor(host->pin_memory()))

BIND(baton_configure_cudnn, (),
     at::globalContext().setBenchmarkCuDNN(true);
     at::globalContext().setAllowTF32CuDNN(false))

extern "C" unsigned baton_cuda_version() { return at::globalContext().hasCUDART() ? at::globalContext().versionCUDART() : 0; }

BIND(baton_library_path, (const char **out),
     Dl_info info;
     TORCH_CHECK(dladdr(dlsym(RTLD_NEXT, "aoti_torch_device_type_cpu"), &info), "cannot locate libtorch_cpu.so");
     *out = info.dli_fname)

BIND(baton_device_count, (int *out), CUDA_ONLY(*out = c10::cuda::device_count_ensure_non_zero()))

BIND(baton_sleep, (int64_t cycles), CUDA_ONLY(at::cuda::sleep(cycles)))

BIND(baton_start_trace, (),
     using namespace torch::profiler::impl;
     const ProfilerConfig config(ProfilerState::KINETO);
     torch::autograd::profiler::prepareProfiler(config, {ActivityType::CUDA});
     torch::autograd::profiler::enableProfiler(config, {ActivityType::CUDA}))

BIND(baton_stop_trace, (void (*visit)(void *, const char *, uint64_t), void *context),
     const auto trace = torch::autograd::profiler::disableProfiler();
     for (const auto &event : trace->events())
       if (event.deviceType() == at::kCUDA) visit(context, event.name().c_str(), event.durationNs()))

BIND(baton_new_stream, (int device, void **out),
     CUDA_ONLY(at::globalContext().lazyInitDevice(at::kCUDA);
               c10::cuda::set_device(device);
               *out = c10::cuda::getStreamFromPool(false, device).stream()))

BIND(baton_current_stream, (void **out), CUDA_ONLY(*out = c10::cuda::getCurrentCUDAStream().stream()))

BIND(baton_use_stream, (int device, void *stream),
     CUDA_ONLY(c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal((cudaStream_t)stream, device))))

BIND(baton_peak_memory, (int device, int64_t *out),
     CUDA_ONLY(*out = c10::cuda::CUDACachingAllocator::getDeviceStats(device).reserved_bytes[0].peak))

BIND(baton_release_cached_memory, (), CUDA_ONLY(c10::cuda::CUDACachingAllocator::emptyCache()))

BIND(baton_new_pool, (unsigned long long *out), CUDA_ONLY(std::tie(out[0], out[1]) = at::cuda::graph_pool_handle()))

BIND(baton_graph_begin, (const unsigned long long *pool, void **out),
     CUDA_ONLY(auto graph = new at::cuda::CUDAGraph();
               *out = graph;
               graph->capture_begin({pool[0], pool[1]}, cudaStreamCaptureModeThreadLocal)))

BIND(baton_graph_end, (void *graph), CUDA_ONLY(((at::cuda::CUDAGraph *)graph)->capture_end()))

BIND(baton_graph_replay, (void *graph), CUDA_ONLY(((at::cuda::CUDAGraph *)graph)->replay()))

BIND(baton_graph_free, (void *graph), CUDA_ONLY(delete (at::cuda::CUDAGraph *)graph))
