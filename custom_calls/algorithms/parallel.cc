#include "algorithms/parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

namespace specjax {
namespace {

constexpr int64_t kWorkPerThread = 1 << 14;

// Each thread starts on a contiguous share of the items, so that it streams through memory, and
// then helps with the others' shares. No item waits for a thread that has not started: the caller
// itself runs on the pool, and may be its only thread.
class Loop {
 public:
  Loop(int threads, int64_t items, LoopBody body, const void* context)
      : shares_(threads), unfinished_(items), body_(body), context_(context) {
    for (int i = 0; i < threads; ++i) {
      shares_[i].next = items * i / threads;
      shares_[i].end = items * (i + 1) / threads;
    }
  }

  void work() {
    const size_t own = joined_++;
    int64_t done = 0;
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(own + i) % shares_.size()];
      for (int64_t item; (item = share.next++) < share.end; ++done) body_(context_, item, done == 0);
    }
    unfinished_ -= done;
  }

  bool finished() const { return unfinished_ == 0; }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Share> shares_;
  std::atomic<size_t> joined_{0};
  std::atomic<int64_t> unfinished_;
  LoopBody body_;
  const void* context_;
};

}  // namespace

void parallel_for(const Workers& workers, int64_t items, int64_t work, LoopBody body,
                  const void* context) {
  const int threads = std::min({int64_t{workers.count}, items, work / kWorkPerThread});
  if (threads <= 1) {
    for (int64_t item = 0; item < items; ++item) body(context, item, item == 0);
    return;
  }
  const auto loop = std::make_shared<Loop>(threads, items, body, context);
  for (int i = 1; i < threads; ++i) workers.schedule(workers.pool, [loop] { loop->work(); });
  loop->work();
  while (!loop->finished()) std::this_thread::yield();
}

}  // namespace specjax
