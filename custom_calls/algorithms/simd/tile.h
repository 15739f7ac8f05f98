// The register tile under both matmul and attention scores: a few rows times a few vectors of
// columns, accumulated one 32-bit word of the inner dimension at a time.
#pragma once

#include "algorithms/simd/vector.h"

namespace specjax {
namespace {

using Word = uint32_t;

// A panel is taken this many steps at a time, so that every row tile finds them in the L1 cache.
constexpr int64_t kBlockSteps = 128;

template <typename Element>
constexpr int kPerWord = sizeof(Word) / sizeof(Element);

// Where no instruction multiplies bfloat16, operands are widened to float32 once, before the tiles.
template <typename Element>
#if defined(SPECJAX_BF16)
constexpr bool kWidened = false;
#else
constexpr bool kWidened = kPerWord<Element> == 2;
#endif

template <typename Element>
SPECJAX_INLINE Vec add_product(Vec sum, Bits a, Bits b) {
  static_assert(!kWidened<Element>);
#if defined(SPECJAX_BF16)
  if constexpr (kPerWord<Element> == 2) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return multiply_add(Vec(a), Vec(b), sum);
}

// Memory to ask for while a tile computes: two lines a step, `stride` bytes apart. An integer,
// because it runs past the end of its buffer, which only a prefetch may do.
struct Prefetch {
  uintptr_t address;
  int64_t stride;
};

// The Xeons that have AMX stream faster into their L2 cache than into their L1.
SPECJAX_INLINE void fetch_weights(Prefetch& ahead) {
#if defined(SPECJAX_AMX)
  __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
#else
  __builtin_prefetch(reinterpret_cast<const void*>(ahead.address));
#endif
  ahead.address += ahead.stride;
}

// Where row r begins, given the distance between rows or a list of their beginnings.
SPECJAX_INLINE int64_t row_offset(int64_t stride, int r) { return r * stride; }
SPECJAX_INLINE int64_t row_offset(const int64_t* offsets, int r) { return offsets[r]; }

// sums[row][column] (+)= the sum over steps of x[row][step] * columns[step][column], for Rows rows
// and Vectors vectors of columns. `columns` and `sums` are both Width wide.
template <typename Element, int Rows, int Vectors, int Width, typename Spacing>
SPECJAX_INLINE void multiply_tile(const Word* x, Spacing spacing, const Word* columns,
                                  int64_t steps, float* sums, bool resume, Prefetch ahead) {
  Vec held[Rows][Vectors];
  SPECJAX_UNROLL
  for (int r = 0; r < Rows; ++r) {
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) held[r][v] = resume ? load(sums + r * Width + v * kLanes) : Vec{};
  }
  for (const Word* end = x + steps; x != end; ++x, columns += Width) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address));
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.address + ahead.stride));
    ahead.address += 2 * ahead.stride;
    Bits weights[Vectors];
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) weights[v] = read<Bits>(columns + v * kLanes, kLanes);
    SPECJAX_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Word word;
      memcpy(&word, x + row_offset(spacing, r), sizeof(word));
      SPECJAX_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        held[r][v] = add_product<Element>(held[r][v], weights[v], word + Bits{});
      }
    }
  }
  SPECJAX_UNROLL
  for (int r = 0; r < Rows; ++r) {
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) store(sums + r * Width + v * kLanes, held[r][v]);
  }
}

}  // namespace
}  // namespace specjax
