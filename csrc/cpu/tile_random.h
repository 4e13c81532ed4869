// The random numbers of one tile, one Philox block in each SIMD lane.
#pragma once

#include "../shared/random.h"
#include "memory.h"
#include "tiles.h"

namespace sdekern {
namespace {

// Two registers of blocks at a time hide the latency of Philox's chain of multiplications.
constexpr int kBlocksPerIteration = 2 * kWidth;

struct TileRandom {
  // Numbers: float32, one for each element of the tile, with no gaps.
  // Signs: one bit for each element; each sample starts a new block.
  alignas(64) uint32_t words[kTileElements + 4 * kBlocksPerIteration];
  int64_t blocks;  // of each sample

  template <Distribution kDistribution, class GetStep>
  SK_INLINE void draw(const NoiseKey& key, const Tile& tile, uint32_t stream, bool shared_step,
                      GetStep get_step) {
    constexpr int kPerBlock =
        kDistribution == Distribution::signs ? kSignsPerBlock : kNumbersPerBlock;
    blocks = (tile.elements + kPerBlock - 1) / kPerBlock;
    const auto get_counter = [&](int64_t i) {
      const int64_t sample = tile.sample + i;
      return make_counter(key, sample, get_step(sample), stream, tile.element / kPerBlock);
    };
    if (tile.samples == 1 || blocks >= kWidth) {
      // Words written past the end of a sample are overwritten by the next one.
      const int64_t stride = kDistribution == Distribution::signs ? 4 * blocks : tile.elements;
      for (int64_t i = 0; i < tile.samples; ++i)
        draw_along_sample<kDistribution>(get_counter(i), words + i * stride);
      return;
    }
    const Counter<uint32_t> first = get_counter(0);
    const bool ids_carry = first.word[2] + uint32_t(tile.samples) < first.word[2];
    if (!shared_step || key.ids || key.seed_stride || ids_carry) {
      draw_across_gathered<kDistribution>(tile.samples, get_counter);
    } else if (kDistribution == Distribution::normal && tile.elements <= 2) {
      draw_across_consecutive<kDistribution, 2>(first, tile.samples);
    } else {
      draw_across_consecutive<kDistribution, 4>(first, tile.samples);
    }
    if (kDistribution != Distribution::signs && tile.elements % 4) remove_padding(tile);
  }

  template <Distribution kDistribution>
  SK_INLINE void draw_probe(const ProbeArgs& args, const Tile& tile, int64_t probe) {
    draw<kDistribution>(args.key, tile, args.key.stream + uint32_t(probe), true,
                        [&](int64_t) { return args.key.step; });
    if (kDistribution != Distribution::signs || !args.sign_mask) return;
    for (int64_t i = 0; i < tile.samples; ++i)
      for (int64_t word = 0; 32 * word < tile.elements; ++word)
        words[4 * blocks * i + word] ^= args.sign_mask[tile.element / 32 + word];
  }

  const uint32_t* get_signs(int64_t sample_in_tile) const {
    return words + 4 * blocks * sample_in_tile;
  }

 private:
  // Blocks are assigned to lanes so that the zips of `emit` produce element order.
  static constexpr int get_block_index(int lane) { return lane % 4 * (kWidth / 4) + lane / 4; }
  static constexpr int get_lane_index(int block) {
    return block % (kWidth / 4) * 4 + block / (kWidth / 4);
  }

  static SK_INLINE Counter<Words> broadcast_counter(const Counter<uint32_t>& counter) {
    Counter<Words> lanes;
    for (int i = 0; i < 4; ++i) lanes.word[i] = Words{} + counter.word[i];
    for (int i = 0; i < 2; ++i) lanes.key[i] = Words{} + counter.key[i];
    return lanes;
  }

  // Only the first kNumbers of each block are converted to numbers.
  template <Distribution kDistribution, int kNumbers = 4>
  static SK_INLINE void emit(Counter<Words>& counter, uint32_t* to) {
    using M = VectorMath;
    Words(&w)[4] = counter.word;
    if constexpr (kDistribution != Distribution::signs) {
      Floats numbers[kNumbers];
      convert_to_numbers<M>(kDistribution, w, numbers);
      SK_UNROLL
      for (int i = 0; i < kNumbers; ++i) w[i] = M::to_bits(numbers[i]);
    }
    const Words a = M::zip_low(w[0], w[2]);
    const Words b = M::zip_low(w[1], w[3]);
    const Words c = M::zip_high(w[0], w[2]);
    const Words d = M::zip_high(w[1], w[3]);
    write(to, 0, M::zip_low(a, b));
    write(to + kWidth, 0, M::zip_high(a, b));
    write(to + 2 * kWidth, 0, M::zip_low(c, d));
    write(to + 3 * kWidth, 0, M::zip_high(c, d));
  }

  template <Distribution kDistribution>
  __attribute__((noinline)) void draw_along_sample(Counter<uint32_t> first, uint32_t* to) const {
    Counter<Words> next = broadcast_counter(first);
    Words order{};
    SK_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) order[lane] = get_block_index(lane);
    next.word[0] += order;

    int64_t remaining = blocks;
    for (; remaining > kWidth; remaining -= kBlocksPerIteration, to += 4 * kBlocksPerIteration) {
      Counter<Words> pair[2] = {next, next};
      pair[1].word[0] += uint32_t(kWidth);
      next.word[0] += uint32_t(kBlocksPerIteration);
      philox<VectorMath>(pair);
      emit<kDistribution>(pair[0], to);
      emit<kDistribution>(pair[1], to + 4 * kWidth);
    }
    if (remaining > 0) draw_register<kDistribution>(next, to);
  }

  template <Distribution kDistribution>
  static SK_INLINE void draw_register(const Counter<Words>& counter, uint32_t* to) {
    Counter<Words> single[1] = {counter};
    philox<VectorMath>(single);
    emit<kDistribution>(single[0], to);
  }

  // Short samples would leave most lanes idle, so lanes run across them. With one seed and step
  // and consecutive ids, the counters can be incremented instead of gathered.
  template <Distribution kDistribution, int kNumbers>
  __attribute__((noinline)) void draw_across_consecutive(Counter<uint32_t> first, int64_t samples) {
    const uint32_t per_sample = uint32_t(blocks);
    const uint32_t carry = kWidth / per_sample;
    const uint32_t rest = kWidth % per_sample;
    Counter<Words> next = broadcast_counter(first);
    for (uint32_t lane = 0; lane < kWidth; ++lane) {
      next.word[0][lane] = get_block_index(lane) % per_sample;
      next.word[2][lane] += get_block_index(lane) / per_sample;
    }
    const auto next_counter = [&]() __attribute__((always_inline)) {
      const Counter<Words> current = next;
      const Words wrapped = Words(next.word[0] + rest >= per_sample);
      next.word[0] += rest - (wrapped & per_sample);
      next.word[2] += carry - wrapped;
      return current;
    };
    for (int64_t block = 0; block < samples * blocks; block += kBlocksPerIteration) {
      Counter<Words> pair[2] = {next_counter(), next_counter()};
      philox<VectorMath>(pair);
      emit<kDistribution, kNumbers>(pair[0], words + 4 * block);
      emit<kDistribution, kNumbers>(pair[1], words + 4 * (block + kWidth));
    }
  }

  template <Distribution kDistribution, class GetCounter>
  SK_INLINE void draw_across_gathered(int64_t samples, GetCounter get_counter) {
    uint32_t lanes[6][kWidth] = {};
    uint32_t* to = words;
    int filled = 0;
    for (int64_t i = 0; i < samples; ++i) {
      const Counter<uint32_t> first = get_counter(i);
      for (int64_t block = 0; block < blocks; ++block) {
        const int lane = get_lane_index(filled);
        lanes[0][lane] = first.word[0] + uint32_t(block);
        for (int j = 1; j < 4; ++j) lanes[j][lane] = first.word[j];
        for (int j = 0; j < 2; ++j) lanes[4 + j][lane] = first.key[j];
        if (++filled == kWidth || (i + 1 == samples && block + 1 == blocks)) {
          draw_register<kDistribution>(bit_cast<Counter<Words>>(lanes), to);
          to += 4 * kWidth;
          filled = 0;
        }
      }
    }
  }

  // Moves complete blocks. Excess words overwrite only words that have already been moved.
  void remove_padding(Tile tile) {
    using Block = Vector<uint32_t, 4>;
    const int64_t padded = 4 * blocks;
    for (int64_t i = 1; i < tile.samples; ++i)
      for (int64_t e = 0; e < tile.elements; e += 4)
        write(words + i * tile.elements + e, 0, read<Block>(words + i * padded + e, 0));
  }
};

// Negates the values whose bits, starting at bit `offset` of `signs`, are set.
template <class Real>
SK_INLINE Real apply_signs(Real value, const uint32_t* signs, int64_t offset, Scalar<Real>) {
  return value * Real(1 - 2 * int(signs[offset / 32] >> offset % 32 & 1u));
}

template <class Real>
SK_INLINE Vector<Real> apply_signs(Vector<Real> value, const uint32_t* signs, int64_t offset,
                                   Register<Real>) {
  decltype(value < value) bit{};
  SK_UNROLL
  for (int lane = 0; lane < Register<Real>::kLanes; ++lane) bit[lane] = 1 << lane;
  return (bit & int32_t(signs[offset / 32] >> offset % 32)) != 0 ? -value : value;
}

}  // namespace
}  // namespace sdekern
