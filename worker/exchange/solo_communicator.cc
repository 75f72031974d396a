#include <condition_variable>
#include <utility>

#include "base/mutex.h"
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
    Lock lock(mutex_);
    changed_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
      return cancelled_ || std::exchange(woken_, false);
    });
    if (cancelled_) return Cancelled("the epoch ended");
    return false;
  }

  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    header_ = own;
    return std::span<const StepHeader>(&header_, 1);
  }

  absl::Status BeginAllToAll(std::span<const Transfer> /*transfers*/) override { return {}; }
  absl::Status FinishAllToAll() override { return {}; }

  void Wake() override {
    const Lock lock(mutex_);
    woken_ = true;
    changed_.notify_one();
  }
  void Cancel() override {
    const Lock lock(mutex_);
    cancelled_ = true;
    changed_.notify_one();
  }

 private:
  StepHeader header_;
  Mutex mutex_;
  std::condition_variable changed_;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool cancelled_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

std::unique_ptr<Communicator> MakeSoloCommunicator() {
  return std::make_unique<SoloCommunicator>();
}

}  // namespace conclave::worker
