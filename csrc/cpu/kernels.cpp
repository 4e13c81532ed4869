// The CPU kernels. The build compiles this file once for each instruction set.
#include "../shared/sums.h"
#include "tile_random.h"

#define SK_LAMBDA __attribute__((always_inline))

namespace sdekern {
namespace {

// The number of registers per operand that leaves enough for the sums.
constexpr int get_unit_count(int outputs) {
  const int registers = SK_REGISTER_BYTES == 64 ? 32 : 16;
  return (outputs + 3) * 4 <= registers ? 4 : 2;
}

template <class Real>
SK_INLINE void round_coefficients(const StepArgs& args, const double* __restrict from,
                                  Real* __restrict to) {
  for (int i = 0; i < args.coefficient_count; ++i) to[i] = Real(from[i]);
}

template <class Real, int kOutputs>
__attribute__((noinline)) void step_range(const StepArgs& __restrict args,
                                          const Real* __restrict coefficients, int64_t offset,
                                          int64_t count, const uint32_t* noise) {
  for_each_group<Real, get_unit_count(kOutputs)>(count, [&](auto group) SK_LAMBDA {
    step_group<kOutputs>(args, coefficients, decltype(group){offset + group.offset},
                         [&](auto& values)
                             SK_LAMBDA { group.template load_as<DType::f32>(noise, values); });
  });
}

void step(const StepArgs& args, const double* shared_coefficients, int64_t begin, int64_t end) {
  dispatch_step_variant(args, [&](auto variant) {
    using Real = typename decltype(variant)::Real;
    constexpr auto run = step_range<Real, decltype(variant)::kOutputs>;
    Real coefficients[kMaxCoefficients];
    round_coefficients(args, args.table ? args.table : shared_coefficients, coefficients);

    const Tiling tiling(args.extent);
    TileRandom random;
    if (!args.noisy && !args.table_stride) {
      const Tile last = tiling[end - 1];
      const int64_t offset = tiling[begin].offset;
      return run(args, coefficients, offset, last.offset + last.samples * last.elements - offset,
                 nullptr);
    }
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiling[index];
      if (args.noisy) {
        random.draw<Distribution::normal>(
            args.key, tile, args.key.stream, !args.table_stride,
            [&](int64_t sample) { return get_noise_step(args, sample); });
      }
      if (!args.table_stride) {
        run(args, coefficients, tile.offset, tile.samples * tile.elements, random.words);
        continue;
      }
      for (int64_t i = 0; i < tile.samples; ++i) {
        round_coefficients(args, args.table + (tile.sample + i) * args.table_stride, coefficients);
        const int64_t offset = i * tile.elements;
        run(args, coefficients, tile.offset + offset, tile.elements, random.words + offset);
      }
    }
  });
}

template <Distribution kDistribution>
void fill_tiles(const FillArgs& __restrict args, int64_t begin, int64_t end) {
  const Tiling tiling(args.extent);
  const int64_t tiles = tiling.size();
  TileRandom random;
  for (int64_t index = begin; index < end; ++index) {
    const int64_t probe = index / tiles;
    const Tile tile = tiling[index % tiles];
    random.draw_probe<kDistribution>(args, tile, probe);
    constexpr bool kSigns = kDistribution == Distribution::signs;
    const int64_t range_count = kSigns ? tile.samples : 1;
    const int64_t count = kSigns ? tile.elements : tile.samples * tile.elements;
    for (int64_t range = 0; range < range_count; ++range) {
      const int64_t offset =
          probe * args.extent.batch_size * args.extent.sample_size + tile.offset + range * count;
      const uint32_t* signs = random.get_signs(range);
      for_each_group<float, 2>(count, [&](auto group) SK_LAMBDA {
        using G = decltype(group);
        typename G::Value values[G::kCount];
        if constexpr (kSigns) {
          SK_UNROLL
          for (int i = 0; i < G::kCount; ++i)
            values[i] =
                apply_signs(G::splat(1), signs, group.offset + i * kWidth, typename G::Unit{});
        } else {
          group.template load_as<DType::f32>(random.words, values);
        }
        G{offset + group.offset}.store(args.target, values);
      });
    }
  }
}

void fill(const FillArgs& args, int64_t begin, int64_t end) {
  switch (args.distribution) {
    case Distribution::normal: return fill_tiles<Distribution::normal>(args, begin, end);
    case Distribution::uniform: return fill_tiles<Distribution::uniform>(args, begin, end);
    case Distribution::signs: return fill_tiles<Distribution::signs>(args, begin, end);
  }
}

// `visit(group, sums)` is called on each group of `count` consecutive elements.
template <class Real, int kUnits, int kSums, class Visit>
SK_INLINE Sums<double, kSums> sum_range(int64_t count, Visit visit) {
  Sums<Doubles, kSums> lanes{};
  Sums<double, kSums> total{};
  for_each_group<Real, kUnits>(count, [&](auto group) SK_LAMBDA {
    if constexpr (decltype(group)::Unit::kLanes == 1) {
      visit(group, total);
    } else {
      visit(group, lanes);
    }
  });
  if (count < Register<Real>::kLanes) return total;
  SK_UNROLL
  for (int i = 0; i < kSums; ++i) {
    const Doubles sums = lanes.value[i];
    SK_UNROLL
    for (int lane = 0; lane < Register<double>::kLanes; ++lane) total.value[i] += sums[lane];
  }
  return total;
}

// Adds one probe to the trace. The tile's `terms` stay in the cache between probes.
template <class Group, class ApplySign>
SK_INLINE void trace_group(const TraceArgs& args, int64_t probe, const Group& group,
                           ApplySign apply_sign, Sums<typename Group::Wide, 1>& sums) {
  typename Group::Value values[Group::kCount], previous[Group::kCount];
  load_products(args, probe, group, values);
  add_signed(group, values, apply_sign, sums);
  if (!args.terms.data) return;
  if (args.accumulate || probe) {
    group.load(args.terms, previous);
    SK_UNROLL
    for (int i = 0; i < Group::kCount; ++i) values[i] += previous[i];
  }
  group.store(args.terms, values);
}

template <class Real>
void trace_tiles(const TraceArgs& __restrict args, int64_t begin, int64_t end) {
  const Tiling tiling(args.extent);
  TileRandom random;
  Sums<double, 1> sample_sums[kTileElements / kNumbersPerBlock];
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiling[index];
    for (int64_t i = 0; i < tile.samples; ++i) sample_sums[i] = {};
    for (int64_t probe = 0; probe < args.probes; ++probe) {
      random.draw_probe<Distribution::signs>(args, tile, probe);
      for (int64_t i = 0; i < tile.samples; ++i) {
        const uint32_t* signs = random.get_signs(i);
        const int64_t offset = tile.offset + i * tile.elements;
        sample_sums[i] +=
            sum_range<Real, 4, 1>(tile.elements, [&](auto group, auto& sums) SK_LAMBDA {
              using G = decltype(group);
              const auto apply_sign = [&](typename G::Value value, int unit) SK_LAMBDA {
                return apply_signs(value, signs, group.offset + unit * G::Unit::kLanes,
                                   typename G::Unit{});
              };
              trace_group(args, probe, G{offset + group.offset}, apply_sign, sums);
            });
      }
    }
    for (int64_t i = 0; i < tile.samples; ++i)
      write_chunk_sums(args, tile.sample + i, tile.element / kTileElements, tiling.chunk_count,
                       sample_sums[i]);
  }
}

void trace(const TraceArgs& args, int64_t begin, int64_t end) {
  (args.products.dtype == DType::f64 ? trace_tiles<double> : trace_tiles<float>)(args, begin, end);
}

template <class Real, int kOutputs>
void moments_tiles(const MomentArgs& __restrict args, int64_t begin, int64_t end) {
  const Tiling tiling(args.extent);
  Real coefficients[kMaxCoefficients];
  round_coefficients(args, args.table, coefficients);
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiling[index];
    for (int64_t i = 0; i < tile.samples; ++i) {
      const int64_t sample = tile.sample + i;
      const int64_t offset = tile.offset + i * tile.elements;
      if (args.table_stride)
        round_coefficients(args, args.table + sample * args.table_stride, coefficients);
      const auto add = [&](auto group, auto& sums) SK_LAMBDA {
        moments_group<kOutputs>(args, coefficients, decltype(group){offset + group.offset}, sums);
      };
      write_chunk_sums(args, sample, tile.element / kTileElements, tiling.chunk_count,
                       sum_range<Real, 2, kMoments>(tile.elements, add));
    }
  }
}

void moments(const MomentArgs& args, int64_t begin, int64_t end) {
  dispatch_step_variant<kReducedOutputs>(args, [&](auto variant) {
    using Variant = decltype(variant);
    moments_tiles<typename Variant::Real, Variant::kOutputs>(args, begin, end);
  });
}

}  // namespace

#if defined(SK_ISA_AVX512)
const CpuKernels avx512_kernels = {"avx512", step, fill, trace, moments};
#elif defined(SK_ISA_AVX2)
const CpuKernels avx2_kernels = {"avx2", step, fill, trace, moments};
#else
const CpuKernels baseline_kernels = {"baseline", step, fill, trace, moments};
#endif

}  // namespace sdekern
