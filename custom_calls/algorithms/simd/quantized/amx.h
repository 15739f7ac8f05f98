// The integer dot products of a strip on Intel's matrix unit. They are exact, and are scaled as in
// tiles.h, so the result has the bits of VNNI's, and a small pass may go to VNNI.
//
// Tiles 0 and 1 hold the products of up to 16 rows and 32 columns, 2 the rows, and 3 and 4 the codes.
#pragma once

#include "algorithms/simd/quantized/tiles.h"

namespace specjax {
namespace {

constexpr int kAmxRows = 16;
static_assert(kTileColumns == kStrip && kStripVectors == 2);

// One multiplication takes the `inputs` that share a scale.
inline void shape_tiles(int rows, int inputs) {
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 0, 64, 64};
    uint8_t rows[16] = {};
  } shapes;
  shapes.row_bytes[2] = inputs;
  for (int tile = 0; tile < 5; ++tile) shapes.rows[tile] = tile < 3 ? rows : inputs / 4;
  // GCC 12's intrinsic claims to read 8 of these bytes, so the others would never be stored.
  asm volatile("" ::"r"(&shapes) : "memory");
  _tile_loadconfig(&shapes);
  asm volatile("" ::"r"(&shapes) : "memory");
}

// Multiplies `rows` rows, and adds the products of those from `first` on to their sums.
template <typename Type>
__attribute__((noinline)) void multiply_tiles(const Unpacked<Type>* weights, int64_t blocks,
                                              const Activations<Type>* x, Vec* sums, int first, int rows,
                                              Ahead ahead) {
  constexpr int kEach = kSteps<Type> / Type::kScales;
  Ints products[2][kAmxRows][2];
  // The matrix unit works on one scale's products while the vector unit scales the ones before.
  for (uint64_t turn = 0, turns = blocks * Type::kScales; turn <= turns; ++turn) {
    if (turn < turns) {
      const uint64_t block = turn / Type::kScales, step = turn % Type::kScales * kEach;
      if (step == 0) ahead.fetch_share();
      asm volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory.
      _tile_zero(0);
      _tile_zero(1);
      _tile_loadd(2, x[block].words + step, kChunk * sizeof(*x));
      _tile_loadd(3, weights[block].operands[step], sizeof(weights->operands[0]));
      _tile_loadd(4, weights[block].operands[step] + kLanes, sizeof(weights->operands[0]));
      _tile_dpbsud(0, 2, 3);
      _tile_dpbsud(1, 2, 4);
      _tile_stored(0, &products[turn % 2][0][0], sizeof(products[0][0]));
      _tile_stored(1, &products[turn % 2][0][1], sizeof(products[0][0]));
    }
    if (turn == 0) continue;
    const uint64_t block = (turn - 1) / Type::kScales, part = (turn - 1) % Type::kScales;
    const TileScales scales = scales_of<Type>(weights[block], 0, part, 0);
    for (int r = first; r < rows; ++r) {
      add_scaled(products[(turn - 1) % 2][r], x[r * kChunk + block], part, scales, sums + r * kStripVectors);
    }
  }
}

template <typename Type>
void multiply_with_amx(const Linear& a, const char* strip, const void* rounded, float* floats) {
  if (a.row_count <= kPackedRows<Type>) return multiply_strip<Type>(a, strip, rounded, floats);
  const int tiles = ceil_div(a.row_count, kAmxRows), rows = ceil_div(a.row_count, tiles);
  const auto multiply = [&](auto* weights, int64_t blocks, auto* x, Vec* sums, int tile, Ahead ahead) {
    // All tiles have one height, so the last may begin among the rows of the one before.
    const int row = least(tile * rows, a.row_count - rows);
    multiply_tiles(weights, blocks, x + row * kChunk, sums + row * kStripVectors, tile * rows - row, rows, ahead);
  };
  // Other libraries use the tiles on these threads too, so nothing is assumed or left behind.
  shape_tiles(rows, kBlock / Type::kScales);
  sweep<Type>(a, strip, rounded, reinterpret_cast<Vec*>(floats), tiles, multiply);
  _tile_release();
}

}  // namespace
}  // namespace specjax
