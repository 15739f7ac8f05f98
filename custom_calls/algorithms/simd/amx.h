// A panel times the packed rows, on Intel's matrix unit. A row's sums do not depend on the rows
// beside it in a tile, so a pass of any shape gives the same bits.
//
// Tiles 0 to 3 hold the sums of 32 rows and 32 columns, 4 and 5 the rows, and 6 and 7 the weights.
#pragma once

#include "algorithms/simd/linear.h"

namespace specjax {
namespace {

constexpr int kAmxRows = 16, kAmxSteps = 16;
constexpr int kRowBytes = kBlockSteps * sizeof(Word);
constexpr int kAmxLead = 8192;  // how many bytes ahead the weights are fetched

// A matrix that does not fill whole tiles goes to the vector unit, whatever the pass.
inline bool suits_amx(const Linear& a) { return a.inputs % (2 * kAmxSteps) == 0; }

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
  for (int64_t step = 0, steps = steps_of<Bf16>(a); step < steps; step += kAmxSteps) {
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

// The words of scratch that the packed rows take. The last tile may read kAmxRows past their end.
inline int64_t amx_rows_words(const Linear& a) {
  return (ceil_div(steps_of<Bf16>(a), kBlockSteps) * a.row_count + kAmxRows) * kBlockSteps;
}

// Multiplies and finishes one panel. `weights_at(step)` gives its bfloat16 weights from that step
// on. Before the first use of each step's weights, `look_ahead(step)` may fetch or decode later ones.
template <typename WeightsAt, typename LookAhead>
SPECJAX_INLINE void multiply_with_amx(const Linear& a, int64_t panel, const Word* packed,
                                      const WeightsAt& weights_at, const LookAhead& look_ahead) {
  alignas(64) float sums[(kBandRows + kAmxRows) * kPanel];
  // Other libraries use the tiles on these threads too, so nothing is assumed or left behind.
  shape_tiles(least(a.row_count, kAmxRows));
  multiply_tiles(a, packed, a.row_count > kAmxRows, sums, [&](int64_t step) {
    look_ahead(step);
    return weights_at(step);
  });
  for (int64_t row = 2 * kAmxRows; row < a.row_count; row += 2 * kAmxRows) {
    multiply_tiles(a, packed + row * kBlockSteps, a.row_count - row > kAmxRows, sums + row * kPanel,
                   weights_at);
  }
  _tile_release();
  finish_panel(a, panel, sums);
}

}  // namespace
}  // namespace specjax
