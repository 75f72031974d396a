#include "worker/worker.h"

#include <thread>
#include <utility>

#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"
#include "worker/session.h"

namespace conclave::worker {
namespace {

constexpr std::chrono::milliseconds kRejoinDelay{500};

// Anything else may pass: a full cluster, for one, may be about to notice that a rank is dead.
absl::Status RefusalIn(const absl::Status& end, const std::string& coordinator) {
  if (absl::IsUnimplemented(end)) {
    return FailedPrecondition(
        "{} turned this worker away: that is not a coordinator's --control-port",
        Printable(coordinator));
  }
  if (!absl::IsFailedPrecondition(end) && !absl::IsUnauthenticated(end)) return absl::OkStatus();
  return FailedPrecondition("{} turned this worker away: {}", Printable(coordinator),
                            Printable(Message(end)));
}

}  // namespace

Worker::Worker(WorkerOptions options, Vitals& vitals)
    : options_(std::move(options)), state_(new WorkerState{.vitals = vitals}) {}

Worker::~Worker() = default;

absl::Status Worker::Run() {
  absl::Status previous_end;
  while (!state_->vitals.draining) {
    Inbox inbox;
    const std::unique_ptr<CoordinatorLink> link =
        options_.dial(options_.coordinator, options_.credentials, inbox);
    Session session(options_, *state_, *link, inbox);
    const absl::Status outcome = Attach(link.get()) ? session.Run() : absl::OkStatus();
    Attach(nullptr);
    const absl::Status end = link->Close();
    RETURN_IF_ERROR(outcome);
    if (state_->vitals.draining) break;
    RETURN_IF_ERROR(RefusalIn(end, options_.coordinator));

    if (session.rank()) options_.preferred_rank = session.rank();
    if (session.rank() || end != previous_end) {
      spdlog::warn("not in the cluster, and trying to join it: {}", Printable(Message(end)));
    }
    previous_end = end;
    if (absl::IsAborted(end)) {
      state_->last_epoch.reset();
    } else {
      std::this_thread::sleep_for(kRejoinDelay);
    }
  }
  return absl::OkStatus();
}

std::chrono::milliseconds Worker::Drain() {
  const Lock lock(mutex_);
  state_->vitals.draining = true;
  if (link_ == nullptr) return {};
  control::WorkerMessage message;
  message.mutable_draining();
  link_->Send(std::move(message));
  return state_->drain_timeout;
}

bool Worker::Attach(CoordinatorLink* link) {
  const Lock lock(mutex_);
  if (link != nullptr && state_->vitals.draining) return false;
  link_ = link;
  return true;
}

}  // namespace conclave::worker
