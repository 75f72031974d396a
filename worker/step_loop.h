// A rank's steps with its group: plan, agree, run, draft, confirm, commit.
#pragma once

#include <chrono>
#include <span>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "worker/engine.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/link/inbox.h"
#include "worker/runner/step_graphs.h"

namespace conclave::worker {

// It lasts for one epoch. After an error nothing of the failed step has been committed, and all of
// the one before it has.
class StepLoop {
 public:
  // `epoch` has what every header of the epoch begins with. The others must outlive the loop.
  StepLoop(StepHeader epoch, Engine& engine, Communicator& communicator, ExpertExchange& exchange,
           Inbox& inbox)
      : engine_(engine),
        communicator_(communicator),
        exchange_(exchange),
        inbox_(inbox),
        graphs_(engine.backend(), exchange, engine.max_step_tokens()),
        header_(epoch) {}

  // Takes one step with the group. With no work of its own the rank first sleeps until a peer opens
  // a step, and returns without one if a message reaches the inbox sooner.
  //
  // While the inbox stays empty it goes on to the steps that the scheduler has planned ahead, and
  // calls `report` after each commit but the last.
  absl::Status Run(absl::FunctionRef<void()> report);

 private:
  using Clock = std::chrono::steady_clock;

  // Agrees on the step with the group, and sends its rows to the device.
  absl::Status Begin(const StepPlan& plan);
  absl::Status CheckAgreement() const;
  absl::StatusOr<Drafts> Draft(const StepPlan& plan, const StepResult& result);
  void TallyExperts(int layer);

  Engine& engine_;
  Communicator& communicator_;
  ExpertExchange& exchange_;
  Inbox& inbox_;
  StepGraphs graphs_;
  // Of the latest step that was begun.
  StepHeader header_;
  std::span<const StepHeader> headers_;
  Clock::time_point begun_at_;
  Clock::time_point agreed_at_;
  StepResult result_;  // of the latest that ran
};

}  // namespace conclave::worker
