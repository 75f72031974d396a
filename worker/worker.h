// A worker: one rank, for whichever coordinator answers at an address.
#pragma once

#include <chrono>
#include <memory>

#include <absl/status/status.h>

#include "base/mutex.h"
#include "worker/health/vitals.h"
#include "worker/worker_options.h"

namespace conclave::worker {

struct WorkerState;

class Worker {
 public:
  // The options' device is "cpu" or "cuda". `vitals` must outlive the worker.
  Worker(WorkerOptions options, Vitals& vitals);
  ~Worker();

  // Returns OK once the worker has drained, or else an error that it cannot go on after and has
  // told the coordinator. If it loses the coordinator it keeps its weights and joins again. The
  // process must ignore SIGPIPE.
  absl::Status Run();

  // Asks the coordinator to take over the worker's experts and requests, and returns the longest
  // that this should take. That is 0 if it has none, and Run may then be in a load or a dial that
  // it cannot leave. May be called from any thread.
  std::chrono::milliseconds Drain();

 private:
  // Returns false, and does nothing, if the worker is draining and `link` is not null.
  bool Attach(CoordinatorLink* link);

  WorkerOptions options_;
  const std::unique_ptr<WorkerState> state_;
  Mutex mutex_;
  CoordinatorLink* link_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace conclave::worker
