// bfloat16 weights in 12.25 bits each, with nothing lost. Reading them is what a pass waits for.
//
// A weight's high byte is its sign and most of its exponent, and neighbouring weights use few of
// its values. So a group keeps each low byte as it is, and each high byte as a 4-bit index into
// its 16 commonest. The rare others are patched in afterwards.
#pragma once

#include <cstdint>

namespace specjax {

constexpr int kGroupSteps = 32;
constexpr int kStepWeights = 64;
constexpr int kGroupWeights = kGroupSteps * kStepWeights;
constexpr int kMostPatches = 16;

// A matrix's buffer has room for it whole, so that other values never change its shape. The first
// byte of its header says whether groups follow, or weights that were too varied for them.
constexpr int kHeaderBytes = 64;
constexpr int kRoomBytes = kHeaderBytes + 2 * kGroupWeights;  // for each group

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

// The `count` groups' worth of one column of a matrix, whose buffer starts with its header.
void read_column(const uint8_t* matrix, int64_t count, int64_t column, float* out);

}  // namespace specjax
