#pragma once

#include <filesystem>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/findings.h"
#include "base/json.h"
#include "model/common/config.h"

namespace conclave::checkpoint {

// Reads config.json or the like. The error is kNotFound only when the file does not exist.
// `findings` must outlive the result.
absl::StatusOr<model::Config> ReadConfig(const std::filesystem::path& path, Findings& findings);

// The folder's config.json, changed by `overrides`: a JSON object, or empty for none. As in vLLM, a
// key replaces the config's, and text_config is merged at every depth. A key that a multimodal
// config lacks at its top is for the text model. New rope_parameters keep the old base.
absl::StatusOr<Json> ReadModelSettings(const std::filesystem::path& folder,
                                       std::string_view overrides);
// The same as a Config, with ReadConfig's contract.
absl::StatusOr<model::Config> ReadModelConfig(const std::filesystem::path& folder,
                                              std::string_view overrides, Findings& findings);

}  // namespace conclave::checkpoint
