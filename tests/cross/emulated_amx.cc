// The AMX kernels for quantized weights, with scalar code in place of each tile instruction. It
// follows Intel's Software Developer's Manual, and aborts where that has the instruction fault.
#include <immintrin.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#define REQUIRE(condition) ((condition) ? void() : (std::fputs(#condition "\n", stderr), std::abort()))

namespace emulated {

struct Tile {
  int rows, row_bytes;
  uint8_t bytes[16][64];
};
Tile tiles[8];

void release() { std::memset(tiles, 0, sizeof(tiles)); }

void configure(const void* address) {
  const auto* config = static_cast<const uint8_t*>(address);
  release();
  REQUIRE(config[0] == 1);  // the palette
  for (int at = 1; at < 64; ++at) {
    const bool reserved = at < 16 || (at >= 32 && at < 48) || at >= 56;
    REQUIRE(!reserved || config[at] == 0);
  }
  for (int i = 0; i < 8; ++i) {
    const int rows = tiles[i].rows = config[48 + i];
    const int row_bytes = tiles[i].row_bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8;
    REQUIRE(rows <= 16 && row_bytes <= 64 && !rows == !row_bytes);
  }
}

Tile& configured(int i) {
  REQUIRE(tiles[i].rows > 0 && tiles[i].row_bytes % 4 == 0);
  return tiles[i];
}

void zero(int i) { std::memset(configured(i).bytes, 0, sizeof(Tile::bytes)); }

void load(int i, const void* from, int64_t stride) {
  Tile& tile = configured(i);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.bytes[row], static_cast<const char*>(from) + row * stride, tile.row_bytes);
  }
}

void store(int i, void* to, int64_t stride) {
  const Tile& tile = configured(i);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile.bytes[row], tile.row_bytes);
  }
}

void add_signed_by_unsigned(int sums, int left, int right) {
  Tile &c = configured(sums), &a = configured(left), &b = configured(right);
  REQUIRE(sums != left && sums != right && left != right);
  REQUIRE(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int row = 0; row < c.rows; ++row) {
    for (int at = 0; at < c.row_bytes; at += 4) {
      int32_t sum;
      std::memcpy(&sum, c.bytes[row] + at, 4);
      for (int k = 0; k < a.row_bytes; ++k) sum += int8_t(a.bytes[row][k]) * b.bytes[k / 4][at + k % 4];
      std::memcpy(c.bytes[row] + at, &sum, 4);
    }
  }
}

}  // namespace emulated

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig emulated::configure
#define _tile_release emulated::release
#define _tile_zero emulated::zero
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_dpbsud emulated::add_signed_by_unsigned

// The driver has the real ones too.
#define kAmxQuantized kEmulatedAmx
#define kVnniQuantized kVnniBesideEmulatedAmx
#include "algorithms/simd/quantized/kernel_set.cc"
