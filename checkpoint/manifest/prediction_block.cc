#include "checkpoint/manifest/prediction_block.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include <fmt/core.h>

namespace conclave::checkpoint {
namespace {

bool HasModule(const TensorsByName& tensors, std::string_view name) {
  const std::string within = fmt::format(".{}.", name);
  return std::ranges::any_of(
      tensors, [&](const auto& tensor) { return tensor.first.find(within) != std::string::npos; });
}

std::optional<std::string> WhyNoBlock(const model::Family& family, const TensorsByName* tensors) {
  if (family.prediction_block == model::PredictionBlock::kNone) {
    return fmt::format("multi-token prediction is not implemented for {}", family.name);
  }
  if (tensors == nullptr) return std::nullopt;
  if (HasModule(*tensors, "markov_head")) {
    return "the checkpoint has a DSpark drafter, which is not implemented, and no MTP block";
  }
  if (HasModule(*tensors, "enorm") || HasModule(*tensors, "hnorm")) return std::nullopt;
  return "the checkpoint has no MTP block";
}

}  // namespace

bool FindPredictionBlock(const model::Family& family, const TensorsByName* tensors,
                         Findings& findings) {
  const std::optional<std::string> reason = WhyNoBlock(family, tensors);
  if (reason) {
    findings.AddNotice(
        "no prediction block",
        fmt::format(R"(serving without speculation: {}. The method "ngram" needs no MTP block)",
                    *reason));
  }
  return !reason;
}

}  // namespace conclave::checkpoint
