// A listening port. Those for clients leave the process enough descriptors for its workers.
#pragma once

#include <functional>
#include <memory>

#include <absl/status/statusor.h>

#include "net/event_loop.h"
#include "net/listener_options.h"

namespace conclave::net {

enum class Callers : bool { kClients, kWorkers };

// How many a port may spend on connections that have shown no credentials.
int DescriptorsForStrangers(Callers callers);

// Takes over a non-blocking socket, on the context's thread. A client that is `surplus` came when
// the server was full, and must be closed soon. There can be only a few of those; any more are
// closed unseen.
using ConnectionHandler = std::function<void(int socket, bool surplus)>;

// Accepts connections until it is destroyed, which may happen only after the context has stopped.
class Acceptor {
 public:
  // Fills in the endpoint's port if it was 0.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(Endpoint& endpoint, Callers callers,
                                                          boost::asio::io_context& context,
                                                          ConnectionHandler on_connection);
  virtual ~Acceptor() = default;
};

}  // namespace conclave::net
