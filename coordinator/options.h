#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "base/control_credentials.h"
#include "conclave/control/control.pb.h"

namespace conclave {

// A port of 0 is picked by the system.
struct Endpoint {
  std::string host;
  int port = 0;
  bool disabled = false;  // nothing is to listen

  // HOST:PORT, with brackets around an IPv6 address.
  std::string ToString() const {
    return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" +
           std::to_string(port);
  }
};

// TLS on the two ports that clients use. The caller checks that the key is the certificate's.
struct FrontTls {
  // In the order of --ssl-cert-reqs 0, 1 and 2. One that is shown is verified.
  enum class ClientCertificate { kNotAsked, kOptional, kRequired };

  TlsIdentity identity;  // it needs no authorities under kNotAsked
  ClientCertificate client_certificate = ClientCertificate::kNotAsked;
};

// How the HTTP and gRPC ports treat connections. docs/security.md has the limits that are fixed.
struct FrontOptions {
  std::optional<FrontTls> tls;
  // Whose pages may call the HTTP port: "*", or such as "https://example.com". With no list, those
  // from this machine.
  std::optional<std::vector<std::string>> allowed_origins;
  // Nothing guards the HTTP port but its loopback address, so other sites' names for it are
  // refused.
  bool only_for_this_machine = false;
  // --client-timeout-seconds: for a handshake, for a request to arrive, and for a client to take
  // more of its reply. It is above the 60 seconds for which load balancers keep an idle connection.
  std::chrono::seconds client_timeout{120};
};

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
  Endpoint http;
  Endpoint grpc;  // the only one that may be disabled
  Endpoint control;
  std::vector<std::string> model_names;  // at least one
  std::vector<std::string> api_keys;     // any one admits a client; with none, all are admitted
  FrontOptions front;
  ControlCredentials control_credentials;
  int rank_count = 1;
  control::EngineSettings engine;
  control::Deadlines deadlines;
  // How long a request waits when no group can run it.
  std::chrono::seconds recovery_timeout{};
  // A call is refused while this many choices are waiting for room on a rank.
  int max_queued_requests = 16384;
  // What all open requests may hold, here and in the workers.
  size_t request_memory_bytes = size_t{1} << 30;
  bool log_requests = false;
  bool log_stats = true;
  CoordinatorHooks hooks;
};

}  // namespace conclave
