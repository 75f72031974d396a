// Declares every subcommand to CLI11.
#pragma once

#include <CLI/App.hpp>
#include <absl/status/status.h>

#include "cli/commands/commands.h"

namespace conclave::cli {

struct AllFlags {
  CoordinatorFlags coordinator;
  DeviceFlags device;
  CheckFlags check;
  WorkerFlags worker;
  ChatFlags chat;
  BenchFlags bench;
};

using Runner = absl::Status (*)(const AllFlags&);

// Parsing with `app` then fills `flags`, and sets `chosen` if a command was named. Both must last
// until then.
void AddCommands(CLI::App& app, AllFlags& flags, Runner& chosen);

}  // namespace conclave::cli
