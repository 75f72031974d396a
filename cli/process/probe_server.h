// A worker's --health-port: /live, /started and /health, for one worker or a machine's.
#pragma once

#include <memory>
#include <span>
#include <thread>

#include <absl/status/statusor.h>

#include "net/event_loop.h"
#include "net/http/http_server.h"
#include "worker/health/vitals.h"

namespace conclave::cli {

class ProbeServer {
 public:
  // Answers on a thread of its own until it is destroyed. `workers` must outlive it.
  static absl::StatusOr<std::unique_ptr<ProbeServer>> Start(
      net::Endpoint endpoint, std::span<const worker::Vitals> workers);
  ~ProbeServer() { loop_.Stop(); }

 private:
  net::EventLoop loop_;
  std::unique_ptr<net::HttpServer> http_;
  std::jthread thread_;
};

}  // namespace conclave::cli
