#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "net/listener_options.h"

namespace conclave::frontend {

// The keys of vLLM's --kv-events-config. Each rank adds its number to an endpoint's port.
struct KvEventOptions {
  std::string endpoint = "tcp://*:5557";
  std::string replay_endpoint;  // may be empty
  std::string topic;
  int replayed_batches = 10'000;
  int high_water_mark = 100'000;
  int queued_batches = 100'000;
};

struct FrontEndOptions {
  net::Endpoint http;
  net::Endpoint grpc;  // may be disabled
  net::ListenerOptions ports;
  std::vector<std::string> model_names;  // at least one
  std::vector<std::string> api_keys;     // any one admits a client; with none, all are admitted
  // How long a request waits when no group can run it.
  std::chrono::seconds recovery_timeout{};
  // A call is refused while this many choices are waiting for room on a rank.
  int max_queued_requests = 16384;
  // What all open requests may hold, here and in the workers.
  size_t request_memory_bytes = size_t{1} << 30;
  bool log_requests = false;
  bool log_stats = true;
  std::optional<KvEventOptions> kv_events;
};

}  // namespace conclave::frontend
