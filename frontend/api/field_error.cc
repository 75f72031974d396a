#include "frontend/api/field_error.h"

#include <absl/strings/cord.h>

namespace conclave::frontend {
namespace {

constexpr const char* kPayloadName = "conclave/field";
constexpr const char* kOverflowPayload = "conclave/overflow";

}  // namespace

absl::Status Blaming(std::string_view field, absl::Status status) {
  if (!status.ok() && !status.GetPayload(kPayloadName)) {
    status.SetPayload(kPayloadName, absl::Cord(std::string(field)));
  }
  return status;
}

std::string BlamedField(const absl::Status& status) {
  return std::string(status.GetPayload(kPayloadName).value_or(absl::Cord()));
}

absl::Status ContextOverflow(int max_model_len, std::string_view excess) {
  absl::Status status = InvalidArgument(
      "This model's maximum context length is {} tokens. However, {}", max_model_len, excess);
  status.SetPayload(kOverflowPayload, absl::Cord());
  return status;
}

bool IsContextOverflow(const absl::Status& status) {
  return status.GetPayload(kOverflowPayload).has_value();
}

}  // namespace conclave::frontend
