// A coordinator with its listeners.
#pragma once

#include <memory>
#include <optional>
#include <thread>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "coordinator/core.h"
#include "coordinator/event_loop.h"
#include "coordinator/http/http_server.h"
#include "coordinator/options.h"
#include "coordinator/rpc/services.h"
#include "coordinator/served_model.h"

namespace conclave {

class Coordinator {
 public:
  // Opens the ports. Nothing is answered until Run.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Listen(CoordinatorOptions options,
                                                             ServedModel model);

  // With the ports that the system picked.
  const CoordinatorOptions& options() const { return options_; }

  // Serves on the calling thread until SIGINT, SIGTERM or Stop, and returns what the first Stop was
  // given. Open requests end with an error, but a first SIGTERM gives them time to finish.
  absl::Status Run();
  // May be called from any thread.
  void Stop(absl::Status reason);

 private:
  Coordinator(CoordinatorOptions options, ServedModel model);
  void OnSignal(int signal);
  void StopIfDrained();

  CoordinatorOptions options_;
  const ServedModel model_;
  EventLoop loop_;
  Core core_;
  std::unique_ptr<HttpServer> http_;
  std::unique_ptr<RpcListener> clients_;  // null if its port is disabled
  std::unique_ptr<RpcListener> workers_;
  std::optional<Clock::time_point> drain_deadline_;
  std::optional<absl::Status> stop_reason_;
  std::jthread closer_;
};

}  // namespace conclave
