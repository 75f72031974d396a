#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "base/findings.h"
#include "model/common/config.h"

namespace conclave::checkpoint {

// Reads the folder's generation_config.json, which is optional, beside the model's `config`.
std::vector<int32_t> ReadEndTokens(const std::filesystem::path& folder, const model::Config& config,
                                   int vocabulary_size, Findings& findings);

}  // namespace conclave::checkpoint
