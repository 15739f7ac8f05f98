// Tree attention that reads only the live slots of the cache.
//
// Queries lie across the lanes and slots are visited in order, skipping those that a query cannot
// see. A node's ancestors come in the same order whether they are committed or still in the tree,
// so its sums are the same to the last bit.
#pragma once

#include "algorithms/kernels.h"
#include "algorithms/simd/tile.h"

namespace specjax {
namespace {

constexpr int kQueries = 16;  // in one item of work; they share a request and a key head
constexpr int kScoreSlots = kLanes == 16 ? 12 : 4;
constexpr int kValueQueries = kLanes == 16 ? 6 : 4;
constexpr int kValueVectors = kLanes == 16 ? 4 : 2;

template <typename Element>
Element* cache_head(const Attention& a, int64_t request, int value, int64_t head) {
  const int64_t index = ((request * a.layers + a.layer) * 2 + value) * a.kv_heads + head;
  return static_cast<Element*>(a.cache) + index * a.slots * a.dim;
}

inline const float* projected(const Attention& a, int64_t row, int64_t head) {
  return a.qkv + (row * (a.heads + 2 * a.kv_heads) + head) * a.dim;
}

// Normalises a query or a key, turns it by its position, and rounds it.
template <typename Element>
void rotate(const Attention& a, int64_t row, int64_t head, const float* norm, Element* to) {
  const float* x = projected(a, row, head);
  const float scale = norm ? inverse_rms(x, a.dim, a.epsilon) : 1;
  const int64_t half = a.dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Vec low = load(x + i, left), high = load(x + half + i, left);
    if (norm) {
      low = low * scale * load(norm + i, left);
      high = high * scale * load(norm + half + i, left);
    }
    const Vec cos = load(a.cos + row * half + i, left), sin = load(a.sin + row * half + i, left);
    store(to + i, low * cos - high * sin, left);
    store(to + half + i, high * cos + low * sin, left);
  }
}

template <typename Element>
void write_node(const void* context, int64_t index, bool) {
  const Attention& a = *static_cast<const Attention*>(context);
  const int64_t row = a.rows[index], request = row / a.nodes;
  const int64_t at = (a.start[request] + row % a.nodes) * a.dim;
  for (int64_t head = 0; head < a.kv_heads; ++head) {
    rotate(a, row, a.heads + head, a.key_norm, cache_head<Element>(a, request, 0, head) + at);
    const float* value = projected(a, row, a.heads + a.kv_heads + head);
    Element* to = cache_head<Element>(a, request, 1, head) + at;
    for (int64_t i = 0; i < a.dim; i += kLanes) store(to + i, load(value + i, a.dim - i), a.dim - i);
  }
}

// Up to kQueries queries, and what has been worked out about them.
struct QueryGroup {
  int count;
  int64_t start, end;  // every query sees the slots below `start`, and none sees from `end` on
  float* out[kQueries];
  Word* queries;   // [step][kQueries]
  uint32_t* seen;  // [node]: a bit for each query that sees it
  float* weights;  // [slot][kQueries]
  alignas(64) float totals[kQueries];
};

template <typename Element>
void score(const Attention& a, const Element* keys, const Element* values, QueryGroup& g) {
  constexpr int kVectors = least(kQueries / kLanes, 2);
  const int64_t steps = a.dim / kPerWord<Element>;
  for (int64_t slot = 0; slot < g.end; slot += kScoreSlots) {
    const Word* x = reinterpret_cast<const Word*>(keys + slot * a.dim);
    const Prefetch ahead{reinterpret_cast<uintptr_t>(values + slot * a.dim), 2 * kScoreSlots};
    for (int64_t byte = 0; byte < kScoreSlots * steps * 4; byte += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(x) + 4096 + byte));
    }
    with_constant<kScoreSlots>(least(kScoreSlots, g.end - slot), [&](auto slots) {
      for (int lane = 0; lane < g.count; lane += kVectors * kLanes) {
        multiply_tile<Element, slots.value, kVectors, kQueries>(
            x, steps, g.queries + lane, steps, g.weights + slot * kQueries + lane, false, ahead);
      }
    });
  }
}

// Turns scores into weights that still have to be divided by their totals.
inline void soften(QueryGroup& g, float scale) {
  for (int lane = 0; lane < g.count; lane += kLanes) {
    Bits own{};
    for (int i = 0; i < kLanes; ++i) own[i] = 1u << (lane + i);
    float* column = g.weights + lane;
    for (int64_t slot = g.start; slot < g.end; ++slot) {
      float* at = column + slot * kQueries;
      store(at, select((own & g.seen[slot - g.start]) != 0, load(at), splat(-kInfinity)));
    }
    Vec peak = splat(-kInfinity), total{};
    for (int64_t slot = 0; slot < g.end; ++slot) peak = larger(load(column + slot * kQueries), peak);
    for (int64_t slot = 0; slot < g.end; ++slot) {
      const Vec weight = exponential((load(column + slot * kQueries) - peak) * scale);
      store(column + slot * kQueries, weight);
      total += weight;
    }
    store(g.totals + lane, total);
  }
}

// Sums the values for Queries queries from `query` on, and Vectors vectors from `column` on, each
// `width` elements long.
template <int Queries, int Vectors, typename Element>
SPECJAX_INLINE void mix(const QueryGroup& g, const Element* values, int64_t dim, int query,
                        int64_t column, int64_t width) {
  Vec sums[Queries][Vectors] = {};
  const auto add = [&](int64_t slot, uint32_t seen) __attribute__((always_inline)) {
    Vec value[Vectors];
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) value[v] = load(values + slot * dim + column + v * kLanes, width);
    SPECJAX_UNROLL
    for (int q = 0; q < Queries; ++q) {
      if (!(seen >> q & 1)) continue;  // a weight of zero would not stop a NaN
      const Vec weight = splat(g.weights[slot * kQueries + query + q]);
      SPECJAX_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
    }
  };
  for (int64_t slot = 0; slot < g.start; ++slot) add(slot, ~0u);
  for (int64_t slot = g.start; slot < g.end; ++slot) add(slot, g.seen[slot - g.start] >> query);
  SPECJAX_UNROLL
  for (int q = 0; q < Queries; ++q) {
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(g.out[query + q] + column + v * kLanes, sums[q][v] / g.totals[query + q], width);
    }
  }
}

template <typename Element>
void mix_all(const QueryGroup& g, const Element* values, int64_t dim) {
  constexpr int kWide = kValueVectors * kLanes;
  for (int query = 0; query < g.count; query += kValueQueries) {
    with_constant<kValueQueries>(least(kValueQueries, g.count - query), [&](auto queries) {
      int64_t i = 0;
      for (; i + kWide <= dim; i += kWide) mix<queries.value, kValueVectors>(g, values, dim, query, i, kLanes);
      for (; i < dim; i += kLanes) mix<queries.value, 1>(g, values, dim, query, i, dim - i);
    });
  }
}

// The index in `rows` of a request's first valid node.
inline int64_t first_row(const Attention& a, int64_t request) {
  int64_t low = 0, high = a.row_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (a.rows[middle] < request * a.nodes) low = middle + 1; else high = middle;
  }
  return low;
}

struct Items {
  const Attention& a;
  int64_t groups;  // for each request and key head; a request with fewer leaves the rest empty
};

template <typename Element>
void attend(const void* context, int64_t item, bool) {
  const auto& [a, groups] = *static_cast<const Items*>(context);
  const int64_t request = item / groups / a.kv_heads, head = item / groups % a.kv_heads;
  const int64_t sharing = a.heads / a.kv_heads, first_query = item % groups * kQueries;
  const int64_t first = first_row(a, request), steps = a.dim / kPerWord<Element>;
  QueryGroup g;
  g.count = least(kQueries, (first_row(a, request + 1) - first) * sharing - first_query);
  if (g.count <= 0) return;
  g.start = g.end = a.start[request];

  const int64_t weights = (g.start + a.nodes) * kQueries, queries = steps * kQueries;
  g.weights = static_cast<float*>(thread_scratch(4 * (weights + queries + a.nodes + steps)));
  g.queries = reinterpret_cast<Word*>(g.weights + weights);
  g.seen = g.queries + queries;
  Word* query = g.seen + a.nodes;
  memset(g.queries, 0, 4 * (queries + a.nodes));
  for (int q = 0; q < g.count; ++q) {
    const int64_t row = a.rows[first + (first_query + q) / sharing];
    const int64_t query_head = head * sharing + (first_query + q) % sharing;
    g.out[q] = a.out + (row * a.heads + query_head) * a.dim;
    rotate(a, row, query_head, a.query_norm, reinterpret_cast<Element*>(query));
    for (int64_t step = 0; step < steps; ++step) g.queries[step * kQueries + q] = query[step];
    const int64_t node = row % a.nodes;
    const auto* visible = reinterpret_cast<const uint8_t*>(a.visible) + row * a.nodes;
    for (int64_t other = 0; other <= node; ++other) g.seen[other] |= uint32_t{visible[other]} << q;
    g.end = g.start + node + 1;
  }

  const Element* values = cache_head<Element>(a, request, 1, head);
  score(a, cache_head<Element>(a, request, 0, head), values, g);
  soften(g, 1 / __builtin_sqrtf(a.dim));
  mix_all(g, values, a.dim);
}

inline void attention(const Workers& workers, const Attention& a) {
  parallel_for(workers, a.row_count, a.row_count * a.kv_heads * a.dim,
               a.bf16 ? write_node<Bf16> : write_node<float>, &a);
  Items items{a, 0};
  int64_t work = 0;
  for (int64_t request = 0; request < a.batch; ++request) {
    const int64_t nodes = first_row(a, request + 1) - first_row(a, request);
    const int64_t groups = ceil_div(nodes * (a.heads / a.kv_heads), kQueries);
    if (groups > items.groups) items.groups = groups;
    work += groups * a.kv_heads * (a.start[request] + nodes) * a.dim;
  }
  parallel_for(workers, a.batch * a.kv_heads * items.groups, work,
               a.bf16 ? attend<Bf16> : attend<float>, &items);
}

}  // namespace
}  // namespace specjax
