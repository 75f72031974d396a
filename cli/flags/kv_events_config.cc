#include "cli/flags/kv_events_config.h"

#include <map>

#include <absl/strings/numbers.h>

#include "base/printable.h"
#include "base/status.h"
#include "cli/flags/json_members.h"

namespace conclave::cli {

absl::StatusOr<std::optional<frontend::KvEventOptions>> ParseKvEventsConfig(
    const std::string& text) {
  constexpr int kMostBatches = 1 << 24;
  frontend::KvEventOptions options;
  std::string enabled;
  std::string publisher;
  const std::map<std::string, std::string*> texts = {{"enable_kv_cache_events", &enabled},
                                                     {"publisher", &publisher},
                                                     {"endpoint", &options.endpoint},
                                                     {"replay_endpoint", &options.replay_endpoint},
                                                     {"topic", &options.topic}};
  const std::map<std::string, int*> counts = {{"buffer_steps", &options.replayed_batches},
                                              {"hwm", &options.high_water_mark},
                                              {"max_queue_size", &options.queued_batches}};
  ASSIGN_OR_RETURN(const auto members, MembersOf(text));
  for (const auto& [key, value] : members) {
    if (texts.contains(key)) {
      if (value != "null" || key == "publisher") *texts.at(key) = value;
    } else if (!counts.contains(key)) {
      return InvalidArgument("unknown key \"{}\"", Printable(key, 40));
    } else if (int& count = *counts.at(key);
               !absl::SimpleAtoi(value, &count) || count < 1 || count > kMostBatches) {
      return InvalidArgument("{}: expected a whole number from 1 to {}", key, kMostBatches);
    }
  }
  // Python's spellings come from --kv-events-config.enable_kv_cache_events True.
  const bool is_on = enabled == "true" || enabled == "True";
  if (!is_on && !enabled.empty() && enabled != "false" && enabled != "False") {
    return InvalidArgument("enable_kv_cache_events: expected true or false");
  }
  if (!publisher.empty() && publisher != "zmq" && publisher != "null") {
    return InvalidArgument("publisher: expected zmq or null, found \"{}\"",
                           Printable(publisher, 40));
  }
  // SGLang has no switch but the publisher.
  if (enabled.empty() ? publisher != "zmq" : !is_on || publisher == "null") return std::nullopt;
  return options;
}

}  // namespace conclave::cli
