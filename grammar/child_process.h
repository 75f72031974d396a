// Does work in other processes, where a crash or a runaway harms nothing.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "base/tiered_queue.h"

namespace conclave::grammar {

struct ChildLimits {
  std::chrono::seconds processor_time;
  size_t added_memory_bytes = 0;
};

// Spawns this program once more, as a launcher with one thread, none of the open files and none of
// the secrets. The launcher forks a child for each question. So a question pays nothing for loading
// the program, whose files may meanwhile be replaced. All of them end when this process does.
// Thread-safe.
class ChildLauncher {
 public:
  using Work = std::function<absl::StatusOr<std::string>(std::string_view question)>;

  // The program's main must call Serve if `subcommand` is its only argument.
  ChildLauncher(std::string subcommand, ChildLimits limits)
      : subcommand_(std::move(subcommand)), limits_(limits) {}
  ~ChildLauncher();

  [[noreturn]] static void Serve(const Work& work);

  // Starts the launcher, unless it is running. Ask does so too.
  absl::Status Start();
  // Waits for what the work returns, or else gives
  // - kDeadlineExceeded if the child used up its processor time,
  // - kAborted if it died otherwise,
  // - kCancelled if `must_yield` said so, which ends the child, and
  // - kUnavailable if there could be no child.
  absl::StatusOr<std::string> Ask(std::string_view question,
                                  const TieredQueue::MustYield& must_yield);

 private:
  absl::StatusOr<std::string> AskOnce(std::string_view question,
                                      const TieredQueue::MustYield& must_yield);

  const std::string subcommand_;
  const ChildLimits limits_;
  Mutex mutex_;
  int launcher_socket_ ABSL_GUARDED_BY(mutex_) = -1;
};

}  // namespace conclave::grammar
