#include "cli/flags/speculative_config.h"

#include <algorithm>
#include <array>
#include <limits>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "conclave/control/control.pb.h"
#include "kernels/slot_operands.h"
#include "worker/cache/cache_layout.h"

namespace conclave::cli {
namespace {

using control::Speculation;

constexpr int kDefaultNgram = 5;
constexpr int kLongestNgram = 64;
static_assert(kMostDrafts <= worker::kMaxUncommittedTokens);

constexpr std::string_view kMethod = "method";
constexpr std::string_view kDepth = "num_speculative_tokens";
constexpr std::string_view kTiers = "num_speculative_tokens_per_batch_size";
constexpr std::string_view kShortest = "prompt_lookup_min";
constexpr std::string_view kLongest = "prompt_lookup_max";
constexpr std::array kKeys = {kMethod, kDepth, kTiers, kShortest, kLongest};

// Null if the key is absent.
Json ValueOf(const Json& config, std::string_view key) {
  return config.value(std::string(key), Json());
}

absl::StatusOr<int> ReadInteger(const Json& value, std::string_view name, int least, int most) {
  if (value.is_number_integer() && value >= least && value <= most) return value.get<int>();
  return InvalidArgument("{} must be a whole number from {} to {}, not {}", name, least, most,
                         Printable(value.dump(), 40));
}

absl::StatusOr<Speculation::Method> ReadMethod(const Json& name) {
  // The checkpoint says which drafter it has. vLLM has a name for each family's MTP block.
  if (name == "mtp" || name == "dspark" ||
      (name.is_string() && name.get_ref<const std::string&>().ends_with("_mtp"))) {
    return Speculation::METHOD_MTP;
  }
  if (name == "ngram" || name == "ngram_gpu") return Speculation::METHOD_NGRAM;
  return InvalidArgument(R"({} must be "mtp", "dspark" or "ngram", not {})", kMethod,
                         Printable(name.dump(), 40));
}

// As in vLLM, either length stands for both when it comes alone.
absl::Status ReadNgramLengths(const Json& config, Speculation& settings) {
  const Json shortest = ValueOf(config, kShortest);
  const Json longest = ValueOf(config, kLongest);
  int length = kDefaultNgram;
  if (!longest.is_null()) {
    ASSIGN_OR_RETURN(length, ReadInteger(longest, kLongest, 1, kLongestNgram));
    settings.set_longest_ngram(length);
  }
  if (!shortest.is_null()) {
    ASSIGN_OR_RETURN(
        length, ReadInteger(shortest, kShortest, 1, longest.is_null() ? kLongestNgram : length));
  }
  settings.set_shortest_ngram(length);
  if (longest.is_null()) settings.set_longest_ngram(length);
  return absl::OkStatus();
}

absl::Status ReadTiers(const Json& ranges, Speculation& settings) {
  constexpr int kMost = std::numeric_limits<int>::max() - 1;
  const auto is_triple = [](const Json& range) { return range.is_array() && range.size() == 3; };
  if (!ranges.is_array() || ranges.empty() ||
      !std::all_of(ranges.begin(), ranges.end(), is_triple)) {
    return InvalidArgument("it must be a list of [first batch size, last batch size, drafts]");
  }
  int last = 0;
  for (const Json& range : ranges) {
    ASSIGN_OR_RETURN(const int first,
                     ReadInteger(range[0], "a range's start", last + 1, last == 0 ? 1 : kMost));
    ASSIGN_OR_RETURN(last, ReadInteger(range[1], "a range's end", first, kMost));
    ASSIGN_OR_RETURN(const int depth, ReadInteger(range[2], "a range's drafts", 0, kMost));
    Speculation::Tier& tier = *settings.add_tiers();
    tier.set_fewest_sequences(first);
    tier.set_depth(depth);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Speculation> ParseSpeculativeConfig(std::string_view text) {
  Speculation settings;
  if (text.empty()) return settings;
  ASSIGN_OR_RETURN(const Json config, ParseJson(text));
  if (!config.is_object()) return InvalidArgument("expected a JSON object");

  if (!ValueOf(config, "model").is_null()) {
    return InvalidArgument(
        R"(a draft model of its own is not supported. Use the method "mtp" or "dspark" for the drafter in the checkpoint, or "ngram")");
  }
  ASSIGN_OR_RETURN(const Speculation::Method method, ReadMethod(ValueOf(config, kMethod)));
  settings.set_method(method);
  const bool is_ngram = method == Speculation::METHOD_NGRAM;
  for (const auto& entry : config.items()) {
    if (std::ranges::find(kKeys, entry.key()) == kKeys.end()) {
      return InvalidArgument("unknown key \"{}\"; the keys are {}", Printable(entry.key(), 60),
                             fmt::join(kKeys, ", "));
    }
    if (!is_ngram && entry.key().starts_with("prompt_lookup") && !entry.value().is_null()) {
      return InvalidArgument("{} is only for the method \"ngram\"", entry.key());
    }
  }

  Json drafts = ValueOf(config, kDepth);
  if (drafts.is_null() && !is_ngram) {
    drafts = ValueOf(config, kMethod) == "dspark" ? kernels::kMostSlotDrafts : 1;
  }
  ASSIGN_OR_RETURN(const int depth, ReadInteger(drafts, kDepth, 1, kMostDrafts));
  settings.set_depth(depth);
  if (is_ngram) RETURN_IF_ERROR(ReadNgramLengths(config, settings));
  if (const Json ranges = ValueOf(config, kTiers); !ranges.is_null()) {
    RETURN_IF_ERROR(WithContext(ReadTiers(ranges, settings), kTiers));
  }
  return settings;
}

std::string CheckSpeculativeConfig(const std::string& text) {
  return std::string(Message(ParseSpeculativeConfig(text).status()));
}

}  // namespace conclave::cli
