#include "worker/link/inbox.h"

#include <utility>

namespace conclave::worker {
namespace {

bool EndsEpoch(const control::CoordinatorMessage& message) {
  return message.has_epoch() || message.has_suspend();
}

}  // namespace

void Inbox::Push(control::CoordinatorMessage message) {
  const Lock lock(mutex_);
  if (EndsEpoch(message)) ++epoch_endings_;
  messages_.push_back(std::move(message));
  Notify();
}

void Inbox::Close() {
  const Lock lock(mutex_);
  closed_ = true;
  messages_.clear();
  Notify();
}

std::optional<control::CoordinatorMessage> Inbox::Pop() {
  const Lock lock(mutex_);
  if (messages_.empty()) return std::nullopt;
  control::CoordinatorMessage message = std::move(messages_.front());
  messages_.pop_front();
  if (EndsEpoch(message)) --epoch_endings_;
  return message;
}

void Inbox::Wait() {
  Lock lock(mutex_);
  changed_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::exchange(nudged_, false) || HasNews();
  });
}

void Inbox::Nudge() {
  const Lock lock(mutex_);
  nudged_ = true;
  Notify();
}

void Inbox::OfferTurn() {
  const Lock lock(mutex_);
  offers_turn_ = true;
  Notify();
}

bool Inbox::TakeTurn() {
  const Lock lock(mutex_);
  return std::exchange(offers_turn_, false);
}

bool Inbox::closed() const {
  const Lock lock(mutex_);
  return closed_;
}

bool Inbox::epoch_ended() const {
  const Lock lock(mutex_);
  return closed_ || epoch_endings_ > 0;
}

void Inbox::Attach(Communicator* communicator, ExpertExchange* exchange) {
  const Lock lock(mutex_);
  communicator_ = communicator;
  exchange_ = exchange;
  // The epoch may have ended while its communicator was being made.
  Notify();
}

void Inbox::Notify() {
  changed_.notify_one();
  if (communicator_ == nullptr) return;
  if (closed_ || epoch_endings_ > 0) {
    // In this order, so that no rank confirms a step whose transfers were cut short.
    communicator_->Cancel();
    if (exchange_ != nullptr) exchange_->Cancel();
  } else {
    communicator_->Wake();
  }
}

}  // namespace conclave::worker
