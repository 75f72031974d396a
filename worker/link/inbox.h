// Passes the coordinator's messages from the thread that receives them to the one that steps.
#pragma once

#include <condition_variable>
#include <deque>
#include <optional>

#include "base/mutex.h"
#include "conclave/control/control.pb.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/expert_exchange.h"

namespace conclave::worker {

// The stepping thread may be waiting on its group and not on the inbox, so a message also wakes the
// attached communicator, and one that ends the epoch cancels it and the exchange. Thread-safe.
class Inbox {
 public:
  void Push(control::CoordinatorMessage message);
  // The coordinator is gone. This ends the epoch, and discards what has not been taken.
  void Close();

  std::optional<control::CoordinatorMessage> Pop();
  // Returns once the inbox is closed or nudged, holds a message, or offers a turn.
  void Wait();
  // Wakes the thread for nothing, so that it can show that it is alive, or plan again.
  void Nudge();
  // Calls the thread away from its steps, for the Preloader.
  void OfferTurn();
  // Returns whether a turn has been offered since the previous call.
  bool TakeTurn();

  bool closed() const;
  // Whether the inbox is closed, or holds a message that ends the current epoch.
  bool epoch_ended() const;

  // Null detaches, after which the inbox no longer uses the previous ones.
  void Attach(Communicator* communicator, ExpertExchange* exchange = nullptr);

 private:
  bool HasNews() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return closed_ || offers_turn_ || !messages_.empty();
  }
  void Notify() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable Mutex mutex_;
  std::condition_variable changed_;
  std::deque<control::CoordinatorMessage> messages_ ABSL_GUARDED_BY(mutex_);
  int epoch_endings_ ABSL_GUARDED_BY(mutex_) = 0;  // among `messages_`
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool nudged_ ABSL_GUARDED_BY(mutex_) = false;
  bool offers_turn_ ABSL_GUARDED_BY(mutex_) = false;
  Communicator* communicator_ ABSL_GUARDED_BY(mutex_) = nullptr;
  ExpertExchange* exchange_ ABSL_GUARDED_BY(mutex_) = nullptr;
};

}  // namespace conclave::worker
