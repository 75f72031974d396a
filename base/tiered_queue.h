// For work whose cost is known only by doing it, such as compiling a client's grammar.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <deque>
#include <functional>
#include <vector>

#include "base/task_queue.h"

namespace conclave {

// Every job starts in the first tier. One that has used up its tier's allowance while another waits
// there is asked to stop, and starts again in the next tier. So cheap jobs never wait for the whole
// of a costly one, and no work is repeated while there are threads to spare. Thread-safe.
class TieredQueue {
 public:
  struct Tier {
    size_t threads;
    int niceness;
    std::chrono::milliseconds allowance{};  // the last tier has no limit
  };
  // Whether a job must stop, given the processor time that this attempt has taken.
  using MustYield = std::function<bool(std::chrono::nanoseconds spent)>;
  // Asks now and then, and returns false if it stopped for that reason.
  using Job = std::function<bool(const MustYield& must_yield)>;

  static bool NeverYield(std::chrono::nanoseconds /*spent*/) { return false; }

  explicit TieredQueue(std::vector<Tier> tiers);
  ~TieredQueue() { Close(); }

  // `size` is as in TaskQueue.
  void Post(size_t size, Job job) { PostTo(0, size, std::move(job)); }
  // Asks the running jobs to stop, waits for them, and starts no others.
  void Close();

 private:
  void PostTo(size_t tier, size_t size, Job job);

  const std::vector<Tier> tiers_;
  std::atomic<bool> closing_ = false;
  std::deque<TaskQueue> queues_;  // one for each tier
};

}  // namespace conclave
