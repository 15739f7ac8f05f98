// Lossless compression of bfloat16 weights to 12.25 bits each. Decoding is bound by memory
// bandwidth, so smaller weights make a pass faster.
//
// A weight's high byte is its sign and most of its exponent, and neighbouring weights use few of
// its values. So a group keeps each low byte as it is, and each high byte as a 4-bit index into
// its 16 commonest. The rare others are patched in afterwards.
#pragma once

#include <cstdint>

#include "algorithms/weight_format.h"

namespace specjax {

constexpr int kGroupSteps = 32;
constexpr int kStepWeights = 64;
constexpr int kGroupWeights = kGroupSteps * kStepWeights;
constexpr int kMostPatches = 16;

// A matrix's buffer is large enough for the uncompressed weights, so new values never change its
// shape. The header's first byte is 1 if groups follow, and 0 if uncompressed panels do, because
// the weights were too varied to compress.
constexpr int kHeaderBytes = 64;
constexpr int kReservedBytes = kHeaderBytes + 2 * kGroupWeights;  // for each group

struct Group {
  uint8_t common[16];
  uint8_t patch_bytes[kMostPatches];
  uint16_t patch_places[kMostPatches];  // the list ends at a place outside the group
  struct {
    uint8_t codes[kStepWeights];  // the first step's in the low four bits
    uint8_t low[2][kStepWeights];
  } pairs[kGroupSteps / 2];
};

// Where a step keeps its i-th weight: in the order that interleaving 128-bit lanes undoes.
constexpr int byte_of(int i) { return i % 32 / 8 * 16 + i / 32 * 8 + i % 8; }

// Decompresses one column of a matrix into `out` [inputs].
void read_compressed_column(const Matrix& matrix, int64_t column, float* out);

}  // namespace specjax
