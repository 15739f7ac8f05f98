// Rounds a token's inputs to int8, with a scale for every 32. Nothing depends on another token.
#pragma once

#include "algorithms/simd/quantized/block_types.h"

namespace specjax {
namespace {

// Rows are stored as [chunk][row][kChunk blocks], so a tile's rows are a constant distance apart.
constexpr int kChunk = 16;

template <typename Type>
constexpr int kSteps = kPairs<Type::kBits> ? 16 : 8;  // words in a block

// A 16-bit sum has room for 16 products with codes from -16 to 15, or 8 with codes from -32 to 31.
// Codes are unsigned, so the sum starts at minus this much times its inputs, and wraps back.
template <typename Type>
constexpr int kCentre = kShortSums<Type::kBits> && Type::kBits > 4 ? 1 << (Type::kBits - 1) : 0;

// 32 inputs, and what a weight type needs to know of their sums for each of its scales.
template <typename Type>
struct Activations {
  uint32_t words[kSteps<Type>];  // with kPairs, inputs 0 and 2, then 1 and 3, then 4 and 6...
  float scale, sum;              // `sum` is of the rounded inputs, scaled
  uint32_t start[Type::kScales];  // of the integer sums
  float offset[Type::kScales];    // added to the scaled sum, to take off the codes' zero
};

using Shorts8 = int16_t __attribute__((vector_size(16)));
using Ints4 = int32_t __attribute__((vector_size(16)));

// Combines all lanes with `op`, four apart, into four.
template <typename Op>
SPECJAX_INLINE Ints4 fold(Ints v, const Op& op) {
  Ints4 parts[kLanes / 4];
  memcpy(parts, &v, sizeof(v));
  SPECJAX_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) parts[0] = op(parts[0], parts[i]);
  return parts[0];
}

SPECJAX_INLINE void store_bytes(const Ints (&values)[kBlock / kLanes], uint32_t* words) {
#if defined(SPECJAX_AVX2)
  const __m256i low = _mm256_packs_epi32(__m256i(values[0]), __m256i(values[1]));
  const __m256i high = _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  write(words, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order), kLanes);
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  for (int i = 0; i < kBlock / kLanes; ++i) {
    write(words + i * kLanes / 4, __builtin_convertvector(values[i], Bytes), kLanes);
  }
#endif
}

template <typename Type>
SPECJAX_INLINE void quantize_block(const Vec (&x)[kBlock / kLanes], Activations<Type>& out) {
  constexpr int kVectors = kBlock / kLanes;
  // Magnitudes compare as integers, among which NaN is largest: it reaches the scale and the result.
  const auto most = [](auto a, auto b) { return a > b ? a : b; };
  Ints peaks = Ints(splat(1e-30f));
  SPECJAX_UNROLL
  for (const Vec& v : x) peaks = most(peaks, Ints(v) & 0x7fffffff);
  Ints4 four = fold(peaks, most);
  four = most(four, Ints4{four[2], four[3], four[0], four[1]});
  four = most(four, Ints4{four[1], four[0], four[3], four[2]});
  float peak;
  memcpy(&peak, &four, sizeof(peak));
  const float scale = out.scale = peak * (1 / 127.0f), inverse = 127 / peak;

  Ints values[kVectors];
  SPECJAX_UNROLL
  for (int i = 0; i < kVectors; ++i) {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    values[i] = Ints(Bits(x[i] * inverse + 12582912.0f) << 24) >> 24;
  }
  store_bytes(values, out.words);
  if constexpr (kPairs<Type::kBits>) {
    Shorts8 bytes[2];
    memcpy(bytes, out.words, sizeof(bytes));
    for (int i = 0; i < 2; ++i) {
      const Ints4 even = Ints4((Shorts8(Ints4(bytes[i]) & 0x00ff00ff) ^ 128) - 128);
      const Ints4 odd = Ints4(bytes[i] >> 8);
      write(out.words + 8 * i, Ints4{even[0], odd[0], even[1], odd[1]}, kLanes);
      write(out.words + 8 * i + 4, Ints4{even[2], odd[2], even[3], odd[3]}, kLanes);
    }
  }

  constexpr int kEach = kVectors / Type::kScales;
  SPECJAX_UNROLL
  for (int part = 0; part < Type::kScales; ++part) {
    Ints total{};
    SPECJAX_UNROLL
    for (int i = 0; i < kEach; ++i) total += values[part * kEach + i];
    const Ints4 sums = fold(total, [](Ints4 a, Ints4 b) { return a + b; });
    // A lane's low 16 bits sum the products of inputs 0 and 1 of every four, and its high 2 and 3.
    const int32_t low = sums[0] + sums[1], high = sums[2] + sums[3];
    const float sum = (low + high) * scale;
    if (Type::kMinimum) out.sum = sum;
    if (kCentre<Type>) out.start[part] = uint16_t(-kCentre<Type> * low) | uint32_t(-kCentre<Type> * high) << 16;
    if (kCentre<Type> != Type::kZero) out.offset[part] = (kCentre<Type> - Type::kZero) * sum;
  }
}

// Normalises and rounds one of the listed rows into its place in `rounded`.
template <typename Type>
void quantize_row(const Linear& a, int64_t row, void* rounded) {
  const float* x = a.x + a.rows[row] * a.inputs;
  const float* norm = a.norm;
  const float scale = norm ? inverse_rms(x, a.inputs, a.epsilon) : 1;
  auto* out = static_cast<Activations<Type>*>(rounded) + row * kChunk;
  for (uint64_t block = 0, blocks = a.inputs / kBlock, chunk = a.row_count * kChunk; block < blocks; ++block) {
    Vec values[kBlock / kLanes];
    SPECJAX_UNROLL
    for (int i = 0; i < kBlock / kLanes; ++i) {
      const int64_t at = block * kBlock + i * kLanes;
      values[i] = norm ? load(x + at) * scale * load(norm + at) : load(x + at);
    }
    quantize_block<Type>(values, out[block / kChunk * chunk + block % kChunk]);
  }
}

}  // namespace
}  // namespace specjax
