// A mutex whose fields say that it guards them: ABSL_GUARDED_BY(mutex_). scripts/lint then refuses
// any use of one without the lock.
//
// libstdc++'s own types lack the annotations, and ThreadSanitizer cannot see into the absl::Mutex
// of a distribution's library.
#pragma once

#include <mutex>

#include <absl/base/thread_annotations.h>

namespace conclave {

class ABSL_LOCKABLE Mutex {
 private:
  friend class Lock;
  std::mutex mutex_;
};

// A condition variable takes it as it takes any std::unique_lock.
class ABSL_SCOPED_LOCKABLE Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : unique_lock(mutex.mutex_) {}
  ~Lock() ABSL_UNLOCK_FUNCTION() {}

  void lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { unique_lock::lock(); }
  void unlock() ABSL_UNLOCK_FUNCTION() { unique_lock::unlock(); }
};

}  // namespace conclave
