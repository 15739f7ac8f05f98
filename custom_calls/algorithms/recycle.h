// Recycle's tables, and the network that weighs them. drafters/_successors.py and _chances.py are
// the definition; these spend nothing on padding.
#pragma once

#include <cstdint>

namespace specjax {

constexpr int kSuccessors = 6, kWindow = 8, kMostSources = 32, kMostUnits = 64;

struct Entry {
  uint32_t key;
  int32_t count;
  int32_t successors[kSuccessors];  // each a probability above a token's bits, descending
};

// One request's nodes, each with a key and a slot of `table` for every source.
struct Observations {
  int64_t nodes, sources;
  const uint32_t* keys;      // [nodes, sources]
  const int32_t* slots;      // [nodes, sources]
  const int32_t* priority;   // [nodes]: of nodes with one key, only the highest counts
  const int32_t* followed;   // [nodes]: the text's next token, or -1
  const int32_t* predicted;  // [nodes, kSuccessors]
  const float* probs;        // [nodes, kSuccessors]; all 0 where nothing is predicted
  const bool* recycled;      // [sources]: whether it learns from `predicted`, or from `followed`
  const float* rates;        // [sources]
};

void update_successors(Entry* table, const Observations& seen);

// Unit 0 is linear, and the others are the hidden layer.
struct Network {
  int64_t sources, units;
  const float* token;    // [sources + 3, units]
  const float* context;  // [3 * sources + 1, units]
  const float* bias;     // [units]
  const float* out;      // [units - 1]
};

struct DraftContext {
  const uint32_t* keys;   // [sources]
  const int32_t* slots;   // [sources]
  const int32_t* window;  // [kWindow], newest first
  const uint32_t* noise;  // [2], from `hash_counter`
  float temperature;
};

// The `count` likeliest next tokens and their chances. A chance of 0 is padding.
void likeliest_successors(const Entry* table, const Network& network, const DraftContext& context,
                          int64_t count, int32_t* tokens, float* chances);

}  // namespace specjax
