// Chooses the instruction set and distributes tiles over threads.
#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "../shared/sums.h"
#include "tiles.h"

namespace sdekern {
namespace {

// The minimum number of sample_size per thread, without and with noise generation.
constexpr int64_t kGrainSize = 16384;
constexpr int64_t kNoiseGrainSize = 4096;

const CpuKernels& choose_kernels() {
  std::vector<const CpuKernels*> supported = {&baseline_kernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    supported.push_back(&avx2_kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    supported.push_back(&avx512_kernels);
#endif
  const char* requested = std::getenv("SDEKERN_CPU_ISA");
  if (!requested || !*requested) return *supported.back();
  std::string names;
  for (const CpuKernels* kernels : supported) {
    if (std::string(requested) == kernels->name) return *kernels;
    names += std::string(" ") + kernels->name;
  }
  throw std::invalid_argument(std::string("SDEKERN_CPU_ISA is '") + requested +
                              "', but this processor supports only:" + names);
}

const CpuKernels& get_kernels() {
  static const CpuKernels& selected = choose_kernels();
  return selected;
}

template <class Work>
void parallel_for_tiles(int64_t tiles, [[maybe_unused]] int64_t grain_count,
                        [[maybe_unused]] const LaunchContext& context, Work work) {
#ifdef _OPENMP
  // A thread count other than torch's would make OpenMP rebuild its pool at every call.
  const int64_t max_workers = std::min({int64_t(context.thread_count), grain_count, tiles});
  if (max_workers > 1) {
#pragma omp parallel num_threads(context.thread_count)
    {
      const int64_t worker_count = std::min(max_workers, int64_t(omp_get_num_threads()));
      const int64_t worker = omp_get_thread_num();
      if (worker < worker_count)
        work(tiles * worker / worker_count, tiles * (worker + 1) / worker_count);
    }
    return;
  }
#endif
  work(0, tiles);
}

int64_t count_elements(Extent extent) { return extent.batch_size * extent.sample_size; }

template <class Args, class Work>
void parallel_reduce(const Args& args, int64_t passes, const LaunchContext& context, Work work) {
  const Tiling tiling(args.extent);
  parallel_for_tiles(tiling.size(), passes * count_elements(args.extent) / kGrainSize, context,
                     work);
  if (tiling.chunk_count == 1) return;
  for (int64_t sample = 0; sample < args.extent.batch_size; ++sample) {
    const SumsOf<Args>* chunk_sums = get_chunk_sums(args, sample, tiling.chunk_count);
    SumsOf<Args> sums{};
    for (int64_t chunk = 0; chunk < tiling.chunk_count; ++chunk) sums += chunk_sums[chunk];
    write_result(args, sample, sums);
  }
}

}  // namespace

const char* get_description() { return get_kernels().name; }

int64_t count_chunks(int64_t sample_size) {
  return (sample_size + kTileElements - 1) / kTileElements;
}

void launch_step(const StepArgs& args, const double* coefficients, const LaunchContext& context) {
  const auto step = get_kernels().step;
  parallel_for_tiles(Tiling(args.extent).size(),
                     count_elements(args.extent) / (args.noisy ? kNoiseGrainSize : kGrainSize),
                     context,
                     [&](int64_t begin, int64_t end) { step(args, coefficients, begin, end); });
}

void launch_fill(const FillArgs& args, const LaunchContext& context) {
  const auto fill = get_kernels().fill;
  const int64_t grain = args.distribution == Distribution::signs ? kGrainSize : kNoiseGrainSize;
  parallel_for_tiles(args.probes * Tiling(args.extent).size(),
                     args.probes * count_elements(args.extent) / grain, context,
                     [&](int64_t begin, int64_t end) { fill(args, begin, end); });
}

void launch_trace(const TraceArgs& args, const LaunchContext& context) {
  const auto trace = get_kernels().trace;
  parallel_reduce(args, args.probes, context,
                  [&](int64_t begin, int64_t end) { trace(args, begin, end); });
}

void launch_moments(const MomentArgs& args, const LaunchContext& context) {
  const auto moments = get_kernels().moments;
  parallel_reduce(args, 1, context, [&](int64_t begin, int64_t end) { moments(args, begin, end); });
}

}  // namespace sdekern
