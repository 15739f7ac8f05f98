// One request's draft tree. Node 0 is the root, and -1 means none.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace specjax {

constexpr int kMaxNodes = 1024;

// A mask row that marks only `node`.
inline const bool* only(int node) {
  static constexpr auto window = [] {
    std::array<bool, 2 * kMaxNodes> flags{};
    flags[kMaxNodes] = true;
    return flags;
  }();
  return window.data() + kMaxNodes - node;
}

// Makes a node's mask row from its parent's, in whole chunks: setting one byte of a copy would
// stall the load that reads this row for a child.
inline void extend_row(int nodes, const bool* parent_row, int node, bool* row) {
  using Chunk = uint8_t __attribute__((vector_size(16)));
  constexpr int kChunk = sizeof(Chunk);
  const bool* own = only(node);
  if (nodes < kChunk) {
    for (int column = 0; column < nodes; ++column) row[column] = parent_row[column] | own[column];
    return;
  }
  const auto merge = [&](int at) {
    Chunk inherited, added;
    std::memcpy(&inherited, parent_row + at, kChunk);
    std::memcpy(&added, own + at, kChunk);
    inherited |= added;
    std::memcpy(row + at, &inherited, kChunk);
  };
  for (int at = 0; at < nodes - kChunk; at += kChunk) merge(at);
  merge(nodes - kChunk);
}

struct Tree {
  int32_t* parents;
  bool* valid;
  int32_t* depths;
  int32_t* first_child;
  int32_t* next_sibling;
  bool* visible;  // [nodes, nodes]
};

// Takes any `parents`, and drops the nodes that do not hang from the root.
void build_tree(int nodes, const int32_t* parents, const bool* valid, const Tree& tree);

// The last node before `node` that its row of a mask marks, or -1.
int32_t last_seen(const bool* row, int node);

// Lists each node's children in ascending order. Every parent is a node or -1.
void link_children(int nodes, const int32_t* parents, int32_t* first_child, int32_t* next_sibling);

}  // namespace specjax
