// How the codes and scales of each ggml type are read from a strip, one column to a lane.
// specjax/_nn/formats/strips.py has the layout: what ggml keeps at byte b of a block begins at
// byte 32 b, and comes once for each of the 32 columns.
//
// A weight is scale * (code - kZero) + minimum. A type's object reads one ggml block, which is
// kBlocks blocks of 32 inputs. A step is four inputs, so a lane's four bytes are their codes.
#pragma once

#include "algorithms/simd/quantized/integers.h"

namespace specjax {
namespace {

constexpr int kBlock = 32;

SPECJAX_INLINE Bits words_at(const char* block, int byte, int column) {
  return read<Bits>(reinterpret_cast<const uint32_t*>(block + kStrip * byte) + column, kLanes);
}

SPECJAX_INLINE Vec halves_at(const char* block, int byte, int column) {
  return load_float16(reinterpret_cast<const uint16_t*>(block + kStrip * byte) + column);
}

// Takes `count` bits of each byte from bit `from` on, and puts them at bit `to`.
SPECJAX_INLINE Bits bit_field(Bits words, int from, int count, int to = 0) {
  return (from >= to ? words >> (from - to) : words << (to - from)) &
         0x01010101u * (((1 << count) - 1) << to);
}

SPECJAX_INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

// All that the arithmetic needs to know of a type. Types that agree in it share their tiles.
template <int CodeBits, bool Minimum>
struct Codes {
  using Kind = Codes;
  static constexpr int kBits = CodeBits, kScales = kBits == 6 ? 2 : 1;  // scales for 32 inputs
  static constexpr bool kMinimum = Minimum;
  static constexpr int kZero = kBits == 8 ? kByteZero : Minimum ? 0 : 1 << (kBits - 1);
};

// Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.
template <int CodeBits, bool Minimum>
struct HalfScales : Codes<CodeBits, Minimum> {
  static constexpr int kBlocks = 1, kHeader = Minimum ? 4 : 2, kBytes = kHeader + 4 * CodeBits;

  explicit HalfScales(const char* block) : block(block) {}
  const char* block;

  SPECJAX_INLINE Bits codes(int, int step, int column) const {
    if (CodeBits == 8) return words_at(block, kHeader + 4 * step, column) ^ 0x01010101u * kByteZero;
    const Bits low = bit_field(words_at(block, kBytes - 16 + step % 4 * 4, column), step / 4 * 4, 4);
    return CodeBits == 4 ? low : low | bit_field(words_at(block, kHeader, column), step, 1, 4);
  }
  SPECJAX_INLINE Vec scale(int, int, int column) const { return halves_at(block, 0, column); }
  SPECJAX_INLINE Vec minimum(int, int column) const { return halves_at(block, 2, column); }
};

// Q4_K and Q5_K, whose scales and minimums have six bits each.
template <int CodeBits>
struct SixBitScales : Codes<CodeBits, true> {
  static constexpr int kBlocks = 8, kBytes = 16 + 32 * CodeBits;

  SPECJAX_INLINE explicit SixBitScales(const char* block) : block(block) {
    for (int column = 0; column < kStrip; column += kLanes) {
      const Bits rest = words_at(block, 12, column);
      SPECJAX_UNROLL
      for (int kind = 0; kind < 2; ++kind) {
        const Vec unit = kind ? -halves_at(block, 2, column) : halves_at(block, 0, column);
        const Bits first = words_at(block, 4 + 4 * kind, column);
        const Bits last = bit_field(rest, 4 * kind, 4) | bit_field(first, 6, 2, 4);
        SPECJAX_UNROLL
        for (int j = 0; j < kBlocks; ++j) {
          const Bits steps = (j < 4 ? first : last) >> j % 4 * 8 & 63;
          store(factors[kind][j] + column, unit * to_floats(Ints(steps)));
        }
      }
    }
  }
  const char* block;
  alignas(64) float factors[2][kBlocks][kStrip];

  SPECJAX_INLINE Bits codes(int j, int step, int column) const {
    const Bits low = bit_field(words_at(block, kBytes - 128 + j / 2 * 32 + 4 * step, column), j % 2 * 4, 4);
    return CodeBits == 4 ? low : low | bit_field(words_at(block, 16 + 4 * step, column), j, 1, 4);
  }
  SPECJAX_INLINE Vec scale(int j, int, int column) const { return load(factors[0][j] + column); }
  SPECJAX_INLINE Vec minimum(int j, int column) const { return load(factors[1][j] + column); }
};

// Q6_K, which has a signed byte as the scale of every 16 inputs.
struct ByteScales : Codes<6, false> {
  static constexpr int kBlocks = 8, kBytes = 210;

  explicit ByteScales(const char* block) : block(block) {}
  const char* block;

  SPECJAX_INLINE Bits codes(int j, int step, int column) const {
    const Bits low = words_at(block, j / 4 * 64 + j % 2 * 32 + 4 * step, column);
    const Bits high = words_at(block, 128 + j / 4 * 32 + 4 * step, column);
    return bit_field(low, j % 4 / 2 * 4, 4) | bit_field(high, j % 4 * 2, 2, 4);
  }
  SPECJAX_INLINE Vec scale(int j, int half, int column) const {
    const Bits word = words_at(block, 192 + j / 2 * 4, column);
    return halves_at(block, 208, column) * to_floats(Ints(word << (24 - j % 2 * 16 - 8 * half)) >> 24);
  }
  SPECJAX_INLINE Vec minimum(int, int) const { return Vec{}; }
};

}  // namespace
}  // namespace specjax
