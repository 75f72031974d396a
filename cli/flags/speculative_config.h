// The value of --speculative-config: a JSON object with vLLM's keys.
#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

namespace conclave::control {
class Speculation;
}  // namespace conclave::control

namespace conclave::cli {

// The most drafts that may be asked for. An MTP block gives fewer, and so does DSpark.
inline constexpr int kMostDrafts = 8;

// Empty text asks for no speculation. An error names the key at fault.
absl::StatusOr<control::Speculation> ParseSpeculativeConfig(std::string_view text);

// The same as a validator for flags: the error's message, or nothing.
std::string CheckSpeculativeConfig(const std::string& text);

}  // namespace conclave::cli
