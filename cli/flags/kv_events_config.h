// --kv-events-config, as vLLM and SGLang read it.
#pragma once

#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "frontend/api/options.h"

namespace conclave::cli {

// Empty if the JSON object asks for no events.
absl::StatusOr<std::optional<frontend::KvEventOptions>> ParseKvEventsConfig(
    const std::string& text);

}  // namespace conclave::cli
