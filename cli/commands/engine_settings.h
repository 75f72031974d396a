#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "cli/flags/serving_flags.h"
#include "conclave/control/control.pb.h"
#include "model/model_description.h"

namespace conclave::cli {

// What the flags mean for this model. The fields that identify its checkpoint are left empty.
absl::StatusOr<control::EngineSettings> EngineSettingsFor(const CoordinatorFlags& flags,
                                                          const model::ModelDescription& model);

// Where the settings differ from what the flags asked for, or suit the model badly.
std::vector<std::string> SettingsNotices(const CoordinatorFlags& flags,
                                         const model::ModelDescription& model,
                                         const control::EngineSettings& settings);

}  // namespace conclave::cli
