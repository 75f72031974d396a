// Lets offloaded work give its thread back when it finds that it needs something slow.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "base/tiered_queue.h"

namespace conclave::net {

// The work is run once to learn its errand, and again when that has been done on other threads.
class Detour {
 public:
  using Result = absl::StatusOr<std::string>;
  // Gives kCancelled if it stopped because it had to yield. It must own all that it uses.
  using Errand = std::function<Result(const TieredQueue::MustYield& must_yield)>;

  // For the work, which may have one errand. The first run gets an error, with which it should
  // return, and the second gets the errand's result. Outside Run, this does the errand itself.
  static Result Take(size_t errand_bytes, Errand errand);

  // Returns false if `work` needs its errand to be done.
  bool Run(const std::function<void()>& work);
  size_t errand_bytes() const { return errand_bytes_; }
  // As a TieredQueue::Job.
  bool DoErrand(const TieredQueue::MustYield& must_yield);
  // Makes kCancelled the result, without doing the errand.
  void Cancel();

 private:
  Errand errand_;
  size_t errand_bytes_ = 0;
  std::optional<Result> result_;
};

}  // namespace conclave::net
