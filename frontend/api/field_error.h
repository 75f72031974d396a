// Errors that say what in a request is at fault, for the `param` and `code` of an HTTP error.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/status.h"

namespace conclave::frontend {

// The same status, which blames `field` unless it is OK or already blames another.
absl::Status Blaming(std::string_view field, absl::Status status);
// Empty if it blames none.
std::string BlamedField(const absl::Status& status);

struct Overflow {
  int64_t max_model_len = 0;
  int64_t prompt_tokens = 0;  // 0 if they were not counted
  int64_t max_tokens = 0;     // 0 if the prompt alone is too long
};

// A kInvalidArgument in the words by which agents and gateways know to shorten a conversation.
absl::Status ContextOverflow(Overflow overflow, std::string_view excess);
std::optional<Overflow> OverflowIn(const absl::Status& status);
inline bool IsContextOverflow(const absl::Status& status) { return OverflowIn(status).has_value(); }

// A kInvalidArgument that blames the field, and whose message is its name and then the complaint.
template <typename... Args>
absl::Status BadField(std::string_view field, fmt::format_string<Args...> complaint,
                      Args&&... args) {
  return Blaming(
      field, InvalidArgument("{} {}", field, fmt::format(complaint, std::forward<Args>(args)...)));
}

}  // namespace conclave::frontend
