#pragma once

#include <absl/status/statusor.h>

#include "checkpoint/hub.h"
#include "cli/commands.h"
#include "coordinator/served_model.h"

namespace conclave {

struct OpenedModel {
  LocatedModel location;
  ServedModel model;
};

absl::StatusOr<OpenOptions> OpenOptionsFor(const ModelFlags& flags);

// Downloads the model if it must, showing progress on standard error, and runs the preflight.
absl::StatusOr<OpenedModel> OpenModel(const ModelFlags& flags, Files wanted = Files::kAll);

}  // namespace conclave
