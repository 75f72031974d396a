// A protocol message that is built again and again in the same memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <optional>
#include <vector>

#include <google/protobuf/arena.h>

namespace conclave::worker {

// Clearing a message frees its submessages, so this one lives in an arena, whose first block grows
// to what the messages have needed.
template <typename Message>
class ReusedMessage {
 public:
  // Replaces the message by an empty one. Only the calling thread fills it without allocating.
  Message& Renew() {
    const size_t needed = arena_ ? arena_->SpaceAllocated() : kSmallestBlock;
    arena_.reset();
    if (needed > block_.size()) block_.resize(std::min(std::bit_ceil(needed), kLargestBlock));
    arena_.emplace(block_.data(), block_.size());
    message_ = google::protobuf::Arena::CreateMessage<Message>(&*arena_);
    return *message_;
  }

  // Only after a Renew.
  const Message& get() const { return *message_; }

 private:
  static constexpr size_t kSmallestBlock = 4 << 10;
  // Enough for the log-probabilities of a large batch, though not for those of a long prompt.
  static constexpr size_t kLargestBlock = 2 << 20;

  std::vector<char> block_;
  std::optional<google::protobuf::Arena> arena_;
  Message* message_ = nullptr;
};

}  // namespace conclave::worker
