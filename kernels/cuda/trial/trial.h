// Whether a library is right, and faster than the own kernels, on one card. This header needs no
// CUDA toolkit.
#pragma once

#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/libraries/library.h"

namespace conclave::kernels {

// What a verdict depends on, beside the build. Finding it creates no CUDA context.
struct TrialGround {
  bool is_hopper = false;
  std::string description;  // of the card, its driver and cuBLASLt
};
absl::StatusOr<TrialGround> FindTrialGround(int ordinal);

// Runs one job of a usual size with the library and without. A library that is at fault gives
// kFailedPrecondition; any other error says nothing of it. It may also crash or hang the process.
absl::Status TryLibrary(int ordinal, Library library);

}  // namespace conclave::kernels
