// Reads and converts matrices on a few threads, ahead of the one that packs them. The disk then
// always has several requests, and never waits for the processor.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <thread>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/mutex.h"
#include "checkpoint/checkpoint.h"

namespace conclave::worker {

class MatrixReader {
 public:
  // Is called for each index below a count, on several threads at once.
  using Read = std::function<absl::Status(size_t index, HostMatrix& out)>;

  MatrixReader(size_t count, Read read);
  // `checkpoint` must outlive the reader.
  MatrixReader(const checkpoint::Checkpoint& checkpoint, const std::vector<model::WeightId>& ids);
  // Waits only for the reads that have begun.
  ~MatrixReader();

  // Gives the matrices in order. Each is valid until the next call of this or of AwaitNext.
  absl::StatusOr<const HostMatrix*> Next();
  // Returns whether Next would now return at once. There must be a matrix left to give.
  bool AwaitNext(std::chrono::steady_clock::time_point until);
  // Whether it has read as far ahead as it can.
  bool IsFull();

 private:
  static constexpr size_t kLanes = 4;

  // Lane i reads every kLanes-th matrix from the i-th on, and holds one at a time.
  struct Lane {
    HostMatrix matrix;
    absl::Status status;
    bool is_filled = false;  // while it is, only the caller of Next touches the other fields
    std::condition_variable changed;
    std::thread thread;
  };

  void Fill(size_t first);
  void TakeBackGiven() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t count_;
  const Read read_;
  size_t given_ = 0;
  Lane* lent_ = nullptr;  // the one whose matrix the caller may be using
  Mutex mutex_;           // also guards each `is_filled`
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::array<Lane, kLanes> lanes_;
};

}  // namespace conclave::worker
