// The kernels that are compiled once for each instruction set, and the choice among them.
//
// Every kernel computes a token's result in an order that depends on that token alone, never on how
// many tokens there are or which thread took it. That is what makes logits bit-identical whatever
// the shape of the pass.
#pragma once

#include <cstdint>

#include "algorithms/delta_net.h"
#include "algorithms/parallel.h"
#include "algorithms/quantized.h"
#include "algorithms/sglang.h"
#include "algorithms/weight_format.h"

namespace specjax {

enum class CacheType { kF32, kBf16, kInt8 };

// One layer's attention, for the valid nodes of a block. A request's slots fill its `width` pages
// and then wrap around. Without a block table, its one page is its row of the cache.
struct Attention {
  const float* qkv;  // [batch, nodes, heads + 2 * kv_heads, dim]
  const float* cos;  // [batch, nodes, dim / 2]
  const float* sin;
  const float* query_norm;  // [dim], or null
  const float* key_norm;
  const int32_t* start;  // [batch]
  const bool* visible;   // [batch, nodes, nodes]
  const int32_t* first;  // [batch, nodes], from 0 to start: the first committed slot that a node sees
  const int32_t* table;  // [batch, width], any values; or null
  void* cache;           // [batch, layers, 2, kv_heads, slots, entry_size]; with a table, one row for all
  float* out;            // [batch, nodes, heads, dim]
  const int32_t* tokens;  // the valid nodes as request * nodes + node, ascending
  int64_t token_count, batch, nodes, heads, kv_heads, dim, layers, layer, slots, width, page_size;
  int64_t entry_size;  // `dim`, and for int8 the four bytes of a scale
  float epsilon, scale;
  CacheType type;
};

struct Kernels {
  const WeightFormat* formats;  // ends with one whose name is null
  void (*attention)(const Workers&, const Attention&);
  // out = residual + norm(x), for one token.
  void (*add_normed)(const float* residual, const float* x, const float* norm, float epsilon,
                     int64_t size, float* out);
  void (*delta_net)(const Workers&, const DeltaNet&);
  // The lowest index of the largest value, or -1 given a NaN or no finite value.
  int32_t (*argmax)(const float* logits, int64_t size);
  // The k largest in descending order, ties to the lower index. NaN counts as -inf.
  void (*top_k)(const float* logits, int64_t size, int64_t k, float* values, int32_t* indices);
  // Null, or a quicker way to a tree's mask, links and depths (in `positions`). It returns false,
  // and leaves them undefined, if the tree is malformed or too large for it.
  bool (*small_tree)(const sglang::Selection&, bool* mask, const sglang::TreeIndices&);
};

extern const Kernels kAmx, kAvx512, kVnni, kAvx2, kPortable;

// From the best set that this CPU runs, unless `specjax_use_instruction_set` named another.
const Kernels& kernels();
const QuantizedKernels& quantized_kernels();

// At least `bytes` of 64-byte aligned memory that belongs to the calling thread. The contents
// last until the thread asks for more than it has.
void* thread_scratch(int64_t bytes);

}  // namespace specjax
