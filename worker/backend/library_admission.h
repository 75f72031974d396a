// Decides which GPU libraries a worker uses. Each is tried in a process of its own, where a crash
// or a hang costs only a warning, and the verdict is remembered for that card and build.
#pragma once

#include <vector>

#include "checkpoint/checkpoint.h"
#include "conclave/control/control.pb.h"
#include "kernels/cuda/libraries/library.h"

namespace conclave::worker {

// Those that the model has a use for, and that pass. Call it before creating a context on the card,
// which may admit only one process at a time.
std::vector<kernels::Library> AdmitLibraries(const checkpoint::Checkpoint& checkpoint,
                                             const control::EngineSettings& settings, int ordinal);

}  // namespace conclave::worker
