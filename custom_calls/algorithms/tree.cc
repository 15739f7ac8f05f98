#include "algorithms/tree.h"

#include <algorithm>

namespace specjax {

void build_tree(int nodes, const int32_t* parents, const bool* valid, const Tree& tree) {
  std::fill_n(tree.visible, nodes * nodes, false);
  for (int node = 0; node < nodes; ++node) {
    const int32_t parent = parents[node];
    const bool hangs = valid[node] && 0 <= parent && parent < node && tree.valid[parent];
    tree.valid[node] = node == 0 ? valid[0] : hangs;
    tree.parents[node] = hangs ? parent : -1;
    tree.depths[node] = hangs ? tree.depths[parent] + 1 : 0;
    bool* row = tree.visible + node * nodes;
    if (hangs) std::copy_n(tree.visible + parent * nodes, parent + 1, row);
    row[node] = true;
  }
  link_children(nodes, tree.parents, tree.first_child, tree.next_sibling);
}

void link_children(int nodes, const int32_t* parents, int32_t* first_child, int32_t* next_sibling) {
  std::fill_n(first_child, nodes, -1);
  for (int node = nodes - 1; node >= 0; --node) {
    const int32_t parent = parents[node];
    next_sibling[node] = parent < 0 ? -1 : first_child[parent];
    if (parent >= 0) first_child[parent] = node;
  }
}

}  // namespace specjax
