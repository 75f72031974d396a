// Reads what secures the control channel and the client ports.
#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/control_credentials.h"
#include "cli/flags/shared_flags.h"

namespace conclave::cli {

// There is no flag for the token itself, since anyone on the machine can read a command line.
inline constexpr const char* kTokenVariable = "CONCLAVE_CLUSTER_TOKEN";

// Whether a key or token can travel in an HTTP header and in gRPC metadata.
bool IsPrintableSecret(std::string_view secret);

// gRPC reports a bad certificate only as a connection that fails, so they are checked here.
absl::StatusOr<ControlCredentials> ReadCredentials(const SecurityFlags& flags);

// The same for the --ssl flags. What they do not name stays empty.
absl::StatusOr<TlsIdentity> ReadSslFiles(const SslFlags& flags);

std::string NewClusterToken();

// Whether only this machine can reach every address that the name stands for.
bool IsLoopback(const std::string& host);

}  // namespace conclave::cli
