// The gated delta rule, one head at a time, so that a head's states stay in the cache for all nodes.
//
// A pass and its commit run the same step, so a state is the same to the last bit however its
// tokens were split into rounds.
#pragma once

#include "algorithms/delta_net.h"
#include "algorithms/kernels.h"
#include "algorithms/simd/vector.h"

namespace specjax {
namespace {

constexpr int kStripVectors = 4;       // columns of a state that are updated together
constexpr float kLengthEpsilon = 1e-6f;  // the architecture's, whatever the norms' epsilon is

SPECJAX_INLINE Vec silu_of(Vec x) { return x / (1.0f + exponential(-x)); }

// The input `back` steps before a visit's own, or null before the text begins.
inline const float* earlier_input(const DeltaNet& d, int64_t request, int64_t visit, int64_t back) {
  const Visit* visits = d.visits + request * d.most_visits;
  for (; back > 0 && visit >= 0; --back) visit = visits[visit].parent;
  if (visit >= 0) return d.x + (request * d.nodes + visits[visit].node) * d.input_size;
  if (d.start[request] == 0) return nullptr;
  return d.window + ((request + 1) * (d.width - 1) - 1 - back) * d.channels;
}

// `size` channels from `first` on, after the convolution and its activation.
inline void convolve(const DeltaNet& d, int64_t request, int64_t visit, int64_t first, int64_t size,
                     float* to) {
  memset(to, 0, size * sizeof(float));
  for (int64_t tap = 0; tap < d.width; ++tap) {
    const float* input = earlier_input(d, request, visit, d.width - 1 - tap);
    if (!input) continue;
    const float* weights = d.convolution + first * d.width + tap;
    for (int64_t i = 0; i < size; ++i) to[i] += weights[i * d.width] * input[first + i];
  }
  for (int64_t i = 0; i < size; i += kLanes) store(to + i, silu_of(load(to + i, size - i)), size - i);
}

// Gives a vector the length `rms * sqrt(size)`.
inline void set_rms(float* vector, int64_t size, float rms) {
  const float factor = rms * inverse_rms(vector, size, kLengthEpsilon / size);
  for (int64_t i = 0; i < size; ++i) vector[i] *= factor;
}

struct DeltaStep {
  const float *query, *key, *value;
  float decay, strength;
  const float* from;
  float* to;   // may be `from`, or null
  float* out;  // may be null
};

// Columns of the state are independent. The last of the vectors has `tail` of them.
template <int Vectors>
SPECJAX_INLINE void update_strip(const DeltaNet& d, const DeltaStep step, int64_t column,
                                 int64_t tail) {
  const int64_t rows = d.key_dim, stride = d.value_dim;
  const auto lanes = [&](int v) { return v + 1 < Vectors ? kLanes : tail; };
  Vec change[Vectors] = {}, read[Vectors] = {};
  for (int64_t i = 0; i < rows; ++i) {
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec held = load(step.from + i * stride + column + v * kLanes, lanes(v));
      change[v] = multiply_add(held, splat(step.key[i]), change[v]);
    }
  }
  SPECJAX_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Vec value = load(step.value + column + v * kLanes, lanes(v));
    change[v] = (value - change[v] * step.decay) * step.strength;
  }
  for (int64_t i = 0; i < rows; ++i) {
    const Vec key = splat(step.key[i]), query = splat(step.query[i]);
    SPECJAX_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t at = i * stride + column + v * kLanes;
      const Vec held = multiply_add(change[v], key, load(step.from + at, lanes(v)) * step.decay);
      if (step.to) store(step.to + at, held, lanes(v));
      read[v] = multiply_add(held, query, read[v]);
    }
  }
  if (!step.out) return;
  SPECJAX_UNROLL
  for (int v = 0; v < Vectors; ++v) store(step.out + column + v * kLanes, read[v], lanes(v));
}

inline void update_state(const DeltaNet& d, const DeltaStep& step) {
  int64_t column = 0;
  for (; column + kStripVectors * kLanes <= d.value_dim; column += kStripVectors * kLanes) {
    update_strip<kStripVectors>(d, step, column, kLanes);
  }
  for (; column < d.value_dim; column += kLanes) {
    update_strip<1>(d, step, column, d.value_dim - column);
  }
}

inline void normalise_and_gate(const DeltaNet& d, const float* gate, float* out) {
  const float scale = inverse_rms(out, d.value_dim, d.epsilon);
  for (int64_t i = 0; i < d.value_dim; i += kLanes) {
    const int64_t left = d.value_dim - i;
    const Vec normal = load(out + i, left) * scale * load(d.norm + i, left);
    store(out + i, normal * silu_of(load(gate + i, left)), left);
  }
}

inline float softplus(float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }

void run_delta_head(const void* context, int64_t item, bool) {
  const DeltaNet& d = *static_cast<const DeltaNet*>(context);
  const int64_t request = item / d.heads, head = item % d.heads, size = d.key_dim * d.value_dim;
  if (d.counts[request] == 0) return;
  const int64_t floats = d.places * size + 2 * d.key_dim + d.value_dim;
  float* const places = static_cast<float*>(thread_scratch(floats * sizeof(float)));
  float *const query = places + d.places * size, *const key = query + d.key_dim;
  float* const value = key + d.key_dim;

  float* committed = d.memory + item * size;
  if (d.start[request] == 0) {
    if (d.out) committed = places;
    memset(committed, 0, size * sizeof(float));
  }
  const Visit* visits = d.visits + request * d.most_visits;
  const int64_t keys = d.key_heads * d.key_dim, own = head / (d.heads / d.key_heads) * d.key_dim;
  for (int64_t i = 0; i < d.counts[request]; ++i) {
    convolve(d, request, i, own, d.key_dim, query);
    convolve(d, request, i, keys + own, d.key_dim, key);
    convolve(d, request, i, 2 * keys + head * d.value_dim, d.value_dim, value);
    set_rms(query, d.key_dim, 1.0f / d.key_dim);
    set_rms(key, d.key_dim, 1 / __builtin_sqrtf(d.key_dim));

    const Visit visit = visits[i];
    const int64_t token = request * d.nodes + visit.node;
    const float* gates = d.x + token * d.input_size + d.channels;
    const float* scalars = gates + d.heads * d.value_dim + head;
    const float time = softplus(scalars[d.heads] + d.step_bias[head]);
    const float decay = __builtin_expf(-__builtin_expf(d.log_rate[head]) * time);
    const float strength = 1 / (1 + __builtin_expf(-scalars[0]));
    DeltaStep step{query, key, value, decay, strength, committed, committed, nullptr};
    if (d.out) {
      if (visit.parent >= 0) step.from = places + visits[visit.parent].place * size;
      step.to = visit.place < 0 ? nullptr : places + visit.place * size;
      step.out = d.out + (token * d.heads + head) * d.value_dim;
    }
    update_state(d, step);
    if (d.out) normalise_and_gate(d, gates + head * d.value_dim, step.out);
  }
}

// Oldest first, since an entry comes from a later one or from the block.
inline void slide_window(const DeltaNet& d, int64_t request) {
  for (int64_t i = 0; i < d.width - 1; ++i) {
    float* to = d.window + (request * (d.width - 1) + i) * d.channels;
    if (const float* from = earlier_input(d, request, d.counts[request] - 1, d.width - 2 - i)) {
      memcpy(to, from, d.channels * sizeof(float));
    } else {
      memset(to, 0, d.channels * sizeof(float));
    }
  }
}

void delta_net(const Workers& workers, const DeltaNet& d) {
  int64_t visits = 0;
  for (int64_t request = 0; request < d.batch; ++request) visits += d.counts[request];
  const int64_t work = visits * d.heads * d.key_dim * d.value_dim;
  parallel_for(workers, d.batch * d.heads, work, run_delta_head, &d);
  // Heads share the window, so it moves only when all have read it.
  for (int64_t request = 0; request < d.batch && !d.out; ++request) {
    if (d.counts[request] > 0) slide_window(d, request);
  }
}

}  // namespace
}  // namespace specjax
