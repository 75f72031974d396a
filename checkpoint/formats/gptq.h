#pragma once

#include <optional>

#include "checkpoint/files/tensor_store.h"

namespace conclave::checkpoint {

// The two versions have the same headers, but a symmetric model's zero points tell them apart.
// Returns 1 or 2 if a sample of the largest GPTQ module's does.
std::optional<int> SampleGptqVersion(const TensorStore& store);

}  // namespace conclave::checkpoint
