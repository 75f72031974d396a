// Finds the settings that describing a model did not read. `config` is the text model's, and the
// model must have been described from it.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/families.h"
#include "model/model_description.h"

namespace conclave::model {

// Warns of those about positions, unless the value is neutral or repeats one that was read.
void WarnOfUnusedRopeKeys(const Config& config, const ModelDescription& model);

// All that are not known to leave the logits as they are.
std::vector<Config::Entry> UnknownSettings(const Family& family, const Config& config,
                                           const ModelDescription& model);

}  // namespace conclave::model
