// How a checkpoint's ranks would fare on each device that `check` knows.
#pragma once

#include "checkpoint/checkpoint.h"
#include "cli/check/check_report.h"
#include "cli/flags/serving_flags.h"
#include "conclave/control/control.pb.h"

namespace conclave::cli {

// Fills in what each rank holds, and how it fares on the card that `own` names, or else on every
// device. `settings` are what `flags` come to.
void WeighRanks(const checkpoint::Checkpoint& checkpoint, const CoordinatorFlags& flags,
                const control::EngineSettings& settings, const CheckFlags& own,
                CheckReport& report);

}  // namespace conclave::cli
