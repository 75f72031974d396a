// A rank's membership of its group, for one epoch.
#pragma once

#include <chrono>
#include <memory>
#include <span>
#include <string>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"
#include "worker/engine.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/link/inbox.h"
#include "worker/worker_options.h"

namespace conclave::worker {

Placement PlacementOf(const control::Epoch& epoch);

// After any error the epoch is over for this rank: kCancelled if the coordinator ended it, and
// kUnavailable if the exchange broke. The engine has then committed nothing of the failed step,
// and all of the one before it.
class GroupMember {
 public:
  // Listens for the group at `address`. `engine` and `inbox` must outlive the member.
  static absl::StatusOr<std::unique_ptr<GroupMember>> Listen(
      const control::Epoch& epoch, const std::string& address,
      const CommunicatorFactory& make_communicator, Engine& engine, Inbox& inbox);
  GroupMember(const GroupMember&) = delete;
  GroupMember& operator=(const GroupMember&) = delete;
  ~GroupMember();

  uint64_t epoch() const { return header_.epoch; }
  bool connected() const { return connected_; }

  control::Loaded Introduce() const;
  absl::Status Connect(const control::Connect& connect);

  // Takes one step with the group. With no work of its own the rank first sleeps until a peer opens
  // a step, and returns without one if a message reaches the inbox sooner.
  //
  // While the inbox stays empty it goes on to the steps that the engine has planned ahead, and
  // calls `report` after each commit but the last.
  absl::Status Step(absl::FunctionRef<void()> report);

 private:
  GroupMember(const control::Epoch& epoch, std::unique_ptr<Communicator> communicator,
              std::unique_ptr<ExpertExchange> exchange, Engine& engine, Inbox& inbox);
  // Agrees on the step with the group, and sends its rows to the device.
  absl::Status Begin(const StepPlan& plan);
  // Gets `next` running, and commits and reports the step before it, even if that fails.
  absl::Status BeginAndCommit(const StepPlan& next, absl::FunctionRef<void()> report);
  absl::Status CheckAgreement() const;

  Engine& engine_;
  Inbox& inbox_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<ExpertExchange> exchange_;
  StepGraphs graphs_;
  StepHeader header_;
  // Of the latest step that was begun.
  std::span<const StepHeader> headers_;
  std::chrono::steady_clock::time_point step_start_;
  bool connected_ = false;
};

}  // namespace conclave::worker
