// The widest registers that this translation unit was compiled for.
//
// Arithmetic operators come from the GCC and Clang vector extensions; intrinsics provide the rest.
#pragma once

#if defined(__x86_64__)
// GCC 12 warns of the registers that its own AVX-512 intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "The cpu back end needs x86-64 or 64-bit Arm."
#endif

#include "../shared/launch.h"

#if defined(__AVX512F__)
#define SK_REGISTER_BYTES 64
#define SK_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define SK_REGISTER_BYTES 32
#define SK_X86(name) _mm256_##name
#else
#define SK_REGISTER_BYTES 16
#define SK_X86(name) _mm_##name
#endif

namespace sdekern {
namespace {

template <class T, int kLanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kLanes)));
};
template <class T, int kLanes = SK_REGISTER_BYTES / sizeof(T)>
using Vector = typename VectorOf<T, kLanes>::type;

constexpr int kWidth = SK_REGISTER_BYTES / 4;
using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<uint32_t>;
using Shorts = Vector<uint16_t, kWidth>;

template <class To, class From>
SK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Scalar tails must round as the registers do, so both fuse or neither does.
#if defined(__FMA__) || defined(__aarch64__)
SK_INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
SK_INLINE double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
#ifdef __aarch64__
SK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
SK_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
#else
SK_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return SK_X86(fmadd_ps)(a, b, c); }
SK_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return SK_X86(fmadd_pd)(a, b, c);
}
#endif
#else
template <class T>
SK_INLINE T multiply_add(T a, T b, T c) {
  return a * b + c;
}
#endif

// GCC compiles a conversion to twice a register's width through memory, at ten times the cost.
SK_INLINE void widen(double value, double (&wide)[1]) { wide[0] = value; }
SK_INLINE void widen(Doubles value, Doubles (&wide)[1]) { wide[0] = value; }
SK_INLINE void widen(Floats value, Doubles (&wide)[2]) {
#if defined(__aarch64__)
  wide[0] = vcvt_f64_f32(vget_low_f32(value));
  wide[1] = vcvt_high_f64_f32(value);
#elif SK_REGISTER_BYTES == 64
  wide[0] = _mm512_cvtps_pd(_mm512_castps512_ps256(value));
  wide[1] = _mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1));
#elif SK_REGISTER_BYTES == 32
  wide[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(value));
  wide[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
#else
  wide[0] = _mm_cvtps_pd(value);
  wide[1] = _mm_cvtps_pd(_mm_movehl_ps(value, value));
#endif
}

// Noise must be the same on every processor, so SSE2 builds a fused operation out of doubles.
#if defined(__FMA__) || defined(__aarch64__)
SK_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return multiply_add(a, b, c); }
#else
SK_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  Doubles x[2], y[2], z[2];
  widen(a, x);
  widen(b, y);
  widen(c, z);
  Floats halves[2];
  for (int i = 0; i < 2; ++i) {
    const Doubles product = x[i] * y[i];
    const Doubles sum = product + z[i];
    const Doubles part = sum - product;
    const Doubles rounding_error = (product - (sum - part)) + (z[i] - part);
    // The product is exact. Rounding the sum to an odd last bit makes the second rounding harmless.
    using Bits = Vector<int64_t>;
    const Bits towards_zero = Bits(sum) + Bits(_mm_cmplt_pd(rounding_error * sum, Doubles{}));
    halves[i] =
        _mm_cvtpd_ps(Doubles(towards_zero | (Bits(_mm_cmpneq_pd(rounding_error, Doubles{})) & 1)));
  }
  return _mm_movelh_ps(halves[0], halves[1]);
}
#endif

// The lane operations that shared/random.h requires.
struct VectorMath {
  using Float = Floats;
  using Word = Words;

  static SK_INLINE Float splat(float value) { return value - Float{}; }
  static SK_INLINE Float fma(Float a, Float b, Float c) { return fused_multiply_add(a, b, c); }
  static SK_INLINE Float from_bits(Word word) { return Float(word); }
  static SK_INLINE Word to_bits(Float value) { return Word(value); }
  static SK_INLINE Float from_signed(Word word) {
    return __builtin_convertvector(Vector<int32_t>(word), Float);
  }

#ifdef __aarch64__
  static SK_INLINE Float sqrt(Float value) { return vsqrtq_f32(value); }
  static SK_INLINE Word zip_low(Word a, Word b) { return vzip1q_u32(a, b); }
  static SK_INLINE Word zip_high(Word a, Word b) { return vzip2q_u32(a, b); }
  static SK_INLINE void multiply_wide(Word a, uint32_t factor, Word& high, Word& low) {
    const Word first = Word(vmull_n_u32(vget_low_u32(a), factor));
    const Word second = Word(vmull_high_n_u32(a, factor));
    low = vuzp1q_u32(first, second);
    high = vuzp2q_u32(first, second);
  }
#else
  using Integers = Vector<long long>;
  static SK_INLINE Float sqrt(Float value) { return SK_X86(sqrt_ps)(value); }
  // Zips work within each 128-bit quarter of a register.
  static SK_INLINE Word zip_low(Word a, Word b) {
    return Word(SK_X86(unpacklo_epi32)(Integers(a), Integers(b)));
  }
  static SK_INLINE Word zip_high(Word a, Word b) {
    return Word(SK_X86(unpackhi_epi32)(Integers(a), Integers(b)));
  }
  static SK_INLINE void multiply_wide(Word a, uint32_t factor, Word& high, Word& low) {
    const Integers factors = Integers(Word{} + factor);
    const Float first = Float(SK_X86(mul_epu32)(Integers(zip_low(a, a)), factors));
    const Float second = Float(SK_X86(mul_epu32)(Integers(zip_high(a, a)), factors));
    low = Word(SK_X86(shuffle_ps)(first, second, 0x88));
    high = Word(SK_X86(shuffle_ps)(first, second, 0xDD));
  }
#endif
};

}  // namespace
}  // namespace sdekern
