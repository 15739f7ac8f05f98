#include "algorithms/squeeze.h"

#include <algorithm>
#include <functional>

namespace specjax {
namespace {

constexpr uint8_t kRare = 16;

// Fills `group.common`, and gives each high byte its code or kRare.
void choose_codes(const uint16_t* weights, Group& group, uint8_t* codes) {
  // Four tallies, since one would make each count wait for the last.
  uint16_t counts[4][256] = {};
  for (int i = 0; i < kGroupWeights; i += 4) {
    for (int j = 0; j < 4; ++j) ++counts[j][weights[i + j] >> 8];
  }
  uint32_t ranked[256] = {};
  int used = 0;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const uint32_t count = counts[0][byte] + counts[1][byte] + counts[2][byte] + counts[3][byte];
    if (count) ranked[used++] = count << 8 | byte;
  }
  if (used > 16) std::nth_element(ranked, ranked + 16, ranked + used, std::greater<>());
  std::fill_n(codes, 256, kRare);
  for (int code = 0; code < 16; ++code) {
    group.common[code] = ranked[code] & 0xff;
    codes[group.common[code]] = code;
  }
}

bool squeeze(const uint16_t* weights, Group& group) {
  uint8_t code_of[256], codes[kGroupWeights];
  choose_codes(weights, group, code_of);
  std::fill_n(group.patch_bytes, kMostPatches, 0);
  std::fill_n(group.patch_places, kMostPatches, kGroupWeights);
  for (int i = 0, patches = 0; i < kGroupWeights; ++i) {
    codes[i] = code_of[weights[i] >> 8];
    if (codes[i] != kRare) continue;
    if (patches == kMostPatches) return false;
    group.patch_bytes[patches] = weights[i] >> 8;
    group.patch_places[patches++] = i;
    codes[i] = 0;
  }
  for (int pair = 0; pair < kGroupSteps / 2; ++pair) {
    for (int run = 0; run < kStepWeights; run += 8) {
      const int first = 2 * pair * kStepWeights + run, second = first + kStepWeights;
      for (int i = 0, to = byte_of(run); i < 8; ++i) {
        group.pairs[pair].codes[to + i] = codes[first + i] | codes[second + i] << 4;
        group.pairs[pair].low[0][to + i] = weights[first + i] & 0xff;
        group.pairs[pair].low[1][to + i] = weights[second + i] & 0xff;
      }
    }
  }
  return true;
}

}  // namespace

// Squeezes packed weights. False if some group has more rare bytes than it can patch.
extern "C" __attribute__((visibility("default"))) bool specjax_squeeze(const uint16_t* weights,
                                                                       Group* groups,
                                                                       int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (!squeeze(weights + i * kGroupWeights, groups[i])) return false;
  }
  return true;
}

}  // namespace specjax
