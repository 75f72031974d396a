// Where a port listens, and how it treats its connections.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "base/control_credentials.h"

namespace conclave::net {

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
struct ListenerTls {
  // In the order of --ssl-cert-reqs 0, 1 and 2. One that is shown is verified.
  enum class ClientCertificate { kNotAsked, kOptional, kRequired };

  TlsIdentity identity;  // it needs no authorities under kNotAsked
  ClientCertificate client_certificate = ClientCertificate::kNotAsked;
};

// How the HTTP and gRPC ports treat connections. docs/security.md has the limits that are fixed.
struct ListenerOptions {
  std::optional<ListenerTls> tls;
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

}  // namespace conclave::net
