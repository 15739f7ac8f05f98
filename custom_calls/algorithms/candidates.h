// Merges the candidate tokens that several draft sources propose.
#pragma once

#include <algorithm>
#include <cstdint>

namespace specjax {

// `tokens` and `scores` are [sources, each]. `candidates` gets each token where it first occurs,
// and `totals`, [sources, sources * each], each source's score for the token at that index.
inline void merge_candidates(const int32_t* tokens, const float* scores, int64_t sources,
                             int64_t each, int32_t* candidates, float* totals) {
  const int64_t size = sources * each;
  std::fill_n(candidates, size, -1);
  std::fill_n(totals, sources * size, 0.0f);
  for (int64_t i = 0; i < size; ++i) {
    if (tokens[i] < 0) continue;
    const int64_t first = std::find(tokens, tokens + i, tokens[i]) - tokens;
    candidates[first] = tokens[i];
    totals[i / each * size + first] += scores[i];
  }
}

}  // namespace specjax
