// Whether this machine has an NVIDIA GPU at all. It needs no toolkit, so a build for CPUs knows
// too.
#pragma once

#include <optional>
#include <string>

namespace conclave::worker {

// Why there is none: no driver, no card, or all hidden on purpose. Empty if there is one, whether
// or not it can be used.
std::optional<std::string> WhyNoGpu();

}  // namespace conclave::worker
