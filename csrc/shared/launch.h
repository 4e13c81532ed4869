// The arguments that the bindings pass to a back end. Every pointer has been validated.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define SK_INLINE __host__ __device__ __forceinline__
#define SK_UNROLL _Pragma("unroll")
#else
#define SK_INLINE inline __attribute__((always_inline))
#define SK_UNROLL _Pragma("GCC unroll 16")
#endif
#if defined(__CUDACC__) && !defined(__CUDA_ARCH__)
#undef SK_UNROLL
#define SK_UNROLL
#endif

namespace sdekern {

constexpr int kMaxHistory = 12;
constexpr int kMaxOutputs = 6;

// The coefficients of a launch are this header, then the weights of each output.
// See sdekern/kernels/layout.py.
enum Header { kGuidance, kClampX, kClampOut, kBound, kStep, kHeaderSize };
enum Column { kX, kOut, kClamped, kNoise, kFirstHistory };
constexpr int count_coefficients(int output_count, int history_count) {
  return kHeaderSize + output_count * (kFirstHistory + history_count);
}
constexpr int kMaxCoefficients = count_coefficients(kMaxOutputs, kMaxHistory);

enum class DType : int { f32, f64, f16, bf16 };
enum class Distribution : int { normal, uniform, signs };

struct Operand {
  void* data;
  DType dtype;
};

struct Extent {
  int64_t batch_size;
  int64_t sample_size;  // elements per sample
};

struct NoiseKey {
  uint64_t seed;
  const int64_t* seeds;  // overrides `seed`
  int64_t seed_stride;   // 0 if all samples share a seed
  int64_t first_id;
  const int64_t* ids;  // overrides `first_id`
  uint32_t step;
  uint32_t stream;
};

struct StepArgs {
  Extent extent;
  Operand x;
  Operand out;
  Operand uncond;  // uncond.data is null without guidance
  Operand history[kMaxHistory];
  Operand outputs[kMaxOutputs];
  int history_count;
  int output_count;
  int coefficient_count;
  const double* table;   // coefficients on the operands' device; null if passed by value
  int64_t table_stride;  // 0 if all samples share the coefficients
  bool noisy;
  NoiseKey key;
};

// The last two outputs of `moments`, a and b, are reduced instead of stored.
constexpr int kReducedOutputs = 2;
constexpr int kMoments = 5;  // the sums of a, b, a·a, a·b and b·b

// A step without noise, whose coefficients are in a table.
struct MomentArgs : StepArgs {
  static constexpr int kSums = kMoments;
  double* moments;  // (kMoments, batch_size)
  double* scratch;  // kSums for each chunk, if a sample has several
};

struct ProbeArgs {
  Extent extent;
  int64_t probes;  // leading dimension; probe k draws from stream + k
  NoiseKey key;
  const uint32_t* sign_mask;  // null, or a bit for each element of a sample: a set bit negates it
};

struct FillArgs : ProbeArgs {
  Operand target;
  Distribution distribution;
};

struct TraceArgs : ProbeArgs {
  static constexpr int kSums = 1;
  Operand products;
  Operand terms;  // the signed products, summed over probes; skipped if `data` is null
  double* total;
  bool accumulate;  // to `total` and `terms`, rather than overwriting them
  double* scratch;
  double weight;
  const double* weights;  // overrides `weight`
  int64_t weight_stride;
};

struct LaunchContext {
  int device;  // -1 for host memory
  void* stream;
  int thread_count;
};

// Each back end defines these once.
void launch_step(const StepArgs& args, const double* coefficients, const LaunchContext& context);
void launch_fill(const FillArgs& args, const LaunchContext& context);
void launch_trace(const TraceArgs& args, const LaunchContext& context);
void launch_moments(const MomentArgs& args, const LaunchContext& context);
int64_t count_chunks(int64_t sample_size);  // into which a reduction splits a sample
const char* get_description();

}  // namespace sdekern
