// How the threads of a block divide their work and cooperate, in a form that the host can also run.
#pragma once

#include "../shared/launch.h"

namespace sdekern {
namespace {

constexpr int kBlockThreads = 256;
// Elements of a sample that one block reduces.
constexpr int64_t kChunkSize = 8192;

// Calls `body(thread)` for every thread of the block.
template <class Body>
SK_INLINE void for_each_thread(Body body) {
#ifdef __CUDA_ARCH__
  body(int(threadIdx.x));
#else
  for (int thread = 0; thread < kBlockThreads; ++thread) body(thread);
#endif
}

// Call it between two `for_each_thread` that exchange data through shared memory.
SK_INLINE void synchronize_block() {
#ifdef __CUDA_ARCH__
  __syncthreads();
#endif
}

SK_INLINE int64_t divide_up(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

struct SplitIndex {
  int64_t outer;
  int64_t inner;
};

SK_INLINE SplitIndex split_index(int64_t index, int64_t inner_size) {
  if (index < inner_size) return {0, index};
  // A 64-bit division costs several times as much as a 32-bit one.
  const int64_t outer = index >> 32 ? index / inner_size : uint32_t(index) / uint32_t(inner_size);
  return {outer, index - outer * inner_size};
}

// A thread's position in a Tiling.
struct Position {
  int64_t sample;
  int64_t chunk;
  int64_t first_element;  // of the chunk, within the sample
  int element_count;      // of the chunk; 0 for a thread past the end of the batch
  int rank;               // within the thread group
};

// Assigns each chunk of each sample to a thread group: a power of two of threads in one block.
struct Tiling {
  Extent extent;
  int64_t chunk_size;
  int64_t chunk_count;  // per sample
  int log_group_size = 0;

  // `width` is the number of elements that a thread processes at a time.
  Tiling(Extent full, int width, int64_t max_chunk_size = kChunkSize)
      : extent(full),
        chunk_size(max_chunk_size),
        chunk_count(divide_up(full.sample_size, chunk_size)) {
    while (group_size() < kBlockThreads && group_size() * width < extent.sample_size)
      ++log_group_size;
  }

  SK_INLINE int group_size() const { return 1 << log_group_size; }

  int64_t count_threads() const { return extent.batch_size * chunk_count * group_size(); }

  SK_INLINE Position locate(int64_t block, int thread) const {
    const SplitIndex group =
        split_index((block * kBlockThreads + thread) >> log_group_size, chunk_count);
    const int64_t first_element = group.inner * chunk_size;
    const int64_t remaining =
        group.outer < extent.batch_size ? extent.sample_size - first_element : 0;
    const int element_count = int(remaining < chunk_size ? remaining : chunk_size);
    return {group.outer, group.inner, first_element, element_count, thread & (group_size() - 1)};
  }
};

// Adds up the `sums` of each thread group, and calls `write(position, total)` once per group.
// The tree is fixed and there are no atomics, so every run gives the same bits.
template <class Total, class Write>
SK_INLINE void reduce_groups(const Tiling& tiling, int64_t block, Total (&sums)[kBlockThreads],
                             Write write) {
  for (int distance = tiling.group_size() / 2; distance > 0; distance /= 2) {
    synchronize_block();
    for_each_thread([&](int thread) {
      if ((thread & (tiling.group_size() - 1)) < distance) sums[thread] += sums[thread + distance];
    });
  }
  for_each_thread([&](int thread) {
    const Position position = tiling.locate(block, thread);
    if (position.rank == 0 && position.element_count) write(position, sums[thread]);
  });
}

}  // namespace
}  // namespace sdekern
