// The arithmetic of the two kernels that reduce over each sample, always in float64.
//
// The chunks of a sample and the order of additions depend only on its size and dtype, so a result
// does not change with the batch, the thread count or the run.
#pragma once

#include "step.h"

namespace sdekern {
namespace {

// `Wide` is a double or a register of them.
template <class Wide, int kCount>
struct Sums {
  Wide value[kCount];

  SK_INLINE void operator+=(const Sums& other) {
    SK_UNROLL
    for (int i = 0; i < kCount; ++i) value[i] += other.value[i];
  }
};

// Applies one probe's signs to `values` and adds them to `sums`. `apply_sign(value, i)` applies
// the sign of the group's i-th value.
template <class Group, class ApplySign>
SK_INLINE void add_signed(const Group& group, typename Group::Value (&values)[Group::kCount],
                          ApplySign apply_sign, Sums<typename Group::Wide, 1>& sums) {
  typename Group::Wide sum{};
  SK_UNROLL
  for (int i = 0; i < Group::kCount; ++i) {
    values[i] = apply_sign(values[i], i);
    typename Group::Wide wide[Group::kParts];
    group.to_wide(values, i, wide);
    SK_UNROLL
    for (int part = 0; part < Group::kParts; ++part) sum = i || part ? sum + wide[part] : wide[0];
  }
  sums.value[0] += sum;
}

template <class Group>
SK_INLINE void load_products(const TraceArgs& args, int64_t probe, Group group,
                             typename Group::Value (&values)[Group::kCount]) {
  group.offset += probe * args.extent.batch_size * args.extent.sample_size;
  group.load(args.products, values);
}

// A step whose last two outputs, a and b, are reduced instead of stored.
template <int kOutputs, class Group, class Coefficient>
SK_INLINE void moments_group(const StepArgs& args, const Coefficient* coefficients,
                             const Group& group, Sums<typename Group::Wide, kMoments>& sums) {
  typename Group::Value outputs[kOutputs][Group::kCount] = {};
  add_operands(args, coefficients, group, outputs);
  if constexpr (kOutputs > kReducedOutputs) {
    SK_UNROLL
    for (int j = 0; j < kOutputs - kReducedOutputs; ++j) group.store(args.outputs[j], outputs[j]);
  }
  SK_UNROLL
  for (int i = 0; i < Group::kCount; ++i) {
    typename Group::Wide as[Group::kParts], bs[Group::kParts];
    group.to_wide(outputs[kOutputs - 2], i, as);
    group.to_wide(outputs[kOutputs - 1], i, bs);
    SK_UNROLL
    for (int part = 0; part < Group::kParts; ++part) {
      const auto a = as[part];
      const auto b = bs[part];
      sums += {{a, b, a * a, a * b, b * b}};
    }
  }
}

SK_INLINE void write_result(const TraceArgs& args, int64_t sample, const Sums<double, 1>& sums) {
  const double weight = args.weights ? args.weights[sample * args.weight_stride] : args.weight;
  const double mean = weight * (sums.value[0] / double(args.probes));
  args.total[sample] = args.accumulate ? args.total[sample] + mean : mean;
}

SK_INLINE void write_result(const MomentArgs& args, int64_t sample,
                            const Sums<double, kMoments>& sums) {
  SK_UNROLL
  for (int i = 0; i < kMoments; ++i)
    args.moments[i * args.extent.batch_size + sample] = sums.value[i];
}

template <class Args>
using SumsOf = Sums<double, Args::kSums>;

template <class Args>
SK_INLINE SumsOf<Args>* get_chunk_sums(const Args& args, int64_t sample, int64_t chunk_count) {
  return reinterpret_cast<SumsOf<Args>*>(args.scratch) + sample * chunk_count;
}

// Writes the result if the sample has one chunk. Otherwise the back end adds the chunks' sums
// later.
template <class Args>
SK_INLINE void write_chunk_sums(const Args& args, int64_t sample, int64_t chunk,
                                int64_t chunk_count, const SumsOf<Args>& sums) {
  if (chunk_count == 1) return write_result(args, sample, sums);
  get_chunk_sums(args, sample, chunk_count)[chunk] = sums;
}

}  // namespace
}  // namespace sdekern
