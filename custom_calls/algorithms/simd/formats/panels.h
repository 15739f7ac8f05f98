// The "panels" format: float32 or bfloat16 weights as [panel][step][column] 32-bit words.
#pragma once

#include "algorithms/simd/linear.h"
#if defined(SPECJAX_AMX)
#include "algorithms/simd/amx.h"
#endif

namespace specjax {
namespace {

template <typename Element>
void multiply_panel(const void* context, int64_t panel, bool first) {
  const Linear& a = *static_cast<const Linear*>(context);
  Word* packed = rows_scratch<Element>(a);
  const char* stored = begin_panel<Element>(a, panel, kStepBytes, first, packed);
  alignas(64) float sums[kBandRows * kPanel];
  sweep<Element, kTileRows>(a, packed, stored, kStepBytes, kStepBytes / 2, sums,
                            [](auto rows, const Word* x, const char* block, auto... rest) {
    multiply_block<Element, rows.value>(x, reinterpret_cast<const Word*>(block), rest...);
  });
  finish_panel(a, panel, sums);
}

#if defined(SPECJAX_AMX)
inline void multiply_panel_with_amx(const void* context, int64_t panel, bool first) {
  const Linear& a = *static_cast<const Linear*>(context);
  Word* packed = static_cast<Word*>(thread_scratch(amx_rows_words(a) * sizeof(Word)));
  const char* stored = begin_panel<Bf16>(a, panel, kStepBytes, first, packed);
  const auto at = [&](int64_t step) { return reinterpret_cast<const Word*>(stored) + step * kPanel; };
  multiply_with_amx(a, panel, packed, at, [&](int64_t step) {
    Prefetch ahead{reinterpret_cast<uintptr_t>(at(step)) + kAmxLead, 64};
    for (int line = 0; line < kAmxSteps * kStepBytes / 64; ++line) fetch_weights(ahead);
  });
}
#endif

inline void linear_bf16_panels(const Workers& workers, const Linear& a) {
  LoopBody multiply = multiply_panel<Bf16>;
#if defined(SPECJAX_AMX)
  if (suits_amx(a)) multiply = multiply_panel_with_amx;
#endif
  for_each_panel(workers, a, steps_of<Bf16>(a), multiply);
}

inline bool matches_panels(const Matrix& m, int64_t inputs) {
  const int per_word = m.type == ElementType::kBf16 ? 2 : 1;
  return (m.type == ElementType::kBf16 || m.type == ElementType::kF32) && m.rank == 4 &&
         m.shape[1] == ceil_div(inputs, per_word) && m.shape[2] == kPanel && m.shape[3] == per_word;
}

inline void linear_panels(const Workers& workers, const Linear& a) {
  if (a.weights.type == ElementType::kBf16) return linear_bf16_panels(workers, a);
  for_each_panel(workers, a, steps_of<float>(a), multiply_panel<float>);
}

constexpr WeightFormat kPanelsFormat = {"panels", matches_panels, linear_panels, nullptr};

}  // namespace
}  // namespace specjax
