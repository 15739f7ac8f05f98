// Each instruction set's integer dot product. All are exact, so they agree to the last bit.
#pragma once

#include "algorithms/quantized.h"
#include "algorithms/simd/vector.h"

namespace specjax {
namespace {

using Ints = Mask;
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kLanes * 4)));

// kByteZero: what is added to Q8_0's codes, since VNNI multiplies unsigned bytes by signed ones.
// kPairs: a lane holds two 16-bit inputs, not four bytes. AVX2's byte products would saturate.
// kShortSums: a lane holds two 16-bit sums, which wrap around, until `widen` adds them.
#if defined(SPECJAX_AVX512) || defined(SPECJAX_NEON)
constexpr int kByteZero = kLanes == 16 ? 128 : 0;
template <int CodeBits>
constexpr bool kPairs = false;
template <int CodeBits>
constexpr bool kShortSums = false;
#else
constexpr int kByteZero = 0;
template <int CodeBits>
constexpr bool kPairs = CodeBits == 8 || kLanes == 4;
template <int CodeBits>
constexpr bool kShortSums = CodeBits < 8;
#endif

SPECJAX_INLINE Ints widen(Ints pairs) {
#if defined(SPECJAX_AVX2)
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
#else
  return (Ints(Bits(pairs) << 16) >> 16) + (pairs >> 16);
#endif
}

// The even or the odd bytes, as signed 16-bit numbers.
SPECJAX_INLINE Bits byte_pairs(Bits bytes, bool odd) {
  return Bits(Shorts(odd ? UnsignedShorts(bytes) : UnsignedShorts(bytes) << 8) >> 8);
}

template <int CodeBits>
SPECJAX_INLINE Ints add_products(Ints sums, Bits codes, Bits inputs) {
#if defined(SPECJAX_AVX512)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(inputs)));
#elif defined(SPECJAX_NEON)
  return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(inputs)));
#elif defined(SPECJAX_AVX2)
  if (CodeBits == 8) return sums + Ints(_mm256_madd_epi16(__m256i(codes), __m256i(inputs)));
  const __m256i products = _mm256_maddubs_epi16(__m256i(codes), __m256i(inputs));
  return Ints(UnsignedShorts(sums) + UnsignedShorts(products));
#else
  const UnsignedShorts products = UnsignedShorts(codes) * UnsignedShorts(inputs);
  return CodeBits == 8 ? sums + widen(Ints(products)) : Ints(UnsignedShorts(sums) + products);
#endif
}

// Makes the compiler finish `v` here. It would otherwise put off a tile's additions, and spill.
template <typename V>
SPECJAX_INLINE void pin([[maybe_unused]] V& v) {
#if defined(SPECJAX_AVX2)
  asm volatile("" : "+x"(v));
#endif
}

SPECJAX_INLINE Vec load_float16(const uint16_t* from) {
  const Halves halves = read<Halves>(from, kLanes);
#if defined(SPECJAX_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif defined(SPECJAX_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#elif defined(SPECJAX_NEON)
  return Vec(vcvt_f32_f16(float16x4_t(halves)));
#else
  // No step makes a subnormal float32, which XLA's threads would flush to zero.
  const Bits bits = __builtin_convertvector(halves, Bits);
  const Ints size = Ints(bits & 0x7fff);
  const Vec small = __builtin_convertvector(size, Vec) * 0x1p-24f;
  const Ints normal = ((size << 13) + (112 << 23)) | ((size >= 0x7c00) & 0x7f800000);
  return Vec(Bits(select(size < 0x400, small, Vec(normal))) | (bits & 0x8000) << 16);
#endif
}

}  // namespace
}  // namespace specjax
