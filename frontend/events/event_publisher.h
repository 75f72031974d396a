// Publishes the caches' events over ZeroMQ, in vLLM's format, for gateways that route by prefix.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "frontend/api/cache_event.h"
#include "frontend/api/options.h"

namespace conclave::frontend {

class EventPublisher {
 public:
  // Opens each rank's sockets. Events show prompts, so "*" stands for `host`, where the API
  // listens, and not for every interface. The error names the endpoint.
  static absl::StatusOr<std::unique_ptr<EventPublisher>> Open(const KvEventOptions& options,
                                                              const std::string& host,
                                                              int rank_count, int block_tokens);
  virtual ~EventPublisher() = default;

  // A CacheListener, which never waits. A batch that finds the queue full is dropped, which leaves
  // a gap in the sequence numbers.
  virtual void Publish(int rank, std::vector<CacheEvent> events) = 0;
};

}  // namespace conclave::frontend
