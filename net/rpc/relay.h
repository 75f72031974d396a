// A gRPC port. gRPC 1.51 bounds neither headers nor connections, so this stands before it. It
// accepts connections, ends their TLS, and passes what a CallScreen lets through to gRPC over a
// pair of sockets. It reads from one side only when the other has taken the last read, so
// back-pressure reaches gRPC as before. Each has a thread of its own, so that a flood on one port
// holds up neither the other nor the event loop.
#pragma once

#include <functional>
#include <memory>

#include <absl/status/statusor.h>

#include "net/acceptor.h"
#include "net/listener_options.h"
#include "net/rpc/port_rules.h"
#include "net/transport.h"

namespace conclave::net {

class Relay {
 public:
  // Takes over a non-blocking socket that carries HTTP/2 in the clear, on the relay's thread.
  using Entrance = std::function<void(int socket)>;

  // Fills in the endpoint's port if it was 0.
  static absl::StatusOr<std::unique_ptr<Relay>> Listen(Endpoint& endpoint, Callers callers,
                                                       TransportFactory make_transport,
                                                       const PortRules& rules, Entrance entrance);
  virtual ~Relay() = default;

  // The rest may be called from any other thread.

  // Whether replies are waiting for a trusted caller to take them.
  virtual bool has_backlog() const = 0;
  // Once this returns, the entrance is not used again.
  virtual void StopAdmitting() = 0;
  // For when gRPC has closed its sockets. Waits a moment for its last bytes to be passed on.
  virtual void Flush() = 0;
};

}  // namespace conclave::net
