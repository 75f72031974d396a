#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "cli/flags/serving_flags.h"
#include "conclave/control/control.pb.h"
#include "model/model_description.h"

namespace conclave::cli {

// What the flags mean for this model. The fields that identify its checkpoint are left empty.
absl::StatusOr<control::EngineSettings> EngineSettingsFor(const CoordinatorFlags& flags,
                                                          const model::ModelDescription& model);

// Says so if the settings have a larger block than the flags asked for.
std::optional<std::string> BlockSizeNotice(const CoordinatorFlags& flags,
                                           const control::EngineSettings& settings);

}  // namespace conclave::cli
