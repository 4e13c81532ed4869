// The consecutive elements that a CUDA thread loads or stores with one instruction.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>

#include "../shared/launch.h"

namespace sdekern {
namespace {

// The lane operations that shared/random.h requires.
struct ScalarMath {
  using Float = float;
  using Word = uint32_t;

  static SK_INLINE Float splat(float value) { return value; }
  static SK_INLINE Float fma(Float a, Float b, Float c) { return fmaf(a, b, c); }
  static SK_INLINE Float sqrt(Float value) { return sqrtf(value); }
  static SK_INLINE Float from_signed(Word word) { return float(int32_t(word)); }
  static SK_INLINE Float from_bits(Word word) {
    Float value;
    memcpy(&value, &word, sizeof value);
    return value;
  }
  static SK_INLINE Word to_bits(Float value) {
    Word word;
    memcpy(&word, &value, sizeof word);
    return word;
  }
  static SK_INLINE void multiply_wide(Word a, uint32_t factor, Word& high, Word& low) {
    const uint64_t product = uint64_t(a) * factor;
    high = Word(product >> 32);
    low = Word(product);
  }
};

// The Group of shared/step.h and sums.h.
template <class Real, int kWidth>
struct Vec {
  using Value = Real;
  using Wide = double;
  static constexpr int kCount = kWidth;
  static constexpr int kParts = 1;
  int64_t offset;
  int count;  // less than kWidth at the end of a sample

  template <class Coefficient>
  static SK_INLINE Value splat(Coefficient value) {
    return Value(value);
  }
  static SK_INLINE float fma(float a, float b, float c) { return fmaf(a, b, c); }
  static SK_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }

  SK_INLINE void to_wide(const Value (&values)[kWidth], int i, double (&wide)[1]) const {
    wide[0] = i < count ? values[i] : 0;
  }

  SK_INLINE void load(Operand from, Value (&values)[kWidth]) const {
    if (from.dtype == DType::f32) return load_as<float, float>(from.data, values);
    if (from.dtype == DType::bf16) return load_as<__nv_bfloat16, float>(from.data, values);
    if (from.dtype == DType::f16) return load_as<__half, float>(from.data, values);
    load_as<double, double>(from.data, values);
  }

  SK_INLINE void store(Operand to, const Value (&values)[kWidth]) const {
    if (to.dtype == DType::f32) return store_as<float, float>(to.data, values);
    if (to.dtype == DType::bf16) return store_as<__nv_bfloat16, float>(to.data, values);
    if (to.dtype == DType::f16) return store_as<__half, float>(to.data, values);
    store_as<double, double>(to.data, values);
  }

 private:
  template <class Stored>
  struct alignas(sizeof(Stored) * kWidth < 16 ? 8 : 16) Packed {
    Stored element[kWidth];
  };

  template <class Stored>
  SK_INLINE bool is_aligned_and_full(const Stored* address) const {
    return count == kWidth && reinterpret_cast<uintptr_t>(address) % alignof(Packed<Stored>) == 0;
  }

  template <class Stored, class Via>
  SK_INLINE void load_as(const void* data, Value (&values)[kWidth]) const {
    const Stored* address = static_cast<const Stored*>(data) + offset;
    if (is_aligned_and_full(address)) {
      const Packed<Stored> packed = *reinterpret_cast<const Packed<Stored>*>(address);
      SK_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = Value(Via(packed.element[i]));
    } else {
      SK_UNROLL
      for (int i = 0; i < kWidth; ++i) values[i] = i < count ? Value(Via(address[i])) : Value(0);
    }
  }

  template <class Stored, class Via>
  SK_INLINE void store_as(void* data, const Value (&values)[kWidth]) const {
    Stored* address = static_cast<Stored*>(data) + offset;
    Packed<Stored> packed;
    SK_UNROLL
    for (int i = 0; i < kWidth; ++i) packed.element[i] = Stored(Via(values[i]));
    if (is_aligned_and_full(address)) {
      *reinterpret_cast<Packed<Stored>*>(address) = packed;
    } else {
      SK_UNROLL
      for (int i = 0; i < kWidth; ++i)
        if (i < count) address[i] = packed.element[i];
    }
  }
};

// The vector that starts at `element` of `sample`.
template <class Real, int kWidth>
SK_INLINE Vec<Real, kWidth> make_vec(Extent extent, int64_t sample, int64_t element) {
  const int64_t remaining = extent.sample_size - element;
  return {sample * extent.sample_size + element, remaining < kWidth ? int(remaining) : kWidth};
}

}  // namespace
}  // namespace sdekern
