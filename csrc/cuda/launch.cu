// Launches the kernels on torch's current stream.
#include <cuda.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "kernels.cuh"

namespace sdekern {
namespace {

// Resident blocks per multiprocessor. Without a bound, the compiler spills registers to fit more.
template <class Kernel>
constexpr int kMinBlocks = 2;
// A thread of the float32 trace has one load in flight, so it needs occupancy more than registers.
// Turing holds at most 4 blocks.
#if __CUDA_ARCH__ >= 800
template <>
constexpr int kMinBlocks<TraceKernel<float, 4>> = 5;
#endif

// __grid_constant__ lets threads index the coefficients and the history without a private copy.
template <class Kernel>
__global__ void __launch_bounds__(kBlockThreads, kMinBlocks<Kernel>)
    run_blocks(const __grid_constant__ Kernel kernel) {
  __shared__ typename Kernel::Shared shared;
  kernel(blockIdx.x, shared);
}

void check_status(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(status));
}

// Resolved through the runtime, so that the module loads where there is no driver.
template <class Function>
Function* get_driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check_status(
      cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
#else
  check_status(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault, nullptr));
#endif
  if (!function) throw std::runtime_error(std::string("The CUDA driver lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

struct Driver {
  decltype(cuCtxGetCurrent)* get_context =
      get_driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set_context =
      get_driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  decltype(cuDevicePrimaryCtxGetState)* get_primary_state =
      get_driver_function<decltype(cuDevicePrimaryCtxGetState)>("cuDevicePrimaryCtxGetState");
};

// A new thread has no context but reports device 0. Restoring that device would initialize it.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    get_driver().get_context(&context_);
    check_status(cudaGetDevice(&previous_));
    switched_ = !context_ || previous_ != device;
    if (switched_) check_status(cudaSetDevice(device));
  }
  ~DeviceGuard() {
    if (!switched_) return;
    unsigned flags;
    int is_active = 0;
    if (context_) get_driver().get_primary_state(previous_, &flags, &is_active);
    if (is_active) {
      cudaSetDevice(previous_);
    } else {
      get_driver().set_context(context_);
    }
  }

 private:
  static const Driver& get_driver() {
    static const Driver functions;
    return functions;
  }

  CUcontext context_ = nullptr;
  int previous_ = 0;
  bool switched_;
};

// Given host memory, it runs the blocks in sequence. That is how they are tested without a GPU.
template <class Kernel>
void launch(const Kernel& kernel, const LaunchContext& context) {
  // The x dimension allows 2^31 blocks, which is more than any tensor needs.
  const unsigned block_count = unsigned(divide_up(kernel.count_threads(), kBlockThreads));
  if (context.device < 0) {
    typename Kernel::Shared shared;
    for (unsigned block = 0; block < block_count; ++block) kernel(block, shared);
    return;
  }
  const DeviceGuard guard(context.device);
  run_blocks<<<block_count, kBlockThreads, 0, static_cast<cudaStream_t>(context.stream)>>>(kernel);
  check_status(cudaGetLastError());
}

template <class Kernel>
void launch_reduction(const Kernel& kernel, const LaunchContext& context) {
  launch(kernel, context);
  const int64_t chunk_count = kernel.tiling.chunk_count;
  if (chunk_count == 1) return;
  const Tiling tiling({kernel.args.extent.batch_size, chunk_count}, 1, chunk_count);
  launch(ChunkSumKernel<decltype(kernel.args)>{kernel.args, tiling}, context);
}

// Calls `run` with the vector width at which an access to `dtype` is 16 bytes wide.
template <class Run>
void dispatch_width(DType dtype, Extent extent, Run run) {
  const bool is_half = dtype == DType::f16 || dtype == DType::bf16;
  if (is_half && extent.sample_size % 8 == 0) return run(std::integral_constant<int, 8>{});
  run(std::integral_constant<int, 4>{});
}

template <class Real, int kOutputs, int kWidth>
void launch_step_variant(const StepArgs& args, const double* coefficients,
                         const LaunchContext& context) {
  StepKernel<Real, kOutputs, kWidth> kernel{args, {}};
  if (!args.table) std::copy_n(coefficients, args.coefficient_count, kernel.coefficients);
  launch(kernel, context);
}

}  // namespace

const char* get_description() {
  static const std::string name = "CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
                                  std::to_string(CUDART_VERSION % 1000 / 10);
  return name.c_str();
}

int64_t count_chunks(int64_t sample_size) { return divide_up(sample_size, kChunkSize); }

void launch_step(const StepArgs& original, const double* coefficients,
                 const LaunchContext& context) {
  StepArgs args = original;
  // Without per-sample values the batch is one long sample, so that every vector is aligned.
  if (!args.noisy && !args.table_stride)
    args.extent = {1, args.extent.batch_size * args.extent.sample_size};
  dispatch_step_variant(args, [&](auto variant) {
    using Real = typename decltype(variant)::Real;
    constexpr int kOutputs = decltype(variant)::kOutputs;
    dispatch_width(args.x.dtype, args.extent, [&](auto width) {
      constexpr int kWidth = std::is_same_v<Real, double> ? 4 : decltype(width)::value;
      launch_step_variant<Real, kOutputs, kWidth>(args, coefficients, context);
    });
  });
}

void launch_fill(const FillArgs& args, const LaunchContext& context) {
  dispatch_width(args.target.dtype, args.extent, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    if (args.distribution != Distribution::signs) return launch(FillKernel<kWidth>{args}, context);
    const Extent stacked = {args.probes * args.extent.batch_size, args.extent.sample_size};
    launch(SignFillKernel<kWidth>{args, Tiling(stacked, kWidth)}, context);
  });
}

void launch_trace(const TraceArgs& args, const LaunchContext& context) {
  if (args.products.dtype == DType::f64)
    return launch_reduction(TraceKernel<double, 4>{args, Tiling(args.extent, 4)}, context);
  dispatch_width(args.products.dtype, args.extent, [&](auto width) {
    constexpr int kWidth = decltype(width)::value;
    launch_reduction(TraceKernel<float, kWidth>{args, Tiling(args.extent, kWidth)}, context);
  });
}

void launch_moments(const MomentArgs& args, const LaunchContext& context) {
  dispatch_step_variant<kReducedOutputs>(args, [&](auto variant) {
    using Kernel = MomentKernel<typename decltype(variant)::Real, decltype(variant)::kOutputs>;
    launch_reduction(Kernel{args, Tiling(args.extent, Kernel::kWidth)}, context);
  });
}

}  // namespace sdekern
