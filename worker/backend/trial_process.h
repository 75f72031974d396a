// kernels::TryLibrary, in a second run of this program. Its main calls TryLibraryIfAsked.
#pragma once

#include <absl/status/status.h>

#include "kernels/cuda/libraries/library.h"

namespace conclave::worker {

// A crash counts against the library. Running out of time, or being killed, does not.
absl::Status TryLibraryApart(int ordinal, kernels::Library library);

}  // namespace conclave::worker
