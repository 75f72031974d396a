// The subcommands of `conclave`. docs/flags.md describes them.
#pragma once

#include <string>

#include <absl/status/status.h>

#include "cli/flags/bench_flags.h"
#include "cli/flags/client_flags.h"
#include "cli/flags/serving_flags.h"
#include "cli/flags/worker_flags.h"

namespace conclave::cli {

absl::Status RunServe(const CoordinatorFlags& flags, const DeviceFlags& device);
absl::Status RunCoordinator(const CoordinatorFlags& flags);
absl::Status RunWorkerCommand(const WorkerFlags& flags);
absl::Status RunCheck(const CoordinatorFlags& serving, const CheckFlags& flags);
// For a command line that is wrong in the way that `usage_error` says. If the model is at fault
// too, which no flag would mend, this reports both as RunCheck does. Otherwise it is OK, and
// silent.
absl::Status ReportModelBeforeFlags(const ModelFlags& model, const CheckFlags& flags,
                                    const std::string& usage_error);
absl::Status RunChat(const ChatFlags& flags);
absl::Status RunStatus(const ClientFlags& flags);
absl::Status RunBench(const BenchFlags& flags);

}  // namespace conclave::cli
