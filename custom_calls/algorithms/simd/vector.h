// A vector of floats as wide as the instruction set allows, and the arithmetic that kernels share.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(SPECJAX_AVX512) || defined(SPECJAX_AVX2)
#include <immintrin.h>
#elif defined(SPECJAX_NEON)
#include <arm_neon.h>
#endif

#define SPECJAX_INLINE inline __attribute__((always_inline))
#define SPECJAX_UNROLL _Pragma("GCC unroll 32")
#define SPECJAX_ROLLED _Pragma("GCC unroll 1")

namespace specjax {
namespace {

#if defined(SPECJAX_AVX512)
constexpr int kLanes = 16;
#elif defined(SPECJAX_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Mask = int32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bf16 = uint16_t;

constexpr float kInfinity = __builtin_inff();

constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<count>) for a count from 1 to Most, so that loops over it can be unrolled.
template <int Most, typename Body>
SPECJAX_INLINE void with_constant(int64_t count, const Body& body) {
  if (count == Most) return body(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(count, body);
}

// Reads or writes the first `count` elements of a vector; the rest read as zero.
template <typename V, typename Element>
SPECJAX_INLINE V read(const Element* from, int64_t count) {
  V v;
  if (__builtin_expect(count >= kLanes, 1)) {
    memcpy(&v, from, sizeof(v));
    return v;
  }
  Element padded[kLanes] = {};
  memcpy(padded, from, count * sizeof(Element));
  memcpy(&v, padded, sizeof(v));
  return v;
}

template <typename V, typename Element>
SPECJAX_INLINE void write(Element* to, V v, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) {
    memcpy(to, &v, sizeof(v));
  } else {
    const V copy = v;
    memcpy(to, &copy, count * sizeof(Element));
  }
}

SPECJAX_INLINE Vec splat(float x) { return x - Vec{}; }
SPECJAX_INLINE Vec select(Mask mask, Vec a, Vec b) { return mask ? a : b; }
SPECJAX_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }

SPECJAX_INLINE bool any(Mask mask) {
#if defined(SPECJAX_AVX512)
  return _mm512_movepi32_mask(__m512i(mask));
#elif defined(SPECJAX_AVX2)
  return _mm256_movemask_ps(__m256(mask));
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

SPECJAX_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(SPECJAX_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SPECJAX_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SPECJAX_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

SPECJAX_INLINE Vec load(const float* from, int64_t count = kLanes) { return read<Vec>(from, count); }
SPECJAX_INLINE void store(float* to, Vec v, int64_t count = kLanes) { write(to, v, count); }

SPECJAX_INLINE Vec load(const Bf16* from, int64_t count = kLanes) {
  const Halves halves = read<Halves>(from, count);
#if defined(SPECJAX_AVX512)
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves))) << 16);
#elif defined(SPECJAX_AVX2)
  return Vec(Bits(_mm256_cvtepu16_epi32(__m128i(halves))) << 16);
#else
  return Vec(__builtin_convertvector(halves, Bits) << 16);
#endif
}

// The nearest bfloat16, ties to even, in the high half of each lane.
SPECJAX_INLINE Bits rounded(Vec v) {
  const Bits nearest = Bits(v) + 0x7fff + (Bits(v) >> 16 & 1);
  return Bits(select(v == v, Vec(nearest), splat(__builtin_nanf(""))));
}

SPECJAX_INLINE void store(Bf16* to, Vec v, int64_t count = kLanes) {
#if defined(SPECJAX_BF16)
  write(to, Halves(_mm512_cvtneps_pbh(v)), count);
#else
  write(to, __builtin_convertvector(rounded(v) >> 16, Halves), count);
#endif
}

// e^x to about one unit in the last place. It is 0 below -87, stops growing at 88, and keeps NaN.
SPECJAX_INLINE Vec exponential(Vec x) {
  const Mask vanishes = x < -87.0f;
  x = select(x > 88.0f, splat(88.0f), x);
  // Adding 1.5 * 2^23 leaves the nearest integer to x / ln 2 in the low bits.
  const Vec shifted = multiply_add(x, splat(1.44269504f), splat(12582912.0f));
  const Vec n = shifted - 12582912.0f;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f, 1.0f};
  Vec series = splat(1 / 5040.0f);
  SPECJAX_UNROLL
  for (float term : kTaylor) series = multiply_add(series, r, splat(term));
  return select(vanishes, Vec{}, series * Vec((Bits(shifted) + 127) << 23));
}

// GELU's (1 + tanh(y)) / 2 is the sigmoid of 2y, so the two differ only in the sigmoid's argument.
SPECJAX_INLINE Vec activate(Vec v, bool gelu) {
  const Vec argument = gelu ? 1.59576912f * (v + 0.044715f * v * v * v) : v;
  return v / (1.0f + exponential(-argument));
}

// The factor that gives `row` a root mean square of one.
inline float inverse_rms(const float* row, int64_t size, float epsilon) {
  Vec squares{};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec v = load(row + i, size - i);
    squares = multiply_add(v, v, squares);
  }
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += squares[lane];
  return 1 / __builtin_sqrtf(total / size + epsilon);
}

}  // namespace
}  // namespace specjax
