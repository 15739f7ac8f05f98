// A Gated DeltaNet layer between its two projections, along a tree or along its accepted path.
#pragma once

#include <cstdint>

namespace specjax {

// One step of the recurrence.
struct Visit {
  int32_t node;
  int32_t parent;  // the earlier visit whose state it starts from, or -1 for the committed state
  int32_t place;   // where a tree keeps its state for its children, or -1
};

struct DeltaNet {
  // A node's input is queries, keys and values (the channels), then gates, strengths and steps.
  const float* x;            // [batch, nodes, input_size]
  const float* convolution;  // [channels, width]
  const float* log_rate;     // [heads]
  const float* step_bias;    // [heads]
  const float* norm;         // [value_dim]
  const int32_t* start;      // [batch]; 0 means that the committed state is to be ignored
  const Visit* visits;       // [batch, most_visits]
  const int32_t* counts;     // [batch], of visits
  float* window;             // [batch, width - 1, channels], oldest first
  float* memory;             // [batch, heads, key_dim, value_dim]
  // [batch, nodes, heads, value_dim]. If null, the visits are a path, and it is committed.
  float* out;
  int64_t batch, nodes, most_visits, places, heads, key_heads, key_dim, value_dim, width;
  int64_t channels, input_size;
  float epsilon;
};

}  // namespace specjax
