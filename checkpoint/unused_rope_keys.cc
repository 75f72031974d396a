#include "checkpoint/unused_rope_keys.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/core.h>

#include "checkpoint/formats/format.h"

namespace conclave {
namespace {

struct Harmless {
  std::string_view keys;
  std::string_view value;  // any, when empty
};

constexpr auto kHarmless = std::to_array<Harmless>({
    // For text, time, height and width are all the position.
    {"mrope_section, mrope_interleaved", ""},
    // Only the dynamic form of YaRN asks.
    {"finetuned", ""},
    {"factor, attention_factor, attn_factor, extrapolation_factor, mscale, partial_rotary_factor, "
     "rotary_pct, rope_ratio",
     "1"},
    {"mscale_all_dim", "0"},
    {"rope_type, type", R"("default")"},
    {"position_embedding_type", R"("rope")"},
    {"apply_yarn_scaling", "true"},
    {"rope_interleaved, rope_traditional, use_fope, alibi, use_alibi", "false"},
});

bool IsAboutPositions(std::string_view key) {
  const std::string words = fmt::format("_{}_", key);
  return std::ranges::any_of(
      std::array{"_rope_", "_mrope_", "_rotary_", "_yarn_", "_alibi_", "_position_embedding_"},
      [&](const char* word) { return words.find(word) != std::string::npos; });
}

bool IsHarmless(const Config::Entry& entry) {
  return std::ranges::any_of(kHarmless, [&](const Harmless& each) {
    return IsListed(entry.key, each.keys) && (each.value.empty() || each.value == entry.value);
  });
}

// Some keys have an older name too.
bool MeanTheSame(std::string_view key, std::string_view other) {
  return key == other ||
         std::ranges::any_of(
             std::array{"type, rope_type", "rope_local_base_freq, rope_theta"},
             [&](const char* names) { return IsListed(key, names) && IsListed(other, names); });
}

}  // namespace

void WarnOfUnusedRopeKeys(const Config& config) {
  const std::vector<Config::Entry> entries = config.Entries(IsAboutPositions);
  for (const Config::Entry& entry : entries) {
    const auto is_used_twin = [&](const Config::Entry& other) {
      return other.was_read && other.value == entry.value && MeanTheSame(other.key, entry.key);
    };
    if (IsHarmless(entry) || std::ranges::any_of(entries, is_used_twin)) continue;
    config.Warn(entry,
                "and is not used: this model's RoPE has no such setting, or reads it elsewhere");
  }
}

}  // namespace conclave
