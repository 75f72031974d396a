#include "checkpoint/fingerprint.h"

#include <ranges>
#include <type_traits>
#include <variant>

#include <boost/pfr/core.hpp>
#include <fmt/core.h>

#include "base/digest.h"

namespace conclave::checkpoint {
namespace {

// Walks every field, so that a setting which is added to a sublayer is hashed too.
template <typename Value>
void AddValue(Digest& digest, const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    AddValue(digest, static_cast<int>(value));
  } else if constexpr (std::is_arithmetic_v<Value> ||
                       std::is_convertible_v<Value, std::string_view>) {
    digest.Add(fmt::format("{} ", value));
  } else if constexpr (std::ranges::range<Value>) {
    for (const auto& item : value) AddValue(digest, item);
  } else if constexpr (requires { value.has_value(); }) {
    if (value) AddValue(digest, *value);
  } else if constexpr (requires { value.index(); }) {
    AddValue(digest, value.index());
    std::visit([&](const auto& alternative) { AddValue(digest, alternative); }, value);
  } else if constexpr (!std::is_same_v<Value, model::TensorNames>) {  // the family decides those
    boost::pfr::for_each_field(value, [&](const auto& field) { AddValue(digest, field); });
  }
}

}  // namespace

std::string Fingerprint(const model::ModelDescription& model, const Manifest& manifest,
                        std::string_view samples) {
  Digest digest(Digest::Algorithm::kSha256);
  AddValue(digest, samples);
  AddValue<model::ModelBasics>(digest, model);
  AddValue(digest, model.layers);
  for (const auto& [id, matrix] : manifest) {
    AddValue(digest, id.role);
    AddValue(digest, matrix->format());
  }
  return digest.Finish().substr(0, 16);
}

}  // namespace conclave::checkpoint
