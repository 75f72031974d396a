#include "checkpoint/manifest/text_prefix.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include <fmt/core.h>

#include "base/printable.h"

namespace conclave::checkpoint {
namespace {

// Every model has several of these, so that a checkpoint that lacks one is told just that.
constexpr auto kLandmarks =
    std::to_array<std::string_view>({"embed_tokens.weight", "layers.0.input_layernorm.weight",
                                     "layers.0.post_attention_layernorm.weight",
                                     "layers.0.attn_norm.weight", "layers.0.ffn_norm.weight"});

constexpr auto kTextOnlyPrefixes = std::to_array<std::string_view>({"model."});
constexpr auto kShortNamePrefixes = std::to_array<std::string_view>({"", "model."});
constexpr auto kMultimodalPrefixes =
    std::to_array<std::string_view>({"model.language_model.", "language_model.model."});

// Each tensor's name repeats the prefix, so a file must not choose an enormous one.
constexpr size_t kLongestPrefix = 200;

ptrdiff_t CountLandmarks(const TensorsByName& tensors, std::string_view prefix) {
  return std::ranges::count_if(kLandmarks, [&](std::string_view landmark) {
    return tensors.contains(fmt::format("{}{}", prefix, landmark));
  });
}

bool IsPrefix(std::string_view text) {
  return text.empty() || (text.ends_with('.') && text.size() <= kLongestPrefix);
}

}  // namespace

std::string FindTextPrefix(const TensorsByName& tensors, const model::Family& family,
                           bool is_labelled_multimodal, Findings& findings) {
  std::span<const std::string_view> usual = kTextOnlyPrefixes;
  if (family.names.usually_lack_prefix) usual = kShortNamePrefixes;
  if (is_labelled_multimodal) usual = kMultimodalPrefixes;
  std::vector<std::string_view> candidates(usual.begin(), usual.end());
  for (const auto& [name, tensor] : tensors) {
    for (const std::string_view landmark : kLandmarks) {
      if (!name.ends_with(landmark)) continue;
      const std::string_view before(name.data(), name.size() - landmark.size());
      if (IsPrefix(before)) candidates.push_back(before);
    }
  }
  const std::string_view prefix = *std::ranges::max_element(
      candidates, {}, [&](std::string_view each) { return CountLandmarks(tensors, each); });
  if (std::ranges::find(usual, prefix) == usual.end()) {
    findings.AddWarning(
        "prefix", fmt::format("config.json names a {} architecture, whose layers are {}layers.*, "
                              "but the tensors are {}layers.* and are used as they are",
                              is_labelled_multimodal ? "multimodal" : "text-only", usual.front(),
                              Printable(prefix)));
  }
  return std::string(prefix);
}

std::vector<std::string> EnclosingPrefixes(std::string prefix) {
  std::vector<std::string> prefixes = {prefix};
  while (!prefix.empty()) {
    prefix.pop_back();
    // Without a dot, npos + 1 is 0.
    prefix.resize(prefix.rfind('.') + 1);
    prefixes.push_back(prefix);
  }
  return prefixes;
}

}  // namespace conclave::checkpoint
