#pragma once

#include <absl/status/statusor.h>

#include "checkpoint/hub/hub.h"
#include "cli/flags/serving_flags.h"
#include "frontend/requests/served_model.h"

namespace conclave::cli {

struct OpenedModel {
  checkpoint::LocatedModel location;
  frontend::ServedModel model;
};

absl::StatusOr<checkpoint::OpenOptions> OpenOptionsFor(const ModelFlags& flags);

// Downloads the model if it must, showing progress on standard error, and runs the preflight.
absl::StatusOr<OpenedModel> OpenModel(const ModelFlags& flags,
                                      checkpoint::Files wanted = checkpoint::Files::kAll);

}  // namespace conclave::cli
