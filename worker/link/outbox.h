// Passes messages for the coordinator from the threads that make them to the one that writes them.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>

#include <absl/functional/function_ref.h>

#include "conclave/control/control.pb.h"
#include "worker/link/reused_message.h"

namespace conclave::worker {

// A message takes the memory of one that has been written, so while the writer keeps up nothing is
// allocated. Thread-safe.
class Outbox {
 public:
  // Queues the message that `fill` makes of an empty one.
  void Push(absl::FunctionRef<void(control::WorkerMessage&)> fill);
  // Waits for the oldest message and calls `write` with it. Returns false instead once the outbox
  // is closed and empty.
  bool WriteNext(absl::FunctionRef<void(const control::WorkerMessage&)> write);
  void Close();

 private:
  using Messages = std::list<ReusedMessage<control::WorkerMessage>>;

  std::mutex mutex_;  // guards every field
  std::condition_variable changed_;
  Messages queued_;
  Messages spare_;
  bool closed_ = false;
};

}  // namespace conclave::worker
