// Adds up the votes that several sources cast for tokens.
#pragma once

#include <algorithm>
#include <cstdint>

namespace specjax {

// `tokens` and `votes` are [sources, each]. `candidates` gets each token at its first place, and
// `totals`, [sources, sources * each], each source's vote at that place.
inline void tally(const int32_t* tokens, const float* votes, int64_t sources, int64_t each,
                  int32_t* candidates, float* totals) {
  const int64_t size = sources * each;
  std::fill_n(candidates, size, -1);
  std::fill_n(totals, sources * size, 0.0f);
  for (int64_t i = 0; i < size; ++i) {
    if (tokens[i] < 0) continue;
    const int64_t first = std::find(tokens, tokens + i, tokens[i]) - tokens;
    candidates[first] = tokens[i];
    totals[i / each * size + first] += votes[i];
  }
}

}  // namespace specjax
