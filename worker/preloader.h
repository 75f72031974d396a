// Loads the experts of a coming epoch, and frees those of an earlier one, while the group steps.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <optional>
#include <thread>

#include "base/mutex.h"
#include "conclave/control/control.pb.h"
#include "worker/engine.h"
#include "worker/link/coordinator_link.h"
#include "worker/link/inbox.h"

namespace conclave::worker {

// Files are read on other threads. But a device belongs to the thread that steps, so that one packs
// and frees, in turns between its steps. Only that thread may use this.
class Preloader {
 public:
  // All arguments must outlive the preloader.
  Preloader(Engine& engine, Inbox& inbox, CoordinatorLink& link);

  // Answers with Preloaded, unless Begin or Forget is called first.
  void Begin(const control::Preload& preload);
  // An epoch has taken over what was being loaded.
  void Forget() { pending_.reset(); }
  // Has the inbox offer a turn soon, if the engine has use for one.
  void Resume();
  // Call it between steps. It does nothing unless the inbox offers a turn.
  void TakeTurn();

 private:
  void Answer(const absl::Status& outcome);
  void OfferTurns(const std::stop_token& stop);

  Engine& engine_;
  Inbox& inbox_;
  CoordinatorLink& link_;
  std::optional<uint64_t> pending_;
  std::chrono::steady_clock::time_point resting_since_;

  Mutex mutex_;
  std::condition_variable_any changed_;
  bool wants_turn_ ABSL_GUARDED_BY(mutex_) = false;
  std::jthread alarm_;
};

}  // namespace conclave::worker
