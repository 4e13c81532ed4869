// Philox4x32-10 and the maps from its words to numbers. docs/file-formats.md has the layout.
//
// `M` supplies lane types (Float, Word) and the few operations that have no C++ operator, so
// that the same code serves CUDA threads and SIMD registers.
#pragma once

#include "launch.h"

namespace sdekern {
// Internal linkage: this header is compiled once for each instruction set.
namespace {

constexpr int kNumbersPerBlock = 4;
constexpr int kSignsPerBlock = 128;

template <class Word>
struct Counter {
  Word word[4];
  Word key[2];
};

SK_INLINE Counter<uint32_t> make_counter(const NoiseKey& key, int64_t sample, uint32_t step,
                                         uint32_t stream, int64_t block) {
  const uint64_t seed = key.seeds ? uint64_t(key.seeds[sample * key.seed_stride]) : key.seed;
  const uint64_t id = uint64_t(key.ids ? key.ids[sample] : key.first_id + sample);
  return {{uint32_t(block), step, uint32_t(id), uint32_t(id >> 32) << 16 | stream},
          {uint32_t(seed), uint32_t(seed >> 32)}};
}

// Converts counters to random words, in place. Rounds of independent counters are interleaved.
template <class M, int kCounters>
SK_INLINE void philox(Counter<typename M::Word> (&counters)[kCounters]) {
  SK_UNROLL
  for (int round = 0; round < 10; ++round) {
    SK_UNROLL
    for (int i = 0; i < kCounters; ++i) {
      auto& c = counters[i];
      typename M::Word high0, low0, high1, low1;
      M::multiply_wide(c.word[0], 0xD2511F53u, high0, low0);
      M::multiply_wide(c.word[2], 0xCD9E8D57u, high1, low1);
      c.word[0] = high1 ^ c.word[1] ^ c.key[0];
      c.word[1] = low1;
      c.word[2] = high0 ^ c.word[3] ^ c.key[1];
      c.word[3] = low0;
      c.key[0] += 0x9E3779B9u;
      c.key[1] += 0xBB67AE85u;
    }
  }
}

template <class M>
SK_INLINE typename M::Float uniform(typename M::Word word) {
  return M::from_signed(word >> 8) * 0x1p-24f;
}

template <class M, class... Rest>
SK_INLINE typename M::Float horner([[maybe_unused]] typename M::Float x, float first,
                                   Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return M::splat(first);
  } else {
    return M::fma(horner<M>(x, rest...), x, M::splat(first));
  }
}

// log(u) = e log 2 + 2 atanh((m - 1)/(m + 1)), with u = m 2^e and m within a factor sqrt(2) of 1.
template <class M>
SK_INLINE typename M::Float compute_log(typename M::Float u) {
  constexpr uint32_t root_half = 0x3F3504F3u;
  constexpr uint32_t one = 0x3F800000u;
  const auto shifted = M::to_bits(u) + (one - root_half);
  const auto exponent = M::from_signed((shifted >> 23) - 127u);
  const auto mantissa = M::from_bits((shifted & 0x007FFFFFu) + root_half);
  const auto s = (mantissa - 1.0f) / (mantissa + 1.0f);
  const auto series = horner<M>(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return M::fma(exponent, M::splat(0.69314718056f), s * series);
}

// The angle is 2 pi angle_word / 2^32, reduced exactly to the nearest quarter turn.
template <class M>
SK_INLINE void box_muller(typename M::Float u, typename M::Word angle_word,
                          typename M::Float& first, typename M::Float& second) {
  const auto radius = M::sqrt(compute_log<M>(u) * -2.0f);

  const auto quarter = (angle_word + 0x20000000u) & 0xC0000000u;
  const auto r = M::from_signed(angle_word - quarter) * (6.28318530718f * 0x1p-32f);
  const auto square = r * r;
  const auto sine =
      M::to_bits(r * horner<M>(square, 1.0f, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880));
  const auto cosine =
      M::to_bits(horner<M>(square, 1.0f, -1.0f / 2, 1.0f / 24, -1.0f / 720, 1.0f / 40320));

  const auto swap = (sine ^ cosine) & (0u - ((quarter >> 30) & 1u));
  first = radius * M::from_bits(cosine ^ swap ^ ((quarter + 0x40000000u) & 0x80000000u));
  second = radius * M::from_bits(sine ^ swap ^ (quarter & 0x80000000u));
}

// Computes the first 2 or all 4 numbers of a block.
template <class M, int kCount>
SK_INLINE void convert_to_numbers(Distribution distribution, const typename M::Word (&word)[4],
                                  typename M::Float (&number)[kCount]) {
  if (distribution == Distribution::normal) {
    SK_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const auto u = (M::from_signed(word[i] >> 1) + 0.5f) * 0x1p-31f;
      box_muller<M>(u, word[i + 1], number[i], number[i + 1]);
    }
  } else {
    SK_UNROLL
    for (int i = 0; i < kCount; ++i) number[i] = uniform<M>(word[i]);
  }
}

}  // namespace
}  // namespace sdekern
