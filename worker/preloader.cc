#include "worker/preloader.h"

#include <utility>

#include "base/status.h"
#include "worker/group_member.h"

namespace conclave::worker {
namespace {

// A rank with no requests learns of a peer's step only by sleeping, and a wake that came earlier
// ends the sleep first. So the next turn is offered by another thread, after this long.
constexpr std::chrono::milliseconds kRest{1};

}  // namespace

Preloader::Preloader(Engine& engine, Inbox& inbox, CoordinatorLink& link)
    : engine_(engine),
      inbox_(inbox),
      link_(link),
      alarm_([this](const std::stop_token& stop) { OfferTurns(stop); }) {}

void Preloader::Begin(const control::Preload& preload) {
  pending_ = preload.id();
  engine_.ExpectExperts(PlacementOf(preload.coming()), preload.coming().group_rank());
  if (!engine_.experts().is_loading()) Answer(absl::OkStatus());
  Resume();
}

void Preloader::Resume() {
  if (!engine_.experts().has_chores()) return;
  resting_since_ = std::chrono::steady_clock::now();
  const Lock lock(mutex_);
  wants_turn_ = true;
  changed_.notify_one();
}

void Preloader::TakeTurn() {
  if (!inbox_.TakeTurn() || !engine_.experts().has_chores()) return;
  engine_.watch().pulse.Begin(Pace::kSlow);
  const absl::Status outcome = engine_.TendExperts(
      std::chrono::steady_clock::now() - resting_since_, [this] { return inbox_.epoch_ended(); });
  if (!engine_.experts().is_loading()) Answer(outcome);
  Resume();
}

void Preloader::Answer(const absl::Status& outcome) {
  const std::optional<uint64_t> id = std::exchange(pending_, std::nullopt);
  if (!id) return;
  control::WorkerMessage message;
  message.mutable_preloaded()->set_id(*id);
  message.mutable_preloaded()->set_failure(std::string(Message(outcome)));
  link_.Send(std::move(message));
}

void Preloader::OfferTurns(const std::stop_token& stop) {
  Lock lock(mutex_);
  while (changed_.wait(lock, stop, [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::exchange(wants_turn_, false);
  })) {
    lock.unlock();
    std::this_thread::sleep_for(kRest);
    inbox_.OfferTurn();
    lock.lock();
  }
}

}  // namespace conclave::worker
