#include "algorithms/squeeze.h"

#include <algorithm>
#include <cstring>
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

// Fills `codes` and the group's patches. False if that takes more than `most` patches.
bool encode(const uint16_t* weights, const uint8_t* code_of, int most, uint8_t* codes, Group& group) {
  std::fill_n(group.patch_bytes, kMostPatches, 0);
  std::fill_n(group.patch_places, kMostPatches, kGroupWeights);
  for (int i = 0; i < kGroupWeights; i += 8) {
    for (int j = 0; j < 8; ++j) codes[i + j] = code_of[weights[i + j] >> 8];
  }
  uint8_t* end = codes + kGroupWeights;
  int patches = 0;
  for (uint8_t* rare = codes; (rare = static_cast<uint8_t*>(std::memchr(rare, kRare, end - rare)));) {
    if (patches == most) return false;
    group.patch_bytes[patches] = weights[rare - codes] >> 8;
    group.patch_places[patches++] = rare - codes;
    *rare = 0;
  }
  return true;
}

// `code_of` holds the codes of the group before, if any. They usually serve, and save a count.
bool squeeze(const uint16_t* __restrict weights, const Group* before, uint8_t* code_of, Group& __restrict group) {
  uint8_t codes[kGroupWeights];
  if (before && encode(weights, code_of, 1, codes, group)) {
    std::copy_n(before->common, 16, group.common);
  } else {
    choose_codes(weights, group, code_of);
    if (!encode(weights, code_of, kMostPatches, codes, group)) return false;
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
  uint8_t code_of[256];
  for (int64_t i = 0; i < count; ++i) {
    if (!squeeze(weights + i * kGroupWeights, i ? groups + i - 1 : nullptr, code_of, groups[i])) return false;
  }
  return true;
}

}  // namespace specjax
