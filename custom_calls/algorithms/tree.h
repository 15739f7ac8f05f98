// One request's draft tree. Node 0 is the root, and -1 means none.
#pragma once

#include <cstdint>

namespace specjax {

constexpr int kMaxNodes = 1024;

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

// Lists each node's children in ascending order. Every parent is a node or -1.
void link_children(int nodes, const int32_t* parents, int32_t* first_child, int32_t* next_sibling);

}  // namespace specjax
