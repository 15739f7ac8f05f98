// The "compressed" format: bfloat16 panels under the lossless compression of compression.h.
#pragma once

#include "algorithms/compression.h"
#include "algorithms/simd/formats/panels.h"

namespace specjax {
namespace {

#if defined(SPECJAX_BF16)

constexpr int kCompressedTileRows = 12;  // decompressing takes the registers of two more rows

// Calls use(first 16 columns, last 16 columns) for each step, and prefetches a group's worth.
template <typename Use>
SPECJAX_INLINE void for_each_step(const Group& group, Prefetch& ahead, const Use& use) {
  fetch_weights(ahead);
  const __m512i common =
      _mm512_maskz_broadcast_i32x4(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(group.common)));
  int patch = 0, step = 0, patched_step = group.patch_places[0] / kStepWeights;
  SPECJAX_ROLLED for (const auto& pair : group.pairs) {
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

SPECJAX_INLINE void decompress(const Group& group, Word* to, Prefetch ahead) {
  for_each_step(group, ahead, [&](Bits first, Bits last) {
    write(to, first, kLanes);
    write(to + kLanes, last, kLanes);
    to += 2 * kLanes;
  });
}

inline void decompress(const Group& group, Word* to) {
  decompress(group, to, {reinterpret_cast<uintptr_t>(&group), 0});
}

// `multiply_tile`, with the weights decompressed in registers on their way.
template <int Rows, int XStride>
__attribute__((noinline)) void multiply_groups(const Word* x, const Group* groups, int64_t steps,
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

// Weights are compressed only for AVX512-BF16, so this runs only if another set is forced afterwards.
inline void decompress(const Group& group, Word* to) {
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

constexpr int kCompressedStepBytes = sizeof(Group) / kGroupSteps;

__attribute__((noinline)) inline void decompress_block(const char* block, int64_t steps, Word* to) {
  for (int64_t i = 0; i < steps / kGroupSteps; ++i) {
    decompress(reinterpret_cast<const Group*>(block)[i], to + i * kGroupSteps * kPanel);
  }
}

inline void multiply_compressed(const void* context, int64_t panel, bool first) {
  const Linear& a = *static_cast<const Linear*>(context);
  Word* packed = rows_scratch<Bf16>(a);
  const char* stored = begin_panel<Bf16>(a, panel, kCompressedStepBytes, first, packed);
  alignas(64) float sums[kBandRows * kPanel];
#if defined(SPECJAX_BF16)
  if (a.row_count <= 3 * kCompressedTileRows) {
    sweep<Bf16, kCompressedTileRows>(a, packed, stored, kCompressedStepBytes, 64, sums,
                                     [](auto rows, const Word* x, const char* block, auto... rest) {
      multiply_groups<rows.value, kBlockSteps>(x, reinterpret_cast<const Group*>(block), rest...);
    });
    return finish_panel(a, panel, sums);
  }
#endif
  // Many tiles share one decompressed copy of a block.
  alignas(64) Word weights[kBlockSteps * kPanel];
  const char* last = nullptr;
  sweep<Bf16, kTileRows>(a, packed, stored, kCompressedStepBytes, kCompressedStepBytes / 2, sums,
                         [&](auto rows, const Word* x, const char* block, int64_t steps, auto... rest) {
    if (block != last) decompress_block(last = block, steps, weights);
    multiply_block<Bf16, rows.value>(x, weights, steps, rest...);
  });
  finish_panel(a, panel, sums);
}

#if defined(SPECJAX_AMX)
inline void multiply_compressed_with_amx(const void* context, int64_t panel, bool first) {
  const Linear& a = *static_cast<const Linear*>(context);
  const int64_t steps = steps_of<Bf16>(a), words = amx_rows_words(a);
  Word* packed = static_cast<Word*>(thread_scratch((words + steps * kPanel) * sizeof(Word)));
  const char* stored = begin_panel<Bf16>(a, panel, kCompressedStepBytes, first, packed);
  // Weights that are used only once share one block of scratch, which stays in the L1 cache.
  const int64_t wrap = a.row_count <= 2 * kAmxRows ? kBlockSteps - 1 : -1;
  const auto at = [&](int64_t step) { return packed + words + (step & wrap) * kPanel; };
  const auto decompress_at = [&](int64_t step) {
    const Group& group = reinterpret_cast<const Group*>(stored)[step / kGroupSteps];
    decompress(group, at(step), {reinterpret_cast<uintptr_t>(&group) + kAmxLead, 64});
  };
  decompress_at(0);
  multiply_with_amx(a, panel, packed, at, [&](int64_t step) {
    // One group ahead, since a tile cannot load what is still being stored.
    if (step % kGroupSteps == 0 && step + kGroupSteps < steps) decompress_at(step + kGroupSteps);
  });
}
#endif

inline bool matches_compressed(const Matrix& m, int64_t inputs) {
  return m.type == ElementType::kU8 && m.rank == 3 && m.shape[0] > 0 &&
         m.shape[1] * 2 * kGroupSteps == inputs && m.shape[2] == kReservedBytes;
}

inline void linear_compressed(const Workers& workers, const Linear& given) {
  const auto* header = static_cast<const uint8_t*>(given.weights.data);
  Linear a = given;
  a.weights.data = header + kHeaderBytes;
  if (!header[0]) return linear_bf16_panels(workers, a);
  LoopBody multiply = multiply_compressed;
#if defined(SPECJAX_AMX)
  if (suits_amx(a)) multiply = multiply_compressed_with_amx;
#endif
  for_each_panel(workers, a, steps_of<Bf16>(a), multiply);
}

constexpr WeightFormat kCompressedFormat = {"compressed", matches_compressed, linear_compressed,
                                            read_compressed_column};

}  // namespace
}  // namespace specjax
