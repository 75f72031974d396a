// The bytes of one connection, in the clear or through TLS. Nothing here blocks.
//
// asio::ssl::stream would do the same, but holds some 70 KB of buffers for each idle connection.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include <absl/status/statusor.h>

#include "net/listener_options.h"

namespace conclave::net {

struct Transfer {
  // TLS may have to write in order to read, and the reverse.
  enum class Outcome { kMoved, kAwaitsReadable, kAwaitsWritable, kEnded };

  Outcome outcome;
  size_t bytes = 0;  // more than 0 if and only if kMoved
};

class Transport {
 public:
  virtual ~Transport() = default;

  // The first reads carry out the handshake.
  virtual Transfer Read(std::span<char> room) = 0;
  // After a write that has to wait, the next must start with the same bytes.
  virtual Transfer Write(std::string_view data) = 0;
  virtual void EndWriting() = 0;
};

// The socket must be non-blocking, and stays the caller's to close.
using TransportFactory = std::function<std::unique_ptr<Transport>(int socket)>;

std::unique_ptr<Transport> MakePlainTransport(int socket);

// It decides what TLS offers to speak, and which flags an error names.
enum class PortKind { kHttp, kGrpc, kControl };

// With TLS, the process must ignore SIGPIPE.
absl::StatusOr<TransportFactory> MakeTransportFactory(const std::optional<ListenerTls>& tls,
                                                      PortKind port);

}  // namespace conclave::net
