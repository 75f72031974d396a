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

absl::Status ContextOverflow(Overflow overflow, std::string_view excess) {
  absl::Status status =
      InvalidArgument("This model's maximum context length is {} tokens. However, {}",
                      overflow.max_model_len, excess);
  status.SetPayload(
      kOverflowPayload,
      absl::Cord(std::string(reinterpret_cast<const char*>(&overflow), sizeof overflow)));
  return status;
}

std::optional<Overflow> OverflowIn(const absl::Status& status) {
  const auto payload = status.GetPayload(kOverflowPayload);
  if (!payload) return std::nullopt;
  Overflow overflow;
  std::string(*payload).copy(reinterpret_cast<char*>(&overflow), sizeof overflow);
  return overflow;
}

}  // namespace conclave::frontend
