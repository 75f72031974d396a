#include "worker/exchange/expert_exchange.h"

namespace conclave::worker {
namespace {

class LocalExchange final : public ExpertExchange {
 public:
  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return false; }

  absl::Status BeginDispatch(int /*layer*/, const RoutedRows& own) override {
    dispatched_ = own;
    return absl::OkStatus();
  }
  absl::StatusOr<RoutedRows> FinishDispatch() override { return dispatched_; }

  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    computed_ = computed;
    return absl::OkStatus();
  }
  absl::StatusOr<ExpertOutputs> FinishCombine() override { return computed_; }

 private:
  RoutedRows dispatched_;
  ExpertOutputs computed_;
};

}  // namespace

std::unique_ptr<ExpertExchange> MakeLocalExchange() { return std::make_unique<LocalExchange>(); }

}  // namespace conclave::worker
