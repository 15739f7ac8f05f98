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

// One request's moves, by ascending destination.
struct Moves {
  std::vector<Move> list;
  // A real path only moves rows towards the front, where copying in order overwrites no source.
  bool frontwards = true;
};

Moves plan_moves(int64_t slots, int64_t start, const int32_t* path, int64_t count) {
  Moves moves;
  for (int64_t j = 0; j < count; ++j) {
    const Move move{start + path[j], start + j};
    if (path[j] < 0 || move.from == move.to) continue;
    if (std::min(move.from, move.to) < 0 || std::max(move.from, move.to) >= slots) continue;
    moves.list.push_back(move);
    moves.frontwards &= move.to < move.from;
  }
  return moves;
}

void move_rows(const Moves& moves, char* plane, int64_t row_bytes) {
  if (moves.frontwards) {
    for (const auto [from, to] : moves.list) {
      std::memcpy(plane + to * row_bytes, plane + from * row_bytes, row_bytes);
    }
    return;
  }
  std::vector<char> saved(moves.list.size() * row_bytes);
  for (size_t i = 0; i < moves.list.size(); ++i) {
    std::memcpy(&saved[i * row_bytes], plane + moves.list[i].from * row_bytes, row_bytes);
  }
  for (size_t i = 0; i < moves.list.size(); ++i) {
    std::memcpy(plane + moves.list[i].to * row_bytes, &saved[i * row_bytes], row_bytes);
  }
}

}  // namespace

void write_kv(const Workers& workers, const DenseCache& cache, const DenseCache& rows,
              const int32_t* start) {
  if (cache.row_bytes == 0) return;
  const int64_t items = cache.batch * cache.planes;
  const int64_t work = items * rows.slots * rows.row_bytes / kBytesPerOperation;
  parallel_for(workers, items, work, [&](int64_t item) {
    const int64_t request = item / cache.planes, plane = item % cache.planes;
    const int64_t first = std::max<int64_t>(start[request], 0);
    const int64_t end = std::min(start[request] + rows.slots, cache.slots);
    if (first >= end) return;
    std::memcpy(cache.slot(request, plane, first),
                rows.slot(request, plane, first - start[request]), (end - first) * cache.row_bytes);
  });
}

void commit_kv(const Workers& workers, const DenseCache& cache, const int32_t* start,
               const int32_t* path, int64_t width, const int32_t* count) {
  std::vector<Moves> moves(cache.batch);
  int64_t moved = 0;
  for (int64_t b = 0; b < cache.batch; ++b) {
    const int64_t steps = std::min<int64_t>(count[b], width);
    moves[b] = plan_moves(cache.slots, start[b], path + b * width, steps);
    moved += moves[b].list.size();
  }
  const int64_t bytes = moved * cache.planes * cache.row_bytes;
  if (bytes == 0) return;
  parallel_for(workers, cache.batch * cache.planes, bytes / kBytesPerOperation, [&](int64_t item) {
    const int64_t request = item / cache.planes, plane = item % cache.planes;
    move_rows(moves[request], cache.slot(request, plane, 0), cache.row_bytes);
  });
}

}  // namespace specjax
