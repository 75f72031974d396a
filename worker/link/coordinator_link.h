// A worker's stream to the coordinator.
#pragma once

#include <memory>
#include <string>

#include <absl/status/status.h>

#include "base/control_credentials.h"
#include "conclave/control/control.pb.h"
#include "worker/link/inbox.h"

namespace conclave::worker {

class CoordinatorLink {
 public:
  virtual ~CoordinatorLink() = default;

  // Queues a message and returns at once, so that no step waits for the coordinator. Thread-safe.
  virtual void Send(control::WorkerMessage message) = 0;
  // Sends what is queued, ends the stream, and returns the coordinator's reason for its end.
  virtual absl::Status Close() = 0;
};

// Waits for as long as it takes the coordinator at HOST:PORT to answer. From then until the link is
// closed, which it must be, its messages go to `inbox`. The inbox is closed when the stream ends.
std::unique_ptr<CoordinatorLink> DialCoordinator(const std::string& address,
                                                 const ControlCredentials& credentials,
                                                 Inbox& inbox);

}  // namespace conclave::worker
