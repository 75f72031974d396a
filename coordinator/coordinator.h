// A coordinator with its listeners.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "coordinator/cluster/options.h"
#include "coordinator/core.h"
#include "frontend/events/event_publisher.h"
#include "frontend/requests/served_model.h"
#include "net/event_loop.h"
#include "net/http/http_server.h"
#include "net/rpc/rpc_listener.h"

namespace conclave::coordinator {

class Coordinator {
 public:
  // Opens the ports. Nothing is answered until Run.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Listen(CoordinatorOptions options,
                                                             frontend::ServedModel model);

  // With the ports that the system picked.
  const CoordinatorOptions& options() const { return options_; }

  // Serves on the calling thread until SIGINT, SIGTERM or Stop, and returns what the first Stop was
  // given. Open requests end with an error, but a first SIGTERM gives them time to finish.
  absl::Status Run();
  // May be called from any thread.
  void Stop(absl::Status reason);

 private:
  Coordinator(CoordinatorOptions options, frontend::ServedModel model);
  void OnSignal(int signal);
  void StopIfDrained();

  CoordinatorOptions options_;
  const frontend::ServedModel model_;
  net::EventLoop loop_;
  std::unique_ptr<frontend::EventPublisher> kv_events_;  // may be null
  Core core_;
  std::unique_ptr<net::HttpServer> http_;
  std::unique_ptr<net::RpcListener> clients_;  // null if its port is disabled
  std::unique_ptr<net::RpcListener> workers_;
  std::optional<frontend::Clock::time_point> drain_deadline_;
  std::optional<absl::Status> stop_reason_;
  std::jthread closer_;
};

}  // namespace conclave::coordinator
