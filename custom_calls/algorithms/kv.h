// Updates of a dense cache, in place. A slot out of range is never read or written.
#pragma once

#include <cstdint>

#include "algorithms/parallel.h"

namespace specjax {

// Any cache, seen as [batch, planes, slots, entry_bytes]: planes are layers, heads and the like.
struct DenseCache {
  char* data;
  int64_t batch, planes, slots, entry_bytes;

  char* slot(int64_t request, int64_t plane, int64_t index) const {
    return data + ((request * planes + plane) * slots + index) * entry_bytes;
  }
};

// Copies entry t of `entries`, which differs from `cache` only in its slots, to slot start + t.
void write_kv(const Workers& workers, const DenseCache& cache, const DenseCache& entries,
              const int32_t* start);

// Moves slot start + path[j] to start + j for j below count. `path` is [batch, width].
void commit_kv(const Workers& workers, const DenseCache& cache, const int32_t* start,
               const int32_t* path, int64_t width, const int32_t* count);

// Moves slot sources[j] to destinations[j], as if all were read first. Both are [batch, width].
void move_kv(const Workers& workers, const DenseCache& cache, const int32_t* sources,
             const int32_t* destinations, int64_t width);

}  // namespace specjax
