// A rank's steps with its group: plan, agree, queue, wait, confirm, commit.
#pragma once

#include <array>
#include <chrono>
#include <span>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "worker/engine.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/runner/step_graphs.h"

namespace conclave::worker {

// A device that works on its own is given the next step before the host waits for this one, so all
// that the host does, its rounds with the peers included, happens while the device computes.
//
// Whether a step is running is the same on every rank, since it follows from the headers. If one
// rank cannot plan ahead, it says so there, and all finish the running step first.
//
// The loop lasts for one epoch. A step is committed only once the whole group has finished it. The
// scheduler abandons those that an error, or the end of the loop, leaves pending.
class StepLoop {
 public:
  // `epoch` has what every header of the epoch begins with. The others must outlive the loop.
  StepLoop(StepHeader epoch, Engine& engine, Communicator& communicator, ExpertExchange& exchange);
  StepLoop(const StepLoop&) = delete;
  StepLoop& operator=(const StepLoop&) = delete;
  // The exchange must have been drained.
  ~StepLoop();

  // Queues a step with the group, or commits one, or both. With nothing running and no work of its
  // own the rank first sleeps until a peer opens a step, and returns if it is woken sooner. It
  // calls `report` for news that must not wait for its return.
  absl::Status Run(absl::FunctionRef<void()> report);

  // If so, the device is not for other work. The next Run ends that if the experts have chores.
  bool has_running_step() const { return running_ != nullptr; }

 private:
  using Clock = std::chrono::steady_clock;

  struct Step {
    const StepPlan* plan = nullptr;  // null if the rank has no rows in it
    std::vector<StepHeader> headers;
    int depth = 0;
    Clock::time_point begun_at;
    Clock::time_point agreed_at;
    kernels::Device::Fence fence = 0;
    uint64_t copies = 0;  // see PageMover::queued; those that the fence stands behind
    std::vector<PassResult> passes;
  };

  const StepPlan* NextPlan();
  // Trades headers with the group. `plan` is null if there can be none before a commit.
  absl::Status Agree(const StepPlan* plan, Step& step);
  absl::Status CheckAgreement(std::span<const StepHeader> headers) const;
  absl::Status Queue(const StepPlan& plan, Step& step);
  // Waits for a step, confirms it with the group, and commits it.
  absl::Status Finish(const Step& step);

  Engine& engine_;
  Communicator& communicator_;
  ExpertExchange& exchange_;
  PageMover* const mover_;  // may be null
  const bool runs_ahead_;
  StepGraphs graphs_;
  StepHeader header_;  // the latest that was sent
  std::array<Step, 2> steps_;
  Step* running_ = nullptr;
  // One that was made ahead, and has had to wait for another rank's commit.
  const StepPlan* held_plan_ = nullptr;
  Clock::time_point finished_at_;  // of the latest step
};

}  // namespace conclave::worker
