#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/status.h"
#include "worker/exchange/communicator.h"

namespace conclave::worker {
namespace {

class SoloCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  std::string rendezvous() const override { return {}; }
  absl::Status Connect(std::span<const std::string> /*rendezvous*/) override { return {}; }

  absl::StatusOr<bool> Sleep() override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return cancelled_ || std::exchange(woken_, false); });
    if (cancelled_) return Cancelled("the epoch ended");
    return false;
  }

  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    header_ = own;
    return std::span<const StepHeader>(&header_, 1);
  }

  absl::Status BeginAllToAll(std::span<const Transfer> /*transfers*/) override { return {}; }
  absl::Status FinishAllToAll() override { return {}; }

  void Wake() override { Raise(woken_); }
  void Cancel() override { Raise(cancelled_); }

 private:
  void Raise(bool& flag) {
    const std::lock_guard lock(mutex_);
    flag = true;
    changed_.notify_one();
  }

  StepHeader header_;
  std::mutex mutex_;  // guards the flags
  std::condition_variable changed_;
  bool woken_ = false;
  bool cancelled_ = false;
};

}  // namespace

std::unique_ptr<Communicator> MakeSoloCommunicator() {
  return std::make_unique<SoloCommunicator>();
}

}  // namespace conclave::worker
