#include "algorithms/kv.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace specjax {
namespace {

constexpr int64_t kBytesPerOperation = 16;

struct Move {
  int64_t from, to;
};

// The moves within one row of the cache.
struct Moves {
  std::vector<Move> list;
  // Whether copying in order overwrites no source, as on a real path through neighbouring slots.
  bool frontwards = true;

  void add(Move move, int64_t slots) {
    if (move.from == move.to) return;
    if (std::min(move.from, move.to) < 0 || std::max(move.from, move.to) >= slots) return;
    frontwards &= move.to < move.from && (list.empty() || list.back().to < move.to);
    list.push_back(move);
  }
};

void move_rows(const Moves& moves, char* plane, int64_t entry_bytes) {
  if (moves.frontwards) {
    for (const auto [from, to] : moves.list) {
      std::memcpy(plane + to * entry_bytes, plane + from * entry_bytes, entry_bytes);
    }
    return;
  }
  std::vector<char> saved(moves.list.size() * entry_bytes);
  for (size_t i = 0; i < moves.list.size(); ++i) {
    std::memcpy(&saved[i * entry_bytes], plane + moves.list[i].from * entry_bytes, entry_bytes);
  }
  for (size_t i = 0; i < moves.list.size(); ++i) {
    std::memcpy(plane + moves.list[i].to * entry_bytes, &saved[i * entry_bytes], entry_bytes);
  }
}

void apply(const Workers& workers, const DenseCache& cache, const std::vector<Moves>& moves) {
  int64_t bytes = 0;
  for (const Moves& row : moves) bytes += row.list.size() * cache.planes * cache.entry_bytes;
  if (bytes == 0) return;
  parallel_for(workers, cache.batch * cache.planes, bytes / kBytesPerOperation, [&](int64_t item) {
    const int64_t request = item / cache.planes, plane = item % cache.planes;
    move_rows(moves[request], cache.slot(request, plane, 0), cache.entry_bytes);
  });
}

}  // namespace

void write_kv(const Workers& workers, const DenseCache& cache, const DenseCache& entries,
              const int32_t* start) {
  if (cache.entry_bytes == 0) return;
  const int64_t items = cache.batch * cache.planes;
  const int64_t work = items * entries.slots * entries.entry_bytes / kBytesPerOperation;
  parallel_for(workers, items, work, [&](int64_t item) {
    const int64_t request = item / cache.planes, plane = item % cache.planes;
    const int64_t first = std::max<int64_t>(start[request], 0);
    const int64_t end = std::min(start[request] + entries.slots, cache.slots);
    if (first >= end) return;
    std::memcpy(cache.slot(request, plane, first),
                entries.slot(request, plane, first - start[request]), (end - first) * cache.entry_bytes);
  });
}

void commit_kv(const Workers& workers, const DenseCache& cache, const int32_t* start,
               const int32_t* path, int64_t width, const int32_t* count) {
  std::vector<Moves> moves(cache.batch);
  for (int64_t b = 0; b < cache.batch; ++b) {
    for (int64_t j = 0; j < std::min<int64_t>(count[b], width); ++j) {
      const int64_t node = path[b * width + j];
      if (node >= 0) moves[b].add({start[b] + node, start[b] + j}, cache.slots);
    }
  }
  apply(workers, cache, moves);
}

void move_kv(const Workers& workers, const DenseCache& cache, const int32_t* sources,
             const int32_t* destinations, int64_t width) {
  std::vector<Moves> moves(cache.batch);
  for (int64_t i = 0; i < cache.batch * width; ++i) {
    moves[i / width].add({sources[i], destinations[i]}, cache.slots);
  }
  apply(workers, cache, moves);
}

}  // namespace specjax
