#include "algorithms/verify.h"

#include <algorithm>

namespace specjax {
namespace {

// The child to move to from `node`, or -1. Children come after their parent, so every walk ends.
int successor(const ScoredTree& tree, int node) {
  const int32_t wanted = tree.target_tokens[node];
  int agreeing = -1;
  for (int child = node + 1; child < tree.nodes; ++child) {
    if (tree.parents[child] != node || !tree.valid[child]) continue;
    if (tree.forced[child]) return child;
    if (agreeing < 0 && wanted >= 0 && tree.tokens[child] == wanted) agreeing = child;
  }
  return agreeing;
}

}  // namespace

int verify_greedy(const ScoredTree& tree, int width, int32_t* tokens, int32_t* path) {
  int count = 0;
  for (int node = tree.valid[0] ? 0 : -1; node >= 0 && count < width; ++count) {
    const int child = successor(tree, node);
    tokens[count] = child >= 0 ? tree.tokens[child] : tree.target_tokens[node];
    path[count] = node;
    node = child;
  }
  std::fill(tokens + count, tokens + width, -1);
  std::fill(path + count, path + width, -1);
  return count;
}

Cut cut_after_eos(const int32_t* tokens, int count, const int32_t* eos, int64_t eos_count) {
  for (int j = 0; j < count; ++j) {
    if (tokens[j] >= 0 && std::count(eos, eos + eos_count, tokens[j]) > 0) return {j + 1, true};
  }
  return {count, false};
}

}  // namespace specjax
