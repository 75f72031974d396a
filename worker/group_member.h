// A rank's membership of its group, for one epoch.
#pragma once

#include <memory>
#include <string>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"
#include "worker/engine.h"
#include "worker/exchange/communicator.h"
#include "worker/exchange/expert_exchange.h"
#include "worker/link/inbox.h"
#include "worker/step_loop.h"
#include "worker/worker_options.h"

namespace conclave::worker {

Placement PlacementOf(const control::Epoch& epoch);

// After any error the epoch is over for this rank: kCancelled if the coordinator ended it, and
// kUnavailable if the exchange broke. The engine has then committed only whole steps that the
// whole group finished.
class GroupMember {
 public:
  // Listens for the group at `address`. `engine` and `inbox` must outlive the member.
  static absl::StatusOr<std::unique_ptr<GroupMember>> Listen(
      const control::Epoch& epoch, const std::string& address,
      const CommunicatorFactory& make_communicator, Engine& engine, Inbox& inbox);
  GroupMember(const GroupMember&) = delete;
  GroupMember& operator=(const GroupMember&) = delete;
  ~GroupMember();

  uint64_t epoch() const { return epoch_; }
  bool connected() const { return connected_; }

  control::Loaded Introduce() const;
  absl::Status Connect(const control::Connect& connect);

  // See StepLoop.
  absl::Status Step(absl::FunctionRef<void()> report) { return loop_.Run(report); }
  bool has_running_step() const { return loop_.has_running_step(); }

 private:
  GroupMember(const control::Epoch& epoch, std::unique_ptr<Communicator> communicator,
              std::unique_ptr<ExpertExchange> exchange, Engine& engine, Inbox& inbox);

  Engine& engine_;
  Inbox& inbox_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<ExpertExchange> exchange_;
  const uint64_t epoch_;
  StepLoop loop_;
  bool connected_ = false;
};

}  // namespace conclave::worker
