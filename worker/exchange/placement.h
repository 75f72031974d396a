#pragma once

#include <cstdint>
#include <vector>

namespace conclave::worker {

// For each layer and each of its experts, the group rank that holds it. Dense layers are empty.
using Placement = std::vector<std::vector<int32_t>>;

}  // namespace conclave::worker
