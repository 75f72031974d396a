#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/findings.h"

namespace conclave {

// Reads the folder's generation_config.json, which is optional, beside the model's `config`.
std::vector<int32_t> ReadEndTokens(const std::filesystem::path& folder, const Config& config,
                                   int vocabulary_size, Findings& findings);

}  // namespace conclave
