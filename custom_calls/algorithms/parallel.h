// A fork-join loop over a thread pool that the caller owns.
#pragma once

#include <cstdint>
#include <functional>

namespace specjax {

using Task = std::function<void()>;

struct Workers {
  int count;  // threads in the pool; the caller may be one of them
  void* pool;
  void (*schedule)(void* pool, Task task);
};

// `first` is true for the first item that a thread takes in one loop: the time to fill its scratch.
using LoopBody = void (*)(const void* context, int64_t item, bool first);

// Runs `body` for every item below `items` and returns when all are done. `work` is a rough count
// of the loop's simple operations, and decides how many threads are worth waking.
void parallel_for(const Workers& workers, int64_t items, int64_t work, LoopBody body,
                  const void* context);

template <typename Body>
void parallel_for(const Workers& workers, int64_t items, int64_t work, const Body& body) {
  const LoopBody call = [](const void* context, int64_t item, bool) {
    (*static_cast<const Body*>(context))(item);
  };
  parallel_for(workers, items, work, call, &body);
}

}  // namespace specjax
