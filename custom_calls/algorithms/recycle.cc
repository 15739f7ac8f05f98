#include "algorithms/recycle.h"

#include <algorithm>
#include <cmath>
#include <functional>

namespace specjax {
namespace {

constexpr int kTokenBits = 20, kOne = (1 << (31 - kTokenBits)) - 1, kMostCount = 1 << 20;
constexpr int kMostCandidates = kMostSources * kSuccessors;

int32_t token_of(int32_t successor) { return successor & ((1 << kTokenBits) - 1); }
float probability_of(int32_t successor) { return static_cast<float>(successor >> kTokenBits) / kOne; }

int32_t successor(int32_t token, float probability) {
  const int32_t weight = static_cast<int32_t>(std::min(probability * kOne + 0.5f, 1.0f * kOne));
  return weight > 0 ? weight << kTokenBits | token_of(token) : 0;
}

Entry look_up(const Entry* table, uint32_t key, int32_t slot) {
  return table[slot].key == key ? table[slot] : Entry{key, 0, {}};
}

Entry mixed(Entry entry, float least_rate, const int32_t* tokens, const float* probs, int count) {
  const float rate = std::max(1 / (static_cast<float>(entry.count) + 1), least_rate);
  int32_t both[2 * kSuccessors] = {};
  for (int j = 0; j < count; ++j) both[kSuccessors + j] = successor(tokens[j], rate * probs[j]);
  for (int i = 0; i < kSuccessors && entry.successors[i] >> kTokenBits > 0; ++i) {
    const int32_t token = token_of(entry.successors[i]);
    float added = 0;
    for (int j = 0; j < count; ++j) {
      if (tokens[j] != token) continue;
      added += probs[j];
      both[kSuccessors + j] = 0;
    }
    both[i] = successor(token, (1 - rate) * probability_of(entry.successors[i]) + rate * added);
  }
  std::partial_sort_copy(both, both + 2 * kSuccessors, entry.successors,
                         entry.successors + kSuccessors, std::greater<>());
  entry.count = std::min(entry.count, kMostCount - 1) + 1;
  return entry;
}

uint32_t murmur_finalizer(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u;
  return x ^ x >> 16;
}

// As in _sampling/noise.py.
float gumbel(const uint32_t* noise, int32_t token) {
  const uint32_t bits = murmur_finalizer(murmur_finalizer(token ^ noise[0]) + noise[1]);
  const float uniform = std::min((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -std::log(-std::log1p(-uniform));
}

void add_feature(float* units, const float* weights, int64_t row, int64_t size, float feature) {
  if (feature == 0) return;
  for (int64_t u = 0; u < size; ++u) units[u] += feature * weights[row * size + u];
}

}  // namespace

void update_successors(Entry* table, const Observations& seen) {
  const auto tells = [&](int64_t node, int64_t source) {
    return seen.recycled[source] ? seen.probs[node * kSuccessors] > 0 : seen.followed[node] >= 0;
  };
  for (int64_t node = 0; node < seen.nodes; ++node) {
    for (int64_t source = 0; source < seen.sources; ++source) {
      const uint32_t key = seen.keys[node * seen.sources + source];
      bool counts = tells(node, source);
      for (int64_t other = 0; counts && other < seen.nodes; ++other) {
        counts = !(seen.keys[other * seen.sources + source] == key &&
                   seen.priority[other] > seen.priority[node] && tells(other, source));
      }
      if (!counts) continue;
      const int32_t slot = seen.slots[node * seen.sources + source];
      const Entry old = look_up(table, key, slot);
      const float rate = seen.rates[source], certain = 1;
      const int64_t first = node * kSuccessors;
      table[slot] = seen.recycled[source]
                        ? mixed(old, rate, seen.predicted + first, seen.probs + first, kSuccessors)
                        : mixed(old, rate, seen.followed + node, &certain, 1);
    }
  }
}

void likeliest_successors(const Entry* table, const Network& network, const DraftContext& context,
                          int64_t count, int32_t* tokens, float* chances) {
  const int64_t sources = network.sources, units = network.units;
  int32_t candidates[kMostCandidates];
  float for_token[kMostCandidates][kMostUnits], for_context[kMostUnits];
  int found = 0;
  for (int64_t source = 0; source < sources; ++source) __builtin_prefetch(table + context.slots[source]);
  std::copy_n(network.bias, units, for_context);
  add_feature(for_context, network.context, 3 * sources, units, context.temperature);
  for (int64_t source = 0; source < sources; ++source) {
    const Entry entry = look_up(table, context.keys[source], context.slots[source]);
    const float n = static_cast<float>(entry.count);
    const float confidence[] = {std::min(n, 1.0f), std::max(n - 1, 0.0f) / (n + 3),
                                probability_of(entry.successors[0])};
    for (int i = 0; i < 3; ++i) {
      add_feature(for_context, network.context, i * sources + source, units, confidence[i]);
    }
    for (const int32_t next : entry.successors) {
      if (next >> kTokenBits <= 0) continue;
      const int index = std::find(candidates, candidates + found, token_of(next)) - candidates;
      if (index == found) {
        candidates[found++] = token_of(next);
        std::fill_n(for_token[index], units, 0.0f);
      }
      add_feature(for_token[index], network.token, source, units, std::sqrt(probability_of(next)));
    }
  }

  float scores[kMostCandidates], best = for_context[0];
  for (int i = 0; i < found; ++i) {
    const int32_t token = candidates[i], *end = context.window + kWindow;
    const float noise = context.temperature > 0 ? gumbel(context.noise, token) : 0;
    const float features[] = {context.temperature * noise / 4, 1.0f * (token == context.window[0]),
                              1.0f * (std::find(context.window, end, token) != end)};
    for (int f = 0; f < 3; ++f) add_feature(for_token[i], network.token, sources + f, units, features[f]);
    scores[i] = for_token[i][0];
    for (int64_t u = 1; u < units; ++u) {
      scores[i] += std::max(for_token[i][u] + for_context[u], 0.0f) * network.out[u - 1];
    }
    best = std::max(best, scores[i]);
  }
  float total = std::exp(for_context[0] - best);  // the target picks none of them
  for (int i = 0; i < found; ++i) total += scores[i] = std::exp(scores[i] - best);
  for (int64_t rank = 0; rank < count; ++rank) {
    const int i = std::max_element(scores, scores + found) - scores;
    tokens[rank] = rank < found ? candidates[i] : -1;
    chances[rank] = rank < found ? scores[i] / total : 0;
    if (rank < found) scores[i] = -1;
  }
}

}  // namespace specjax
