// Reads squeezed weights back, bit for bit.
#pragma once

#include "algorithms/simd/tile.h"
#include "algorithms/squeeze.h"

namespace specjax {
namespace {

#if defined(SPECJAX_AVX512)

constexpr int kSqueezedTileRows = 12;  // restoring takes the registers of two more

// The Xeons that have AMX stream faster into their L2 cache than into their L1.
SPECJAX_INLINE void fetch_weights(Prefetch& ahead) {
#if defined(SPECJAX_AMX)
  __builtin_prefetch(reinterpret_cast<const void*>(ahead.address), 0, 2);
#else
  __builtin_prefetch(reinterpret_cast<const void*>(ahead.address));
#endif
  ahead.address += ahead.stride;
}

// Calls use(first 16 columns, last 16 columns) for each step, and prefetches a group's worth.
template <typename Use>
SPECJAX_INLINE void for_each_step(const Group& group, Prefetch& ahead, const Use& use) {
  fetch_weights(ahead);
  const __m512i common =
      _mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(group.common)));
  int patch = 0, step = 0, patched_step = group.patch_places[0] / kStepWeights;
  _Pragma("GCC unroll 1") for (const auto& pair : group.pairs) {
    SPECJAX_UNROLL
    for (int line = 0; line < 3; ++line) fetch_weights(ahead);
    SPECJAX_UNROLL
    for (int half = 0; half < 2; ++half, ++step) {
      const Bits codes = read<Bits>(pair.codes, kLanes) >> 4 * half & 0x0f0f0f0f;
      __m512i high = _mm512_shuffle_epi8(common, __m512i(codes));
      while (__builtin_expect(step == patched_step, 0)) {
        const uint64_t byte = uint64_t{1} << byte_of(group.patch_places[patch] % kStepWeights);
        high = _mm512_mask_set1_epi8(high, byte, group.patch_bytes[patch]);
        patched_step = ++patch < kMostPatches ? group.patch_places[patch] / kStepWeights : -1;
      }
      const __m512i low = __m512i(read<Bits>(pair.low[half], kLanes));
      use(Bits(_mm512_unpacklo_epi8(low, high)), Bits(_mm512_unpackhi_epi8(low, high)));
    }
  }
}

SPECJAX_INLINE void unsqueeze(const Group& group, Word* to, Prefetch ahead) {
  for_each_step(group, ahead, [&](Bits first, Bits last) {
    write(to, first, kLanes);
    write(to + kLanes, last, kLanes);
    to += 2 * kLanes;
  });
}

inline void unsqueeze(const Group& group, Word* to) {
  unsqueeze(group, to, {reinterpret_cast<uintptr_t>(&group), 0});
}

// `multiply_tile`, with the weights restored in registers on their way.
template <int Rows, int XStride>
__attribute__((noinline)) void multiply_squeezed(const Word* x, const Group* groups, int64_t steps,
                                                 float* sums, bool resume, Prefetch ahead) {
  Vec held[Rows * 2];
  SPECJAX_UNROLL
  for (int i = 0; i < Rows * 2; ++i) held[i] = resume ? load(sums + i * kLanes) : Vec{};
  for (const Group* end = groups + steps / kGroupSteps; groups != end; ++groups) {
    for_each_step(*groups, ahead, [&](Bits first, Bits last) __attribute__((always_inline)) {
      SPECJAX_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Bits input = x[r * XStride] + Bits{};
        held[2 * r] = add_product<Bf16>(held[2 * r], first, input);
        held[2 * r + 1] = add_product<Bf16>(held[2 * r + 1], last, input);
      }
      ++x;
    });
  }
  SPECJAX_UNROLL
  for (int i = 0; i < Rows * 2; ++i) store(sums + i * kLanes, held[i]);
}

#else

// Weights are squeezed only for AVX-512, so this runs only if another set is forced afterwards.
inline void unsqueeze(const Group& group, Word* to) {
  Bf16* weights = reinterpret_cast<Bf16*>(to);
  for (int i = 0; i < kGroupWeights; ++i) {
    const int half = i / kStepWeights % 2, byte = byte_of(i % kStepWeights);
    const auto& pair = group.pairs[i / kStepWeights / 2];
    weights[i] = group.common[pair.codes[byte] >> 4 * half & 15] << 8 | pair.low[half][byte];
  }
  for (int i = 0; i < kMostPatches && group.patch_places[i] < kGroupWeights; ++i) {
    Bf16& weight = weights[group.patch_places[i]];
    weight = group.patch_bytes[i] << 8 | (weight & 0xff);
  }
}

#endif

}  // namespace
}  // namespace specjax
