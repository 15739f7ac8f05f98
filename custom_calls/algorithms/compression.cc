#include "algorithms/compression.h"

#include <algorithm>
#include <cstring>
#include <functional>

namespace specjax {
namespace {

constexpr uint8_t kRare = 16;

// Fills `group.common`, and gives each high byte its code or kRare.
void choose_codes(const uint16_t* weights, Group& group, uint8_t* codes) {
  // Four histograms, since with one each increment would wait for the one before.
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

// `code_of` holds the codes of the group before, if any. Reusing them saves a histogram.
bool compress(const uint16_t* __restrict weights, const Group* before, uint8_t* code_of, Group& __restrict group) {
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

// Column c of a panel is weights 2c and 2c + 1 of each step.
constexpr int kColumns = kStepWeights / 2, kGroupInputs = 2 * kGroupSteps;

void read_group(const Group& group, int column, uint16_t* bits) {
  for (int input = 0; input < kGroupInputs; ++input) {
    const int step = input / 2, at = byte_of(2 * column + input % 2);
    const auto& pair = group.pairs[step / 2];
    bits[input] = group.common[pair.codes[at] >> 4 * (step % 2) & 15] << 8 | pair.low[step % 2][at];
  }
  for (int patch = 0; patch < kMostPatches; ++patch) {
    const int place = group.patch_places[patch];
    if (place >= kGroupWeights) break;
    if (place % kStepWeights / 2 != column) continue;
    uint16_t& weight = bits[place / kStepWeights * 2 + place % 2];
    weight = group.patch_bytes[patch] << 8 | (weight & 0xff);
  }
}

void read_uncompressed(const uint8_t* weights, int column, uint16_t* bits) {
  for (int step = 0; step < kGroupSteps; ++step) {
    std::memcpy(bits + 2 * step, weights + 2 * (step * kStepWeights + 2 * column), 4);
  }
}

}  // namespace

void read_compressed_column(const Matrix& matrix, int64_t column, float* out) {
  const auto* header = static_cast<const uint8_t*>(matrix.data);
  const uint8_t* stored = header + kHeaderBytes;
  const int64_t count = matrix.shape[1], first = column / kColumns * count;
  for (int64_t group = first; group < first + count; ++group) {
    uint16_t bits[kGroupInputs];
    if (header[0]) {
      read_group(reinterpret_cast<const Group*>(stored)[group], column % kColumns, bits);
    } else {
      read_uncompressed(stored + 2 * kGroupWeights * group, column % kColumns, bits);
    }
    for (const uint32_t weight : bits) {
      const uint32_t widened = weight << 16;
      std::memcpy(out++, &widened, sizeof(float));
    }
  }
}

// Compresses bfloat16 panels. False if some group has more rare bytes than it can patch.
extern "C" __attribute__((visibility("default"))) bool specjax_compress(const uint16_t* weights,
                                                                        Group* groups,
                                                                        int64_t count) {
  uint8_t code_of[256];
  for (int64_t i = 0; i < count; ++i) {
    if (!compress(weights + i * kGroupWeights, i ? groups + i - 1 : nullptr, code_of, groups[i])) return false;
  }
  return true;
}

}  // namespace specjax
