#pragma once

#include <string>
#include <string_view>

#include "checkpoint/manifest/manifest.h"
#include "model/model_description.h"

namespace conclave::checkpoint {

// A short hash of every field of the description and of each weight's format, and of `samples`.
std::string Fingerprint(const model::ModelDescription& model, const Manifest& manifest,
                        std::string_view samples = {});

}  // namespace conclave::checkpoint
