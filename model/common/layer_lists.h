// Reads the settings that several sublayers have in one form.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>

#include "model/common/config.h"

namespace conclave::model {

// One of the `known` words for each layer. Without a list, or after a fault in it, `implied` gives
// them. The list may go on, for a drafter's layers.
std::vector<std::string> ReadLayerList(const Config& config, std::string_view key, int layers,
                                       std::initializer_list<std::string_view> known,
                                       absl::FunctionRef<std::string_view(int)> implied);

// Distinct layers in rising order, which the config counts from `first`. The result counts from 0.
std::vector<int> ReadLayerNumbers(const Config& config, std::string_view key, int layers,
                                  int first = 0);

int ReadPowerOfTwo(const Config& config, std::string_view key, Range range, int fallback);

}  // namespace conclave::model
