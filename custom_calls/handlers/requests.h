// For handlers whose buffers hold one row for each request.
#pragma once

#include <algorithm>

#include "handlers/handler.h"

namespace specjax {

// Runs `body` for each request, where one takes about `work` simple operations. Threads claim
// runs of requests, since a claim costs as much as a small request.
template <typename Body>
void for_each_request(ffi::ThreadPool& pool, int64_t batch, int64_t work, const Body& body) {
  constexpr int64_t kWorkPerRun = 1 << 12;
  const int64_t run = kWorkPerRun / (work + 1) + 1;
  const auto run_from = [&](int64_t first) {
    for (int64_t b = first; b < std::min(batch, first + run); ++b) body(b);
  };
  if (batch <= run) return run_from(0);
  parallel_for(workers_of(pool), (batch + run - 1) / run, batch * work,
               [&](int64_t item) { run_from(item * run); });
}

}  // namespace specjax
