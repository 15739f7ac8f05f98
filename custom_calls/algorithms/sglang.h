// One request's tree in SGLang's layouts. Any index value is safe; -1 means none.
#pragma once

#include <cstdint>

namespace specjax::sglang {

// The columns of the `count` highest scores, highest first, ties to the lower. No score is NaN.
void best_columns(const float* scores, int64_t size, int64_t count, int32_t* columns);

struct Selection {
  int nodes, topk, depth;
  const int32_t* parent_list;  // [topk * (depth - 1) + 1]; not read if depth is 1
  const int32_t* selected;     // [nodes - 1]
};

struct TreeIndices {
  int32_t* positions;
  int32_t* flat_index;
  int32_t* first_child;
  int32_t* next_sibling;
};

// `length` is the request's committed length and `origin` its root's flat index.
void build_tree(const Selection& selection, int32_t length, int32_t origin, bool* mask,
                const TreeIndices& tree);
void reconstruct_tree(int nodes, const bool* mask, int32_t length, int32_t origin,
                      const TreeIndices& tree);

// Writes rows of `prefix` true entries and a row of `mask` each, as far as they fit in `size`.
void spread_mask(int nodes, const bool* mask, int64_t prefix, int64_t size, bool* spread);

// Each row as ceil(nodes / 32) words, lowest bit first.
void pack_mask(int nodes, const bool* mask, uint32_t* words);

struct LinkedTree {
  int nodes;
  const int32_t* candidates;
  const int32_t* flat_index;
  const int32_t* first_child;
  const int32_t* next_sibling;
};

// Fills `width` entries of `path` with flat indices into `target`, then -1; returns how many.
int verify_tree(const LinkedTree& tree, const int32_t* target, int64_t target_size, int width,
                int32_t* path);

}  // namespace specjax::sglang
