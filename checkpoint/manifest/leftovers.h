// Tensors that no weight is read from.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/files/safetensors.h"
#include "checkpoint/formats/format.h"

namespace conclave::checkpoint {

// Why the tensor may be set aside, if it may. The text is static.
std::optional<std::string_view> WhyHarmless(const TensorsByName::value_type& leftover,
                                            const TensorsByName& tensors, const FormatHints& hints);

// What to do about one that may not.
std::string_view AdviceOnLeftover(std::string_view name);

}  // namespace conclave::checkpoint
