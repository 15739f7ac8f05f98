#include "algorithms/sglang.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <vector>

#include "algorithms/kernels.h"
#include "algorithms/tree.h"

namespace specjax::sglang {
namespace {

constexpr int32_t kMaxLength = std::numeric_limits<int32_t>::max() - kMaxNodes;

// Finds the first node that holds a candidate id: by a direct-mapped table, or else by search.
class NodeFinder {
 public:
  NodeFinder(const int32_t* selected, int count) : selected_(selected), count_(count) {
#pragma GCC unroll 4
    for (int column = count - 1; column >= 0; --column) hints_[bucket(selected[column])] = column;
  }

  int32_t find(int32_t id) const {
    int column = hints_[bucket(id)];
    if (__builtin_expect(selected_[column] == id, true)) return column + 1;
    column = std::find(selected_, selected_ + count_, id) - selected_;
    return column < count_ ? column + 1 : -1;
  }

 private:
  static constexpr uint32_t kBuckets = 512;
  static uint32_t bucket(uint32_t id) { return id % kBuckets; }

  const int32_t* selected_;
  int count_;
  uint16_t hints_[kBuckets] = {};
};

void find_parents(const Selection& selection, int32_t* parents) {
  const auto [nodes, topk, depth, parent_list, selected] = selection;
  const uint32_t candidates = topk + (depth - 1) * topk * topk;
  // Division is slow, and this is exact for ids below 2^30, which all candidates are.
  const uint64_t reciprocal = (uint64_t{1} << 40) / topk + 1;
  const NodeFinder finder(selected, nodes - 1);
  parents[0] = -1;
  for (int node = 1; node < nodes; ++node) {
    const uint32_t id = selected[node - 1];  // a negative one comes out past the last
    const uint64_t group = id * reciprocal >> 40;
    parents[node] = id >= candidates ? -1 : group == 0 ? 0 : finder.find(parent_list[group]);
  }
}

// Marks the root and at most `limit` nodes from `node` upwards; returns how many of those.
int climb(int nodes, const int32_t* parents, int node, int limit, bool* row) {
  std::copy_n(only(0), nodes, row);
  int length = 0;
  for (; node > 0 && length < limit; node = parents[node], ++length) row[node] = true;
  return length;
}

// Every node's mask row and depth. `kNodes` is `nodes`, or 0 for any number.
template <int kNodes>
void mark_climbs(int nodes, const int32_t* parents, int limit, bool* mask, int32_t* depths) {
  if (kNodes > 0) nodes = kNodes;
  depths[0] = climb(nodes, parents, 0, limit, mask);
  for (int node = 1; node < nodes; ++node) {
    const int above = std::max(parents[node], 0);
    if (above < node && depths[above] < limit) {  // always so in a valid tree
      depths[node] = depths[above] + 1;
      extend_row(nodes, mask + above * nodes, node, mask + node * nodes);
    } else {
      depths[node] = climb(nodes, parents, node, limit, mask + node * nodes);
    }
  }
}

// Leaves depths in `positions`.
void any_tree(const Selection& selection, bool* mask, const TreeIndices& tree) {
  const int nodes = selection.nodes;
  int32_t parents[kMaxNodes];
  find_parents(selection, parents);
  // At the usual sizes a mask row is a fixed few instructions.
  const auto mark = nodes == 32 ? mark_climbs<32> : nodes == 64 ? mark_climbs<64> : mark_climbs<0>;
  mark(nodes, parents, selection.depth, mask, tree.positions);
  link_children(nodes, parents, tree.first_child, tree.next_sibling);
}

// Turns the depths that `positions` holds into positions, and numbers the nodes.
void place_nodes(int nodes, int32_t length, int32_t origin, const TreeIndices& tree) {
  const bool known = 0 <= length && length <= kMaxLength;
  for (int node = 0; node < nodes; ++node) {
    tree.positions[node] = known ? length + tree.positions[node] : -1;
  }
  std::iota(tree.flat_index, tree.flat_index + nodes, origin);
}

// The first child of `node` that holds `token`, or -1. A cycle of siblings is left after one lap.
int matching_child(const LinkedTree& tree, int node, int32_t token) {
  int32_t child = tree.first_child[node];
  for (int tried = 0; tried < tree.nodes && 0 <= child && child < tree.nodes; ++tried) {
    if (tree.candidates[child] == token) return child;
    child = tree.next_sibling[child];
  }
  return -1;
}

}  // namespace

void best_columns(const float* scores, int64_t size, int64_t count, int32_t* columns) {
  std::vector<int32_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort_copy(order.begin(), order.end(), columns, columns + count, [&](int a, int b) {
    return scores[a] > scores[b] || (scores[a] == scores[b] && a < b);
  });
}

void build_tree(const Selection& selection, int32_t length, int32_t origin, bool* mask,
                const TreeIndices& tree) {
  const auto small_tree = kernels().small_tree;
  if (!small_tree || !small_tree(selection, mask, tree)) any_tree(selection, mask, tree);
  place_nodes(selection.nodes, length, origin, tree);
}

void reconstruct_tree(int nodes, const bool* mask, int32_t length, int32_t origin,
                      const TreeIndices& tree) {
  int32_t parents[kMaxNodes];
  parents[0] = -1;
  for (int node = 1; node < nodes; ++node) parents[node] = last_seen(mask + node * nodes, node);
  link_children(nodes, parents, tree.first_child, tree.next_sibling);
  // SGLang's first child is the first node to see this one, which in a tree is the same thing.
  for (int node = nodes - 1; node >= 0; --node) {
    const bool* row = mask + node * nodes;
    tree.positions[node] = std::count(row, row + node, true);
    for (int seen = 0; seen < node; ++seen) {
      if (row[seen]) tree.first_child[seen] = node;
    }
  }
  place_nodes(nodes, length, origin, tree);
}

void spread_mask(int nodes, const bool* mask, int64_t prefix, int64_t size, bool* spread) {
  bool* const end = spread + size;
  for (int node = 0; node < nodes; ++node) {
    spread = std::fill_n(spread, std::min<int64_t>(prefix, end - spread), true);
    spread = std::copy_n(mask + node * nodes, std::min<int64_t>(nodes, end - spread), spread);
  }
}

void pack_mask(int nodes, const bool* mask, uint32_t* words) {
  for (const bool* row = mask; row < mask + nodes * nodes; row += nodes) {
    for (int first = 0; first < nodes; first += 32) {
      uint32_t word = 0;
      for (int bit = 0; bit < std::min(32, nodes - first); ++bit) {
        word |= uint32_t{row[first + bit]} << bit;
      }
      *words++ = word;
    }
  }
}

int verify_tree(const LinkedTree& tree, const int32_t* target, int64_t target_size, int width,
                int32_t* path) {
  int count = 0;
  for (int node = 0; node >= 0 && count < width;) {
    const int32_t flat = tree.flat_index[node];
    if (flat < 0 || flat >= target_size) break;
    path[count++] = flat;
    node = matching_child(tree, node, target[flat]);
  }
  std::fill(path + count, path + width, -1);
  return count;
}

}  // namespace specjax::sglang
