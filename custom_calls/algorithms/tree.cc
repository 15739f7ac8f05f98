#include "algorithms/tree.h"

#include <algorithm>

namespace specjax {

void build_tree(int nodes, const int32_t* parents, const bool* valid, const Tree& tree) {
  for (int node = 0; node < nodes; ++node) {
    const int32_t parent = parents[node];
    const bool hangs = valid[node] && 0 <= parent && parent < node && tree.valid[parent];
    tree.valid[node] = node == 0 ? valid[0] : hangs;
    tree.parents[node] = hangs ? parent : -1;
    tree.depths[node] = hangs ? tree.depths[parent] + 1 : 0;
    const bool* inherited = hangs ? tree.visible + parent * nodes : only(node);
    extend_row(nodes, inherited, node, tree.visible + node * nodes);
  }
  link_children(nodes, tree.parents, tree.first_child, tree.next_sibling);
}

int32_t last_seen(const bool* row, int node) {
  int column = node - 1;
  while (column >= 0 && !row[column]) --column;
  return column;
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
