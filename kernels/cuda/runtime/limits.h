// The refusal of a size that the CUDA kernels do not take.
#pragma once

#include <string_view>

#include <absl/status/status.h>

#include "base/status.h"

namespace conclave::kernels::cuda {

inline absl::Status CheckAtMost(int found, int limit, std::string_view what) {
  if (found <= limit) return absl::OkStatus();
  return Unimplemented("CUDA takes at most {} {}, found {}; --device cpu has no such limit", limit,
                       what, found);
}

}  // namespace conclave::kernels::cuda
