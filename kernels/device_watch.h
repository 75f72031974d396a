// Tells a GPU that hangs from one that has much to do, with no call into its driver.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/mutex.h"

namespace conclave::kernels {

// The thread that uses a device reports here, and one other thread looks. Thread-safe.
class DeviceWatch {
 public:
  enum class Activity : uint8_t {
    kIdle,
    kAdvancing,  // a call has returned, or the card has passed a mark
    kStuck,      // neither, and a call is under way
  };

  // Spans anything that may wait for the card or its driver. Calls may nest.
  class Call {
   public:
    explicit Call(DeviceWatch& watch) : watch_(watch) { ++watch_.open_calls_; }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;
    ~Call() {
      ++watch_.returned_calls_;
      --watch_.open_calls_;
    }

   private:
    DeviceWatch& watch_;
  };

  // `mark` is host memory that the card changes as it works. Null detaches it.
  void Attach(uint32_t* mark);

  // The mark's value now. It is 0 if there is none.
  uint32_t mark();

  // While this is set, the card may be stuck through no fault of its own.
  void set_waits_for_peers(bool waits) { waits_for_peers_ = waits; }
  bool waits_for_peers() const { return waits_for_peers_; }

  // What has happened since the previous look.
  Activity Look();

 private:
  std::atomic<int> open_calls_ = 0;
  std::atomic<uint64_t> returned_calls_ = 0;
  std::atomic<bool> waits_for_peers_ = false;

  Mutex mutex_;
  uint32_t* mark_ ABSL_GUARDED_BY(mutex_) = nullptr;
  uint32_t seen_mark_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t seen_calls_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace conclave::kernels
