// What a worker needs from its machine.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

namespace conclave::worker {

std::string HostName();

// The memory and the cores that this process may use, within the limits of its container.
uint64_t HostMemoryBytes();
int HostCores();

// The address of this machine from which HOST:PORT is reached. Nothing is sent.
absl::StatusOr<std::string> LocalAddressTowards(const std::string& host_and_port);
// The network interface that has this address, or an address of this name.
std::optional<std::string> InterfaceWithAddress(const std::string& address);

// Gives what has been logged and sent a moment to leave. It runs no exit handler, since those would
// call into a driver that may have hung, and a supervisor restarts a worker that a signal ended.
void KillThisProcess();

}  // namespace conclave::worker
