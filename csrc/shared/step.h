// The arithmetic of one step on a group of elements.
//
// `Group` defines kCount values of type Value (scalars or SIMD registers) and how to load and
// store them. All inputs are read before any output is written, so an output
// may be one of the inputs.
#pragma once

#include "launch.h"

namespace sdekern {
namespace {

template <class Group, int kOutputs, class Coefficient>
SK_INLINE void add_column(typename Group::Value (&sums)[kOutputs][Group::kCount],
                          const typename Group::Value (&values)[Group::kCount],
                          const Coefficient* column, int weight_count) {
  SK_UNROLL
  for (int j = 0; j < kOutputs; ++j) {
    const auto weight = Group::splat(column[j * weight_count]);
    SK_UNROLL
    for (int i = 0; i < Group::kCount; ++i) sums[j][i] = Group::fma(weight, values[i], sums[j][i]);
  }
}

// Adds every weighted operand except the noise.
template <int kOutputs, class Group, class Coefficient>
SK_INLINE void add_operands(const StepArgs& args, const Coefficient* coefficients,
                            const Group& group,
                            typename Group::Value (&sums)[kOutputs][Group::kCount]) {
  using Value = typename Group::Value;
  constexpr int kCount = Group::kCount;
  const Coefficient* weights = coefficients + kHeaderSize;
  const int weight_count = kFirstHistory + args.history_count;

  Value x[kCount], out[kCount], other[kCount];
  group.load(args.x, x);
  group.load(args.out, out);
  if (args.uncond.data) {
    group.load(args.uncond, other);
    const Value guidance = Group::splat(coefficients[kGuidance]);
    SK_UNROLL
    for (int i = 0; i < kCount; ++i) out[i] = Group::fma(guidance, out[i] - other[i], other[i]);
  }
  add_column<Group>(sums, x, weights + kX, weight_count);
  add_column<Group>(sums, out, weights + kOut, weight_count);

  if (coefficients[kBound] > 0) {
    const Value p = Group::splat(coefficients[kClampX]);
    const Value q = Group::splat(coefficients[kClampOut]);
    const Value bound = Group::splat(coefficients[kBound]);
    SK_UNROLL
    for (int i = 0; i < kCount; ++i) {
      // Comparisons rather than min and max, which would drop a NaN.
      Value d = Group::fma(p, x[i], q * out[i]);
      d = d > bound ? bound : d;
      other[i] = d < -bound ? -bound : d;
    }
    add_column<Group>(sums, other, weights + kClamped, weight_count);
  }
  for (int buffer = 0; buffer < args.history_count; ++buffer) {
    group.load(args.history[buffer], other);
    add_column<Group>(sums, other, weights + kFirstHistory + buffer, weight_count);
  }
}

template <int kOutputs, class Group, class Coefficient, class LoadNoise>
SK_INLINE void step_group(const StepArgs& args, const Coefficient* coefficients, const Group& group,
                          LoadNoise load_noise) {
  typename Group::Value noise[Group::kCount], sums[kOutputs][Group::kCount] = {};
  add_operands(args, coefficients, group, sums);
  if (args.noisy) {
    load_noise(noise);
    add_column<Group>(sums, noise, coefficients + kHeaderSize + kNoise,
                      kFirstHistory + args.history_count);
  }
  SK_UNROLL
  for (int j = 0; j < kOutputs; ++j) group.store(args.outputs[j], sums[j]);
}

template <class RealType, int kOutputCount>
struct StepVariant {
  using Real = RealType;
  static constexpr int kOutputs = kOutputCount;
};

// Calls `run` with the compile-time variant for these operands: float64 arithmetic for a
// float64 state, float32 otherwise.
template <int kOutputs = 1, class Run>
void dispatch_step_variant(const StepArgs& args, Run run) {
  if constexpr (kOutputs < kMaxOutputs) {
    if (args.output_count > kOutputs) return dispatch_step_variant<kOutputs + 1>(args, run);
  }
  if (args.x.dtype == DType::f64) {
    run(StepVariant<double, kOutputs>{});
  } else {
    run(StepVariant<float, kOutputs>{});
  }
}

SK_INLINE uint32_t get_noise_step(const StepArgs& args, int64_t sample) {
  return args.table ? uint32_t(args.table[sample * args.table_stride + kStep]) : args.key.step;
}

}  // namespace
}  // namespace sdekern
