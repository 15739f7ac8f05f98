// A panel times the packed rows, on Intel's matrix unit. A row's sums do not depend on the rows
// beside it in a tile, so a pass of any shape gives the same bits.
//
// Tiles 0 to 3 hold the sums of 32 rows and 32 columns, 4 and 5 the rows, and 6 and 7 the weights.
#pragma once

#include "algorithms/kernels.h"
#include "algorithms/simd/unsqueeze.h"

namespace specjax {
namespace {

constexpr int kAmxRows = 16, kAmxSteps = 16;
constexpr int kStepBytes = kPanel * sizeof(Word), kRowBytes = kBlockSteps * sizeof(Word);
constexpr int kAmxLead = 8192;  // how many bytes ahead the weights are fetched

// A matrix that does not fill whole tiles goes to the vector unit, whatever the pass.
inline bool suits_amx(const Linear& a) { return a.bf16 && a.inputs % (2 * kAmxSteps) == 0; }

inline void shape_tiles(int rows) {
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {};
  } shapes;
  for (int tile = 0; tile < 8; ++tile) shapes.rows[tile] = tile < 6 ? rows : kAmxSteps;
  // GCC 12's intrinsic claims to read 8 of these bytes, so the others would never be stored.
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}

// The sums of one tile of rows, or of two. `weights_at(step)` gives the weights from that step on.
template <typename WeightsAt>
SPECJAX_INLINE void multiply_tiles(const Linear& a, const Word* rows, bool two, float* sums,
                                   const WeightsAt& weights_at) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int64_t step = 0; step < a.steps; step += kAmxSteps) {
    const Word* x = rows + step / kBlockSteps * a.row_count * kBlockSteps + step % kBlockSteps;
    const Word* weights = weights_at(step);
    asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
    _tile_loadd(4, x, kRowBytes);
    _tile_loadd(6, weights, kStepBytes);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + kLanes, kStepBytes);
    _tile_dpbf16ps(1, 4, 7);
    if (!two) continue;
    _tile_loadd(5, x + kAmxRows * kBlockSteps, kRowBytes);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, sums, kStepBytes);
  _tile_stored(1, sums + kLanes, kStepBytes);
  if (!two) return;
  _tile_stored(2, sums + kAmxRows * kPanel, kStepBytes);
  _tile_stored(3, sums + kAmxRows * kPanel + kLanes, kStepBytes);
}

// The last tile may run past the rows, so `packed` and `sums` need room for kAmxRows more.
// `restored` has room for the whole panel.
inline void multiply_with_amx(const Linear& a, const Word* packed, const char* stored,
                              Word* restored, float* sums) {
  // Weights that are used once go round in one block, which stays in the L1 cache.
  const int64_t wrap = a.row_count <= 2 * kAmxRows ? kBlockSteps - 1 : -1;
  const auto restore = [&](int64_t step) {
    const Group& group = reinterpret_cast<const Group*>(stored)[step / kGroupSteps];
    unsqueeze(group, restored + (step & wrap) * kPanel,
              {reinterpret_cast<uintptr_t>(&group) + kAmxLead, 64});
  };
  const auto at = [&](int64_t step) -> const Word* {
    return a.squeezed ? restored + (step & wrap) * kPanel
                      : reinterpret_cast<const Word*>(stored) + step * kPanel;
  };
  const auto fetching = [&](int64_t step) {
    if (!a.squeezed) {
      Prefetch ahead{reinterpret_cast<uintptr_t>(at(step)) + kAmxLead, 64};
      for (int line = 0; line < kAmxSteps * kStepBytes / 64; ++line) fetch_weights(ahead);
    } else if (step % kGroupSteps == 0 && step + kGroupSteps < a.steps) {
      restore(step + kGroupSteps);  // early, since a tile cannot load what is still being stored
    }
    return at(step);
  };

  // Other libraries use the tiles on these threads too, so nothing is assumed or left behind.
  shape_tiles(least(a.row_count, kAmxRows));
  if (a.squeezed) restore(0);
  multiply_tiles(a, packed, a.row_count > kAmxRows, sums, fetching);
  for (int64_t row = 2 * kAmxRows; row < a.row_count; row += 2 * kAmxRows) {
    multiply_tiles(a, packed + row * kBlockSteps, a.row_count - row > kAmxRows, sums + row * kPanel, at);
  }
  _tile_release();
}

}  // namespace
}  // namespace specjax
