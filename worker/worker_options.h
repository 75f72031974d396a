#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "base/control_credentials.h"
#include "worker/backend/backend.h"
#include "worker/exchange/communicator.h"
#include "worker/host/host.h"
#include "worker/link/coordinator_link.h"

namespace conclave::worker {

using CommunicatorFactory =
    std::function<absl::StatusOr<std::unique_ptr<Communicator>>(const CommunicatorOptions&)>;

struct WorkerOptions {
  std::string coordinator;  // HOST:PORT
  ControlCredentials credentials;
  // Where the other ranks reach this one. If empty, the address that reaches the coordinator.
  std::string advertise_address;
  // The checkpoint's folder on this machine. If empty, what the coordinator names.
  std::string model;
  std::optional<int> preferred_rank;
  std::string device = "cpu";  // or "cuda"
  LocalRank local;

  // A cluster within one process replaces these three.
  std::function<decltype(DialCoordinator)> dial = DialCoordinator;
  CommunicatorFactory make_communicator = MakeGlooCommunicator;
  // Called on another thread once the one that steps has hung.
  std::function<void()> on_stall = KillThisProcess;
};

}  // namespace conclave::worker
