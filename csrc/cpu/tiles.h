// How work is split into tiles, and the table of kernels that each instruction set provides.
#pragma once

#include "../shared/launch.h"

namespace sdekern {

constexpr int64_t kTileElements = 2048;  // a tile's noise stays in the L1 cache

// Consecutive elements: one chunk of a long sample, or several complete short samples.
struct Tile {
  int64_t sample, samples;
  int64_t element, elements;  // within each sample
  int64_t offset;             // of the first element, in the tensor
};

namespace {

// Tiles depend only on the sample size, so sums do not change with the batch or the thread count.
struct Tiling {
  Extent extent;
  int64_t chunk_count, samples_per_tile;

  explicit Tiling(Extent full) : extent(full) {
    const int64_t padded = (extent.sample_size + 3) / 4 * 4;  // to complete Philox blocks
    chunk_count = (extent.sample_size + kTileElements - 1) / kTileElements;
    samples_per_tile = chunk_count > 1 ? 1 : kTileElements / padded;
  }

  int64_t size() const {
    return (extent.batch_size + samples_per_tile - 1) / samples_per_tile * chunk_count;
  }

  Tile operator[](int64_t index) const {
    const int64_t sample = index / chunk_count * samples_per_tile;
    const int64_t element = index % chunk_count * kTileElements;
    const int64_t samples = extent.batch_size - sample;
    const int64_t elements = extent.sample_size - element;
    return {sample, samples < samples_per_tile ? samples : samples_per_tile, element,
            elements < kTileElements ? elements : kTileElements,
            sample * extent.sample_size + element};
  }
};

}  // namespace

// Each handles tiles [begin, end).
struct CpuKernels {
  const char* name;
  void (*step)(const StepArgs&, const double* coefficients, int64_t begin, int64_t end);
  void (*fill)(const FillArgs&, int64_t begin, int64_t end);
  void (*trace)(const TraceArgs&, int64_t begin, int64_t end);
  void (*moments)(const MomentArgs&, int64_t begin, int64_t end);
};

extern const CpuKernels baseline_kernels, avx2_kernels, avx512_kernels;

}  // namespace sdekern
