#pragma once

#include <functional>

#include <absl/status/status.h>

#include "base/control_credentials.h"
#include "conclave/control/control.pb.h"
#include "frontend/api/options.h"

namespace conclave::coordinator {

// For whoever starts the workers. Each is optional, and is called on the event loop.
struct CoordinatorHooks {
  // Requests are accepted for the first time.
  std::function<void()> on_started;
  // The coordinator has given up on the worker with this process id, which may still be running.
  std::function<void(int pid)> on_worker_lost;
  // Before the start, a worker gave a reason why it cannot go on, or a group could not connect.
  std::function<void(const absl::Status&)> on_start_failure;
  // The coordinator has ended its requests, and is about to close its ports.
  std::function<void()> on_stopping;
};

struct CoordinatorOptions {
  frontend::FrontEndOptions front_end;
  net::Endpoint control;
  ControlCredentials control_credentials;
  int rank_count = 1;
  control::EngineSettings engine;
  control::Deadlines deadlines;
  CoordinatorHooks hooks;
};

}  // namespace conclave::coordinator
