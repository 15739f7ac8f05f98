// The best entries of a row of logits, found in one sweep that rarely leaves the vector unit.
#pragma once

#include "algorithms/simd/vector.h"

namespace specjax {
namespace {

constexpr int kSweep = 4 * kLanes;

// Whether any of the kSweep entries at `row` is above `floor`, or NaN.
SPECJAX_INLINE bool worth_a_look(const float* row, float floor) {
  Mask above{};
  SPECJAX_UNROLL
  for (int i = 0; i < kSweep; i += kLanes) above |= ~(load(row + i) <= floor);
  return any(above);
}

inline int32_t argmax(const float* row, int64_t size) {
  int32_t best = 0;
  for (int64_t from = 0; from < size; from += kSweep) {
    if (from + kSweep <= size && !worth_a_look(row + from, row[best])) continue;
    for (int64_t i = from; i < least(size, from + kSweep); ++i) {
      if (row[i] != row[i]) return -1;
      if (row[i] > row[best]) best = i;
    }
  }
  if (__builtin_isfinite(row[best])) return best;
  for (int64_t i = 0; i < size; ++i) {
    if (__builtin_isfinite(row[i])) return best;
  }
  return -1;
}

inline void top_k(const float* row, int64_t size, int64_t k, float* values, int32_t* indices) {
  const auto insert = [&](int64_t place, float value, int64_t index) {
    for (; place > 0 && values[place - 1] < value; --place) {
      values[place] = values[place - 1];
      indices[place] = indices[place - 1];
    }
    values[place] = value;
    indices[place] = index;
  };
  for (int64_t i = 0; i < k; ++i) insert(i, row[i] == row[i] ? row[i] : -kInfinity, i);
  for (int64_t from = k; from < size; from += kSweep) {
    if (from + kSweep <= size && !worth_a_look(row + from, values[k - 1])) continue;
    for (int64_t i = from; i < least(size, from + kSweep); ++i) {
      if (row[i] > values[k - 1]) insert(k - 1, row[i], i);
    }
  }
}

}  // namespace
}  // namespace specjax
