// Repacks ggml's blocks as a model loads. specjax/_nn/formats/strips.py has the layout.
#include <cstring>

#include "algorithms/quantized.h"

namespace specjax {
namespace {

// Moves bit 4 i + j to bit i of byte j.
uint32_t spread_fifth_bits(uint32_t word) {
  uint32_t moved = 0;
  for (int j = 0; j < 4; ++j) {
    uint32_t bits = word >> j & 0x11111111;
    bits = (bits | bits >> 3) & 0x03030303;
    bits = (bits | bits >> 6) & 0x000f000f;
    moved |= ((bits | bits >> 12) & 0xff) << 8 * j;
  }
  return moved;
}

// Copies one field of a block from each of a strip's rows.
template <typename Field>
void gather(const char* from, int64_t row_bytes, char* to, bool fifth_bits = false) {
  Field fields[kStrip];
  for (int row = 0; row < kStrip; ++row) std::memcpy(fields + row, from + row * row_bytes, sizeof(Field));
  if (fifth_bits) {
    for (Field& field : fields) field = spread_fifth_bits(field);
  }
  std::memcpy(to, fields, sizeof(fields));
}

}  // namespace

// A block has `size` bytes: 16-bit floats from `halves` to `halves_end`, and otherwise 32-bit words.
// The word at `fifth_bits`, unless that is -1, has the fifth bits of its codes.
#pragma GCC visibility push(default)
extern "C" void specjax_interleave(const char* rows, char* out, int64_t strips, int64_t row_bytes,
                                   int64_t size, int64_t halves, int64_t halves_end, int64_t fifth_bits) {
  for (int64_t strip = 0; strip < strips; ++strip, rows += kStrip * row_bytes) {
    for (const char* block = rows; block != rows + row_bytes; block += size, out += kStrip * size) {
      for (int64_t at = 0; at < size;) {
        if (at >= halves && at < halves_end) {
          gather<uint16_t>(block + at, row_bytes, out + kStrip * at);
          at += 2;
        } else {
          gather<uint32_t>(block + at, row_bytes, out + kStrip * at, at == fifth_bits);
          at += 4;
        }
      }
    }
  }
}
#pragma GCC visibility pop

}  // namespace specjax
