// Loads and stores between the four tensor dtypes and float or double registers.
#pragma once

#include "simd.h"

namespace sdekern {
namespace {

// memcpy, because a view need not be aligned to anything.
template <class T>
SK_INLINE T read(const void* base, int64_t offset) {
  T value;
  __builtin_memcpy(&value, static_cast<const char*>(base) + offset, sizeof value);
  return value;
}

template <class T>
SK_INLINE void write(void* base, int64_t offset, const T& value) {
  __builtin_memcpy(static_cast<char*>(base) + offset, &value, sizeof value);
}

// Round to nearest even; a NaN must not carry into the exponent.
template <class Word, class Float>
SK_INLINE Word round_to_bfloat16(Float value) {
  const Word bits = bit_cast<Word>(value);
  return value == value ? (bits + 0x7FFFu + ((bits >> 16) & 1u)) >> 16 : Word{} + 0x7FC0u;
}

#if defined(__F16C__)
SK_INLINE float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
SK_INLINE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
SK_INLINE Floats from_half(Shorts bits) {
  return SK_X86(cvtph_ps)(bit_cast<Vector<long long, kWidth / 4>>(bits));
}
SK_INLINE Shorts to_half(Floats value) {
  return bit_cast<Shorts>(SK_X86(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
SK_INLINE float from_half(uint16_t bits) { return bit_cast<__fp16>(bits); }
SK_INLINE Floats from_half(Shorts bits) { return vcvt_f32_f16(bit_cast<float16x4_t>(bits)); }
SK_INLINE Shorts to_half(Floats value) { return bit_cast<Shorts>(vcvt_f16_f32(value)); }
SK_INLINE uint16_t to_half(float value) { return to_half(VectorMath::splat(value))[0]; }
#else
SK_INLINE float from_half(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFu;
  const float value = magnitude < 0x0400u   ? float(magnitude) * 0x1p-24f
                      : magnitude < 0x7C00u ? bit_cast<float>((magnitude << 13) + (112u << 23))
                                            : bit_cast<float>(magnitude << 13 | 0x7F800000u);
  return bits & 0x8000u ? -value : value;
}
SK_INLINE uint16_t to_half(float value) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000u;
  const float size = __builtin_fabsf(value);
  const uint32_t bits = bit_cast<uint32_t>(size);
  if (!(size < 65520.0f)) return uint16_t(sign | (size == size ? 0x7C00u : 0x7E00u));
  // Adding one half leaves a subnormal's bits, rounded, at the bottom of the mantissa.
  if (size < 0x1p-14f) return uint16_t(sign | (bit_cast<uint32_t>(size + 0.5f) & 0x7FFu));
  return uint16_t(sign | (bits - (112u << 23) + 0xFFFu + (bits >> 13 & 1u)) >> 13);
}
SK_INLINE Floats from_half(Shorts b) {
  return Floats{from_half(b[0]), from_half(b[1]), from_half(b[2]), from_half(b[3])};
}
SK_INLINE Shorts to_half(Floats v) {
  return Shorts{to_half(v[0]), to_half(v[1]), to_half(v[2]), to_half(v[3])};
}
#endif

// One element.
template <class Real>
struct Scalar {
  using Value = Real;
  using Wide = double;
  static constexpr int kLanes = 1;

  template <DType kType>
  static SK_INLINE Value load(const void* data, int64_t offset) {
    if constexpr (kType == DType::f32) return read<float>(data, offset * 4);
    if constexpr (kType == DType::f64) return Real(read<double>(data, offset * 8));
    if constexpr (kType == DType::f16) return from_half(read<uint16_t>(data, offset * 2));
    if constexpr (kType == DType::bf16)
      return bit_cast<float>(uint32_t(read<uint16_t>(data, offset * 2)) << 16);
  }

  template <DType kType>
  static SK_INLINE void store(void* data, int64_t offset, Value value) {
    if constexpr (kType == DType::f32) write(data, offset * 4, float(value));
    if constexpr (kType == DType::f64) write(data, offset * 8, double(value));
    if constexpr (kType == DType::f16) write(data, offset * 2, to_half(float(value)));
    if constexpr (kType == DType::bf16)
      write(data, offset * 2, uint16_t(round_to_bfloat16<uint32_t>(float(value))));
  }
};

// One register. Half precision with a float64 state is rare, and is converted per lane.
template <class Real>
struct Register {
  using Value = Vector<Real>;
  using Wide = Doubles;
  static constexpr int kLanes = sizeof(Value) / sizeof(Real);
  using AsFloats = Vector<float, kLanes>;
  using AsDoubles = Vector<double, kLanes>;

  template <DType kType>
  static SK_INLINE Value load(const void* data, int64_t offset) {
    if constexpr (kType == DType::f32) {
      return __builtin_convertvector(read<AsFloats>(data, offset * 4), Value);
    } else if constexpr (kType == DType::f64) {
      AsDoubles stored;
      __builtin_memcpy(&stored, static_cast<const char*>(data) + offset * 8, sizeof stored);
      return __builtin_convertvector(stored, Value);
    } else if constexpr (kLanes != kWidth) {
      Value value{};
      for (int i = 0; i < kLanes; ++i)
        value[i] = Scalar<Real>::template load<kType>(data, offset + i);
      return value;
    } else if constexpr (kType == DType::f16) {
      return from_half(read<Shorts>(data, offset * 2));
    } else {
      return Value(__builtin_convertvector(read<Shorts>(data, offset * 2), Words) << 16);
    }
  }

  template <DType kType>
  static SK_INLINE void store(void* data, int64_t offset, Value value) {
    if constexpr (kType == DType::f32) {
      write(data, offset * 4, __builtin_convertvector(value, AsFloats));
    } else if constexpr (kType == DType::f64) {
      write(data, offset * 8, __builtin_convertvector(value, AsDoubles));
    } else if constexpr (kLanes != kWidth) {
      for (int i = 0; i < kLanes; ++i)
        Scalar<Real>::template store<kType>(data, offset + i, value[i]);
    } else if constexpr (kType == DType::f16) {
      write(data, offset * 2, to_half(value));
    } else {
      write(data, offset * 2, __builtin_convertvector(round_to_bfloat16<Words>(value), Shorts));
    }
  }
};

// The Group of shared/step.h and sums.h: kUnits registers or scalars starting at `offset`.
// Several units share each branch on the dtype.
template <template <class> class UnitOf, class Real, int kUnits>
struct Group {
  using Unit = UnitOf<Real>;
  using Value = typename Unit::Value;
  using Wide = typename Unit::Wide;
  static constexpr int kCount = kUnits;
  static constexpr int kParts = Unit::kLanes * sizeof(double) / sizeof(Wide);  // of a wide Value
  static constexpr int kElements = kUnits * Unit::kLanes;
  int64_t offset;

  static SK_INLINE Value splat(Real value) { return value - Value{}; }
  static SK_INLINE Value fma(Value a, Value b, Value c) { return multiply_add(a, b, c); }
  static SK_INLINE void to_wide(const Value (&values)[kCount], int i, Wide (&wide)[kParts]) {
    widen(values[i], wide);
  }

  template <DType kType>
  SK_INLINE void load_as(const void* data, Value (&values)[kCount]) const {
    SK_UNROLL
    for (int i = 0; i < kCount; ++i)
      values[i] = Unit::template load<kType>(data, offset + i * Unit::kLanes);
  }

  template <DType kType>
  SK_INLINE void store_as(void* data, const Value (&values)[kCount]) const {
    SK_UNROLL
    for (int i = 0; i < kCount; ++i)
      Unit::template store<kType>(data, offset + i * Unit::kLanes, values[i]);
  }

  SK_INLINE void load(Operand from, Value (&values)[kCount]) const {
    if (__builtin_expect(from.dtype == DType::f32, 1))
      return load_as<DType::f32>(from.data, values);
    if (from.dtype == DType::bf16) return load_as<DType::bf16>(from.data, values);
    if (from.dtype == DType::f16) return load_as<DType::f16>(from.data, values);
    load_as<DType::f64>(from.data, values);
  }

  SK_INLINE void store(Operand to, const Value (&values)[kCount]) const {
    if (__builtin_expect(to.dtype == DType::f32, 1)) return store_as<DType::f32>(to.data, values);
    if (to.dtype == DType::bf16) return store_as<DType::bf16>(to.data, values);
    if (to.dtype == DType::f16) return store_as<DType::f16>(to.data, values);
    store_as<DType::f64>(to.data, values);
  }
};

// Covers [0, count) with the widest groups that fit; `visit` is called on each group.
template <class Real, int kUnits, class Visit>
SK_INLINE void for_each_group(int64_t count, Visit visit) {
  using Wide = Group<Register, Real, kUnits>;
  using Single = Group<Register, Real, 1>;
  int64_t offset = 0;
  if constexpr (kUnits > 1) {
    for (; offset + Wide::kElements <= count; offset += Wide::kElements) visit(Wide{offset});
  }
  for (; offset + Single::kElements <= count; offset += Single::kElements) visit(Single{offset});
  for (; offset < count; ++offset) visit(Group<Scalar, Real, 1>{offset});
}

}  // namespace
}  // namespace sdekern
