#include "worker/exchange/row_exchange.h"

#include "base/status.h"

namespace conclave::worker {
namespace {

class LocalExchange final : public RowExchange {
 public:
  explicit LocalExchange(int senders) : senders_(senders) {}

  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return false; }

  absl::Status BeginDispatch(int /*layer*/, const RoutedRows& own) override {
    dispatched_ = own;
    dispatched_.rows.count *= senders_;
    return absl::OkStatus();
  }
  absl::StatusOr<RoutedRows> FinishDispatch() override { return dispatched_; }

  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    computed_ = computed;
    return absl::OkStatus();
  }
  absl::StatusOr<ExpertOutputs> FinishCombine() override { return computed_; }

 private:
  const int senders_;  // 1, but in a dry run
  RoutedRows dispatched_;
  ExpertOutputs computed_;
};

}  // namespace

absl::Status RowExchange::Dispatch(const MoeCall& call) {
  const kernels::Routing& routing = call.routing;
  return BeginDispatch(call.layer, {call.rows, routing.experts, routing.per_row, routing.weights});
}

absl::StatusOr<GroupedRows> RowExchange::Receive(const MoeCall& call) {
  ASSIGN_OR_RETURN(const RoutedRows arrived, FinishDispatch());
  const int64_t assignments = int64_t{arrived.rows.count} * arrived.per_row;
  const kernels::ExpertGroups groups = {
      .experts = call.experts,
      .offsets = call.offsets,
      .source_rows = call.scratch.Take<int32_t>("the row of each slot", assignments),
      .slots = call.scratch.Take<int32_t>("the slot of each assignment", assignments),
      .absent_assignments = arrived.absent_rows * arrived.per_row};
  call.device.GroupByExpert(arrived.experts, arrived.rows.count, arrived.per_row, groups);
  slots_ = groups.slots;
  return GroupedRows{arrived.rows, groups, assignments};
}

absl::Status RowExchange::Combine(const MoeCall& call, kernels::Rows outputs, float scale,
                                  kernels::Rows sums) {
  RETURN_IF_ERROR(BeginCombine({outputs, slots_}));
  ASSIGN_OR_RETURN(const ExpertOutputs returned, FinishCombine());
  kernels::Routing routing = call.routing;
  if (returned.weights != nullptr) routing.weights = returned.weights;
  call.device.CombineExperts(returned.rows, returned.slots, routing, scale, sums);
  return absl::OkStatus();
}

std::unique_ptr<RowExchange> MakeLocalExchange() { return std::make_unique<LocalExchange>(1); }

std::unique_ptr<RowExchange> MakeDryExchange(int group_size) {
  return std::make_unique<LocalExchange>(group_size);
}

}  // namespace conclave::worker
