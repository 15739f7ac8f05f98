// Tree attention that reads only the live slots of the cache.
//
// Queries lie across the lanes and slots are visited in order, skipping those that a query cannot
// see. A node's ancestors come in the same order whether they are committed or still in the tree,
// and wherever their pages lie, so its sums are the same to the last bit.
#pragma once

#include <type_traits>

#include "algorithms/kernels.h"
#include "algorithms/simd/kv_entry.h"
#include "algorithms/simd/tile.h"

namespace specjax {
namespace {

constexpr int kQueries = 16;  // in one item of work; they share a request and a key head
constexpr int kScoreSums = 12;  // vectors that a tile of scores holds in registers
constexpr int64_t kWidenedDims = 64;  // of each key at a time
constexpr int kValueQueries = 6;
constexpr int kValueVectors = kLanes == 16 ? 4 : 2;
constexpr int64_t kValueTile = 2048;  // floats of widened values, which stay in the L1 cache

// Queries are rounded like the keys, but never to 8 bits.
template <typename Element>
using Query = std::conditional_t<std::is_same_v<Element, int8_t>, float, Element>;

template <typename Element>
constexpr bool kWidenedKeys = kWidened<Element> || std::is_same_v<Element, int8_t>;

template <typename Element>
Element* cache_head(const Attention& a, int64_t request, int value, int64_t head) {
  const int64_t row = a.table ? 0 : request;
  const int64_t index = ((row * a.layers + a.layer) * 2 + value) * a.kv_heads + head;
  return static_cast<Element*>(a.cache) + index * a.slots * a.entry_size;
}

constexpr int64_t kNoPage = -1;

// Where `count` slots from `slot` on lie in a head of the cache, in elements.
inline void locate(const Attention& a, int64_t request, int64_t slot, int64_t count,
                   int64_t* offsets) {
  const int64_t pages = a.slots / a.page_size, size = a.entry_size;
  int64_t column = slot / a.page_size % a.width, within = slot % a.page_size;
  while (count > 0) {
    const int64_t page = a.table ? a.table[request * a.width + column] : 0;
    const int64_t run = least(count, a.page_size - within);
    if (page >= 0 && page < pages) {
      const int64_t first = (page * a.page_size + within) * size;
      for (int64_t i = 0; i < run; ++i) offsets[i] = first + i * size;
    } else {
      for (int64_t i = 0; i < run; ++i) offsets[i] = kNoPage;
    }
    offsets += run, count -= run, within = 0;
    if (++column == a.width) column = 0;
  }
}

inline const float* projected(const Attention& a, int64_t token, int64_t head) {
  return a.qkv + (token * (a.heads + 2 * a.kv_heads) + head) * a.dim;
}

// Normalises a query or a key, applies RoPE, and rounds it.
template <typename Element>
void rotate(const Attention& a, int64_t token, int64_t head, const float* norm, Element* to) {
  const float* x = projected(a, token, head);
  const float scale = norm ? inverse_rms(x, a.dim, a.epsilon) : 1;
  const int64_t half = a.dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Vec low = load(x + i, left), high = load(x + half + i, left);
    if (norm) {
      low = low * scale * load(norm + i, left);
      high = high * scale * load(norm + half + i, left);
    }
    const Vec cos = load(a.cos + token * half + i, left), sin = load(a.sin + token * half + i, left);
    store(to + i, low * cos - high * sin, left);
    store(to + half + i, high * cos + low * sin, left);
  }
}

template <typename Element>
void write_node(const void* context, int64_t index, bool) {
  const Attention& a = *static_cast<const Attention*>(context);
  const int64_t token = a.tokens[index], request = token / a.nodes;
  int64_t at;
  locate(a, request, a.start[request] + token % a.nodes, 1, &at);
  if (at == kNoPage) return;
  float* key = static_cast<float*>(thread_scratch(4 * a.dim));
  for (int64_t head = 0; head < a.kv_heads; ++head) {
    rotate(a, token, a.heads + head, a.key_norm, key);
    const float* value = projected(a, token, a.heads + a.kv_heads + head);
    store_entry(cache_head<Element>(a, request, 0, head) + at, key, a.dim);
    store_entry(cache_head<Element>(a, request, 1, head) + at, value, a.dim);
  }
}

// Up to kQueries queries, and what has been worked out about them. Their slots are counted from the
// first that any of them sees.
struct QueryGroup {
  int count;
  int64_t shared, start, end;  // all see from `shared` to below `start`, and none from `end` on
  float* out[kQueries];
  Word* queries;     // [step][kQueries]
  int64_t* offsets;  // [slot], from `locate`
  uint32_t* seen;    // [slot]: a bit for each query that sees it; not set where all do
  float* weights;    // [slot][kQueries]
  int64_t stride;    // the head's width, rounded up to whole vectors
  float* values;     // [slot of a tile][stride]
  float* sums;       // [kQueries][stride]
  alignas(64) float totals[kQueries];
};

SPECJAX_INLINE void prefetch(const void* from, int64_t bytes) {
  for (int64_t byte = 0; byte < bytes; byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + byte));
  }
}

// Scores [Slots][kQueries] of the keys at the offsets `at`.
template <int Slots, int Vectors, typename Element>
SPECJAX_INLINE void score_tile(const QueryGroup& g, const Element* keys, const int64_t* at, int64_t dim,
                               float* scores, Prefetch ahead) {
  if constexpr (kWidenedKeys<Element>) {
    for (int64_t first = 0; first < dim; first += kWidenedDims) {
      const int64_t size = least(kWidenedDims, dim - first);
      alignas(64) float widened[Slots * kWidenedDims];
      for (int64_t k = 0; k < size; k += kLanes) {
        SPECJAX_ROLLED
        for (int i = 0; i < Slots; ++i) {
          store(widened + i * kWidenedDims + k, load_entry(keys + at[i], dim, first + k, size - k));
        }
      }
      for (int lane = 0; lane < g.count; lane += Vectors * kLanes) {
        multiply_tile<float, Slots, Vectors, kQueries>(
            reinterpret_cast<const Word*>(widened), kWidenedDims, g.queries + first * kQueries + lane, size,
            scores + lane, first > 0, {ahead.address + first * ahead.stride, ahead.stride / 2});
      }
    }
  } else {
    int64_t words[Slots];
    for (int i = 0; i < Slots; ++i) words[i] = uint64_t(at[i]) / kPerWord<Element>;
    for (int lane = 0; lane < g.count; lane += Vectors * kLanes) {
      multiply_tile<Element, Slots, Vectors, kQueries>(reinterpret_cast<const Word*>(keys), words,
                                                        g.queries + lane, dim / kPerWord<Element>,
                                                        scores + lane, false, ahead);
    }
  }
}

template <int Vectors, typename Element>
void score(const Attention& a, const Element* keys, const Element* values, QueryGroup& g) {
  constexpr int kSlots = kScoreSums / Vectors;
  const int64_t end = g.end, bytes = a.entry_size * sizeof(Element), lead = ceil_div(4096, bytes);
  for (int64_t slot = 0; slot < end; slot += kSlots) {
    with_constant<kSlots>(least(kSlots, end - slot), [&](auto slots) {
      const int64_t* at = g.offsets + slot;
      const auto later_key = [&](int i) { return keys + g.offsets[least(slot + lead + i, end - 1)]; };
      Prefetch ahead{reinterpret_cast<uintptr_t>(values + *at), 0};
      if (at[slots.value - 1] - at[0] == (slots.value - 1) * a.entry_size) {
        // These are neighbours in memory, so the tile can fetch their values as it goes.
        ahead.stride = least(sizeof(Element), 2) * slots.value;
        prefetch(later_key(0), slots.value * bytes);
      } else {
        for (int i = 0; i < slots.value; ++i) {
          prefetch(later_key(i), bytes);
          prefetch(values + at[i], bytes);
        }
      }
      score_tile<slots.value, Vectors>(g, keys, at, a.dim, g.weights + slot * kQueries, ahead);
    });
  }
}

// Turns scores into weights that still have to be divided by their totals.
inline void soften(QueryGroup& g, float scale) {
  for (int lane = 0; lane < g.count; lane += kLanes) {
    Bits own{};
    for (int i = 0; i < kLanes; ++i) own[i] = 1u << (lane + i);
    float* column = g.weights + lane;
    const auto mask = [&](int64_t slot) {
      float* at = column + slot * kQueries;
      store(at, select((own & g.seen[slot]) != 0, load(at), splat(-kInfinity)));
    };
    for (int64_t slot = 0; slot < g.shared; ++slot) mask(slot);
    for (int64_t slot = g.start; slot < g.end; ++slot) mask(slot);
    Vec peak = splat(-kInfinity), total{};
    const int64_t end = g.end;
    for (int64_t slot = 0; slot < end; ++slot) peak = larger(load(column + slot * kQueries), peak);
    for (int64_t slot = 0; slot < end; ++slot) {
      const Vec weight = exponential((load(column + slot * kQueries) - peak) * scale);
      store(column + slot * kQueries, weight);
      total += weight;
    }
    store(g.totals + lane, total);
  }
}

// Adds a tile of values, from slot `begin` to below `end`, to the sums of Queries queries from
// `query` on, in Vectors vectors from `column` on.
template <int Queries, int Vectors>
SPECJAX_INLINE void mix(const QueryGroup& g, int64_t begin, int64_t end, int query, int64_t column) {
  const int64_t stride = g.stride;
  const float *values = g.values + column, *weights = g.weights + begin * kQueries + query;
  float* kept = g.sums + query * stride + column;
  Vec sums[Queries][Vectors];
  SPECJAX_UNROLL
  for (int q = 0; q < Queries; ++q) {
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[q][v] = load(kept + q * stride + v * kLanes);
  }
  const auto add_next = [&](uint32_t seen) __attribute__((always_inline)) {
    Vec value[Vectors];
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) value[v] = load(values + v * kLanes);
    SPECJAX_UNROLL
    for (int q = 0; q < Queries; ++q) {
      if (!(seen >> q & 1)) continue;  // a weight of zero would not stop a NaN
      const Vec weight = splat(weights[q]);
      SPECJAX_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[q][v] = multiply_add(weight, value[v], sums[q][v]);
    }
    values += stride, weights += kQueries;
  };
  int64_t slot = begin;
  for (; slot < least(g.shared, end); ++slot) add_next(g.seen[slot] >> query);
  for (const int64_t stop = least(g.start, end); slot < stop; ++slot) add_next(~0u);
  for (; slot < end; ++slot) add_next(g.seen[slot] >> query);
  SPECJAX_UNROLL
  for (int q = 0; q < Queries; ++q) {
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) store(kept + q * stride + v * kLanes, sums[q][v]);
  }
}

inline void mix_tile(const QueryGroup& g, int64_t begin, int64_t end) {
  constexpr int kWide = kValueVectors * kLanes;
  for (int query = 0; query < g.count; query += kValueQueries) {
    with_constant<kValueQueries>(least(kValueQueries, g.count - query), [&](auto queries) {
      int64_t i = 0;
      for (; i + kWide <= g.stride; i += kWide) mix<queries.value, kValueVectors>(g, begin, end, query, i);
      for (; i < g.stride; i += kLanes) mix<queries.value, 1>(g, begin, end, query, i);
    });
  }
}

// Each value is read from the cache once, for all the queries.
template <typename Element>
void mix_all(const QueryGroup& g, const Element* values, int64_t dim) {
  const int64_t stride = g.stride, tile = ceil_div(kValueTile, stride);
  memset(g.sums, 0, 4 * g.count * stride);
  for (int64_t begin = 0; begin < g.end; begin += tile) {
    const int64_t end = least(begin + tile, g.end);
    for (int64_t slot = begin; slot < end; ++slot) {
      const Element* entry = values + g.offsets[slot];
      float* to = g.values + (slot - begin) * stride;
      prefetch(values + g.offsets[least(slot + tile, g.end - 1)], dim * sizeof(Element));
      for (int64_t i = 0; i < dim; i += kLanes) store(to + i, load_entry(entry, dim, i, dim - i));
    }
    mix_tile(g, begin, end);
  }
  for (int q = 0; q < g.count; ++q) {
    for (int64_t i = 0; i < dim; i += kLanes) {
      store(g.out[q] + i, load(g.sums + q * stride + i) / g.totals[q], dim - i);
    }
  }
}

// The index in `tokens` of a request's first valid node.
inline int64_t first_row(const Attention& a, int64_t request) {
  int64_t low = 0, high = a.token_count;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (a.tokens[middle] < request * a.nodes) low = middle + 1; else high = middle;
  }
  return low;
}

struct Items {
  const Attention& a;
  int64_t groups;  // for each request and key head; a request with fewer leaves the rest empty
};

// Fills in `seen` and `end` for the queries of `tokens`, whose slots are counted from `origin`.
inline void mark_seen(const Attention& a, const int64_t* tokens, int64_t origin, QueryGroup& g) {
  memset(g.seen, 0, 4 * g.shared);
  memset(g.seen + g.start, 0, 4 * a.nodes);
  for (int q = 0; q < g.count; ++q) {
    for (int64_t slot = a.first[tokens[q]] - origin; slot < g.shared; ++slot) g.seen[slot] |= 1u << q;
    const auto* visible = reinterpret_cast<const uint8_t*>(a.visible) + tokens[q] * a.nodes;
    uint32_t* __restrict seen = g.seen + g.start;
    for (int64_t node = 0, nodes = a.nodes; node < nodes; ++node) seen[node] |= uint32_t{visible[node]} << q;
  }
  for (g.end = g.start + a.nodes; g.end > g.start && !g.seen[g.end - 1];) --g.end;
}

// Points the slots without a page at any memory. Returns a bit for each query that sees one.
inline uint32_t patch_missing(QueryGroup& g) {
  uint32_t lost = 0;
  for (int64_t slot = 0; slot < g.end; ++slot) {
    if (g.offsets[slot] != kNoPage) continue;
    g.offsets[slot] = 0;
    lost |= slot >= g.shared && slot < g.start ? ~0u : g.seen[slot];
  }
  return lost;
}

template <typename Element>
void attend(const void* context, int64_t item, bool) {
  const auto& [a, groups] = *static_cast<const Items*>(context);
  const int64_t request = item / groups / a.kv_heads, head = item / groups % a.kv_heads;
  const int64_t sharing = a.heads / a.kv_heads, first_query = item % groups * kQueries;
  const int64_t first = first_row(a, request), steps = kWidenedKeys<Element> ? a.dim : a.dim / kPerWord<Element>;
  QueryGroup g;
  g.count = least(kQueries, (first_row(a, request + 1) - first) * sharing - first_query);
  if (g.count <= 0) return;

  int64_t tokens[kQueries], origin = a.start[request], shared = 0;
  for (int q = 0; q < g.count; ++q) {
    tokens[q] = a.tokens[first + (first_query + q) / sharing];
    origin = least(origin, a.first[tokens[q]]);
    if (a.first[tokens[q]] > shared) shared = a.first[tokens[q]];
  }
  g.shared = shared - origin;
  g.start = a.start[request] - origin;

  const int64_t slots = g.start + a.nodes, weights = slots * kQueries, queries = steps * kQueries;
  g.stride = ceil_div(a.dim, kLanes) * kLanes;
  const int64_t tile = ceil_div(kValueTile, g.stride) * g.stride, sums = kQueries * g.stride;
  g.values = static_cast<float*>(thread_scratch(4 * (tile + sums + weights + queries + 3 * slots + steps)));
  g.sums = g.values + tile;
  g.weights = g.sums + sums;
  g.queries = reinterpret_cast<Word*>(g.weights + weights);
  g.offsets = reinterpret_cast<int64_t*>(g.queries + queries);
  g.seen = reinterpret_cast<uint32_t*>(g.offsets + slots);
  Word* query = g.seen + slots;
  memset(g.queries, 0, 4 * queries);
  for (int q = 0; q < g.count; ++q) {
    const int64_t query_head = head * sharing + (first_query + q) % sharing;
    g.out[q] = a.out + (tokens[q] * a.heads + query_head) * a.dim;
    rotate(a, tokens[q], query_head, a.query_norm, reinterpret_cast<Query<Element>*>(query));
    Word* lane = g.queries + q;
    for (int64_t step = 0; step < steps; ++step) {
      lane[step * kQueries] = kWidened<Element> ? Word{reinterpret_cast<const Bf16*>(query)[step]} << 16 : query[step];
    }
  }
  mark_seen(a, tokens, origin, g);
  locate(a, request, origin, g.end, g.offsets);
  const uint32_t lost = a.table ? patch_missing(g) : 0;

  const Element* values = cache_head<Element>(a, request, 1, head);
  with_constant<least(kQueries / kLanes, 2)>(g.count > kLanes ? 2 : 1, [&](auto vectors) {
    score<vectors.value>(a, cache_head<Element>(a, request, 0, head), values, g);
  });
  soften(g, a.scale);
  for (int q = 0; q < g.count; ++q) {
    if (lost >> q & 1) g.totals[q] = __builtin_nanf("");
  }
  mix_all(g, values, a.dim);
}

template <typename Element>
void write_and_attend(const Workers& workers, const Attention& a) {
  parallel_for(workers, a.token_count, a.token_count * a.kv_heads * a.dim, write_node<Element>, &a);
  Items items{a, 0};
  int64_t work = 0;
  for (int64_t request = 0; request < a.batch; ++request) {
    const int64_t first = first_row(a, request), nodes = first_row(a, request + 1) - first;
    if (nodes == 0) continue;
    const int64_t groups = ceil_div(nodes * (a.heads / a.kv_heads), kQueries);
    if (groups > items.groups) items.groups = groups;
    work += groups * a.kv_heads * (a.start[request] - a.first[a.tokens[first]] + nodes) * a.dim;
  }
  parallel_for(workers, a.batch * a.kv_heads * items.groups, work, attend<Element>, &items);
}

inline void attention(const Workers& workers, const Attention& a) {
  switch (a.type) {
    case CacheType::kF32: return write_and_attend<float>(workers, a);
    case CacheType::kBf16: return write_and_attend<Bf16>(workers, a);
    case CacheType::kInt8: return write_and_attend<int8_t>(workers, a);
  }
}

}  // namespace
}  // namespace specjax
