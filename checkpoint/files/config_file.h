#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "base/findings.h"
#include "model/common/config.h"

namespace conclave::checkpoint {

// Reads config.json or the like. The error is kNotFound only when the file does not exist.
// `findings` must outlive the result.
absl::StatusOr<model::Config> ReadConfig(const std::filesystem::path& path, Findings& findings);

}  // namespace conclave::checkpoint
