// Replays recorded conversations. Each message of the assistant's is one request, whose prompt is
// the recorded messages before it, so every run sends the same prompts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/json.h"
#include "cli/bench/traffic.h"
#include "cli/flags/bench_flags.h"

namespace conclave::cli {

struct Conversation {
  std::shared_ptr<const OrderedJson> request;  // a chat's body, with all the messages
  std::vector<size_t> prompt_sizes;            // for each turn, in messages
};

// The file is JSON Lines, or one JSON list. A conversation is a chat's body, a list of messages, or
// ShareGPT's object. The error names the line or the place in the list.
absl::StatusOr<std::vector<Conversation>> ReadConversations(const std::filesystem::path& path);

// All conversations are open at once, and take turns, as agents do while their tools run.
class ConversationTraffic final : public Traffic {
 public:
  // `flags` must outlive the traffic.
  ConversationTraffic(const BenchFlags& flags, std::string model,
                      std::vector<Conversation> conversations);

  int64_t turn_count() const;
  bool HasReady() const override { return !ready_.empty(); }
  Request Next() override;

 private:
  struct Turn {
    size_t conversation = 0;
    size_t index = 0;
    int64_t reusable_tokens = 0;
  };

  const BenchFlags& flags_;
  const std::string model_;
  const std::vector<Conversation> conversations_;
  std::deque<Turn> ready_;
};

}  // namespace conclave::cli
