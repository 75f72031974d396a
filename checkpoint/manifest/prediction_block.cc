#include "checkpoint/manifest/prediction_block.h"

#include <algorithm>
#include <initializer_list>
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

}  // namespace

model::PredictionBlock FindPredictionBlock(const model::Family& family, const model::Config& config,
                                           const TensorsByName* tensors, Findings& findings) {
  const auto has_any = [&](std::initializer_list<std::string_view> modules) {
    return std::ranges::any_of(modules, [&](auto module) { return HasModule(*tensors, module); });
  };
  if (family.may_have_dspark &&
      (tensors != nullptr ? has_any({"markov_head", "main_proj"})
                          : config.TextModel().IsSet("dspark_block_size"))) {
    return model::PredictionBlock::kDspark;
  }
  const bool may_have_mtp = family.prediction_block != model::PredictionBlock::kNone;
  if (may_have_mtp && (tensors == nullptr || has_any({"enorm", "hnorm", "pre_fc_norm_hidden"}))) {
    return family.prediction_block;
  }
  std::string reason = fmt::format("multi-token prediction is not implemented for {}", family.name);
  if (family.may_have_dspark) reason = "the checkpoint has no DSpark drafter";
  if (may_have_mtp) reason = "the checkpoint has no MTP block";
  findings.AddNotice(
      "no prediction block",
      fmt::format(R"(serving without speculation: {}. The method "ngram" needs no MTP block)",
                  reason));
  return model::PredictionBlock::kNone;
}

}  // namespace conclave::checkpoint
