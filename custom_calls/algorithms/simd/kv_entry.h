// One head's key or value in the KV cache: `dim` floats, or `dim` int8s and then their scale.
#pragma once

#include "algorithms/simd/vector.h"

namespace specjax {
namespace {

using Int8s = int8_t __attribute__((vector_size(kLanes)));

// The `count` elements from `first` on.
template <typename Element>
SPECJAX_INLINE Vec load_entry(const Element* entry, int64_t, int64_t first, int64_t count) {
  return load(entry + first, count);
}

SPECJAX_INLINE Vec load_entry(const int8_t* entry, int64_t dim, int64_t first, int64_t count) {
  const Int8s narrow = read<Int8s>(entry + first, count);
#if defined(SPECJAX_AVX512)
  const Mask wide = Mask(_mm512_maskz_cvtepi8_epi32(0xffff, __m128i(narrow)));
#elif defined(SPECJAX_AVX2)
  const Mask wide = Mask(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(int64_t(narrow))));
#else
  const Mask wide = __builtin_convertvector(narrow, Mask);
#endif
  float scale;
  memcpy(&scale, entry + dim, sizeof(scale));
  return __builtin_convertvector(wide, Vec) * scale;
}

template <typename Element>
void store_entry(Element* entry, const float* from, int64_t dim) {
  for (int64_t i = 0; i < dim; i += kLanes) store(entry + i, load(from + i, dim - i), dim - i);
}

// The scale is NaN if an element is not finite.
inline void store_entry(int8_t* entry, const float* from, int64_t dim) {
  Vec peaks{}, zero_or_nan{};
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Vec x = load(from + i, dim - i);
    peaks = larger(larger(x, -x), peaks);
    zero_or_nan += x * 0.0f;
  }
  float peak = 0, poison = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (peaks[lane] > peak) peak = peaks[lane];
    poison += zero_or_nan[lane];
  }
  const float scale = peak / 127 + poison;
  for (int64_t i = 0; i < dim; i += kLanes) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const Vec shifted = load(from + i, dim - i) / (scale > 0 ? scale : 1) + 12582912.0f;
    write(entry + i, __builtin_convertvector(Mask(shifted), Int8s), dim - i);
  }
  memcpy(entry + dim, &scale, sizeof(scale));
}

}  // namespace
}  // namespace specjax
