// Greedy verification for one request, and cutting what it accepted.
#pragma once

#include <cstdint>

namespace specjax {

struct ScoredTree {
  int nodes;
  const int32_t* tokens;
  const int32_t* parents;
  const int32_t* target_tokens;
  const bool* valid;
  const bool* forced;
};

// Fills `width` entries of `tokens` and `path`, with -1 after the count, and returns the count.
int verify_greedy(const ScoredTree& tree, int width, int32_t* tokens, int32_t* path);

struct Cut {
  int count;
  bool hit_eos;
};

// How many of `count` tokens remain if the first EOS is the last.
Cut cut_after_eos(const int32_t* tokens, int count, const int32_t* eos, int64_t eos_count);

}  // namespace specjax
