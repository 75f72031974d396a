// The flags of `worker`.
#pragma once

#include <optional>
#include <string>

#include "cli/flags/shared_flags.h"

namespace conclave::cli {

struct WorkerFlags {
  std::string coordinator;
  std::string advertise_address;
  std::string model;
  DeviceFlags device;
  SecurityFlags security;
  std::string log_format = "text";
  std::string health_host = "127.0.0.1";
  std::optional<int> health_port;
  int local_ranks = 0;  // 0 makes this process the worker, with no supervisor

  // A supervisor gives these to the workers that it starts.
  std::optional<int> preferred_rank;
  int local_index = 0;
  int ranks_on_machine = 1;
  std::optional<int> supervisor_pid;
};

void AddWorkerFlags(CLI::App& app, WorkerFlags& flags);

}  // namespace conclave::cli
