// The one budget for all that open requests hold. docs/security.md says what users see of it.
//
// Whatever holds memory for a request holds a MemoryCharge beside it. The larger a request is in
// all, the less full it may make the budget, so small ones find room when large ones do not.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <absl/status/status.h>

namespace conclave {

// Copies are the same budget. Thread-safe.
class MemoryBudget {
 public:
  explicit MemoryBudget(size_t limit);

  size_t limit() const;
  size_t used() const;
  // The most that was in use since ForgetPeak.
  size_t peak() const;
  void ForgetPeak();

 private:
  friend class MemoryCharge;
  struct Pool;

  std::shared_ptr<Pool> pool_;
};

// Some of one request's bytes, which count until this is destroyed. A charge is used by one thread
// at a time, but those of one request may be on different threads.
class MemoryCharge {
 public:
  // Belongs to no budget, and is never refused.
  MemoryCharge() = default;
  // The first charge of a new request. Like the next two, it starts empty.
  explicit MemoryCharge(const MemoryBudget& budget);
  // Another of the same request.
  MemoryCharge Another() const { return MemoryCharge(account_); }
  // Another of the request that this thread works for, if it does. See WorkingFor.
  static MemoryCharge ForThisThread();

  MemoryCharge(MemoryCharge&& other) noexcept;
  MemoryCharge& operator=(MemoryCharge&& other) noexcept;
  ~MemoryCharge() { Set(0); }

  size_t bytes() const { return bytes_; }

  // Asks for more before it is allocated. The error is kInvalidArgument if the request could never
  // fit, and otherwise kResourceExhausted.
  absl::Status Take(size_t more);
  absl::Status GrowTo(size_t total) {
    return total > bytes_ ? Take(total - bytes_) : absl::OkStatus();
  }
  // As Take, for a request that is running. It may fill the budget further than a new one of its
  // size, and a small one is never refused.
  absl::Status TakeForReply(size_t more);
  // Whether TakeForReply would give anything.
  bool HasRoomForReplies() const;
  // Counts what is held already, whether or not it fits.
  void Set(size_t bytes);
  // Moves some of the bytes to a new charge.
  MemoryCharge Split(size_t bytes);

  // A request that was refused once stays refused. Work that tries another way after an error
  // could otherwise give another result when memory is short, so its caller must ask this.
  absl::Status refusal() const;

 private:
  friend class WorkingFor;
  struct Account;

  explicit MemoryCharge(std::shared_ptr<Account> account) : account_(std::move(account)) {}
  absl::Status TakeWithin(size_t more, bool for_reply);

  std::shared_ptr<Account> account_;
  size_t bytes_ = 0;
};

// A value, and the charge that counts it.
template <typename Value>
struct Charged {
  Value value;
  MemoryCharge memory;
};

// While this lives, its thread works for the charge's request. So a tokenizer or a template can
// charge for itself, and no caller between can forget to pass the request on.
class WorkingFor {
 public:
  explicit WorkingFor(const MemoryCharge& request);
  WorkingFor(const WorkingFor&) = delete;
  WorkingFor& operator=(const WorkingFor&) = delete;
  ~WorkingFor();

 private:
  MemoryCharge request_;
  const MemoryCharge* outer_;
};

}  // namespace conclave
