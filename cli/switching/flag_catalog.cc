#include "cli/switching/flag_catalog.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include <absl/strings/str_split.h>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::cli {
namespace {

constexpr std::string_view kNegation = "--no-";
constexpr size_t kLongestName = 100;
constexpr std::string_view kObjectFlags[] = {"--default-chat-template-kwargs",
                                             "--override-generation-config",
                                             "--reasoning-config",
                                             "--speculative-config",
                                             "--structured-outputs-config",
                                             "--extra-body",
                                             "--preferred-sampling-params",
                                             "--hf-overrides"};

std::vector<std::string> SplitIntoWords(std::string_view text) {
  return absl::StrSplit(std::string(text), ' ', absl::SkipEmpty());
}

// Removes the mark of how many values a name in the table takes.
Arity TakeArity(std::string& name) {
  const Arity arity = name.ends_with('=')   ? Arity::kOne
                      : name.ends_with('.') ? Arity::kList
                                            : Arity::kSwitch;
  name.erase(name.find_last_not_of("=.") + 1);
  return arity;
}

// Returns what followed the first dot.
std::string TakeKey(std::string& name) {
  const size_t dot = name.find('.');
  if (dot == std::string::npos) return {};
  std::string key = name.substr(dot + 1);
  name.resize(dot);
  return key;
}

bool TakesKeys(const KnownFlag& flag) {
  if (flag.treatment != KnownFlag::Treatment::kUsed) return flag.arity != Arity::kSwitch;
  return flag.key.empty() && std::ranges::count(kObjectFlags, flag.name) > 0;
}

bool IsPattern(const std::string& spelling) { return spelling.find('*') != std::string::npos; }

size_t EditDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i <= to.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

bool KnownFlag::IsHarmless(std::string_view value) const {
  return std::ranges::count(SplitIntoWords(row.harmless), value) > 0;
}

FlagCatalog::FlagCatalog(const std::vector<OwnFlag>& own, const PeerTable& peers) {
  AddRows(peers.renamed, KnownFlag::Treatment::kUsed);
  for (const OwnFlag& flag : own) {
    for (const std::string& name : flag.names) {
      entries_.push_back({name, {.arity = flag.arity, .name = flag.names.front()}});
    }
  }
  AddRows(peers.refused, KnownFlag::Treatment::kRefused);
  AddRows(peers.ignored, KnownFlag::Treatment::kIgnored);
  std::ranges::stable_partition(entries_,
                                [](const Entry& entry) { return !IsPattern(entry.spelling); });
}

void FlagCatalog::AddRows(std::span<const PeerFlags> rows, KnownFlag::Treatment treatment) {
  for (const PeerFlags& row : rows) {
    KnownFlag flag = {.treatment = treatment, .row = row};
    if (treatment == KnownFlag::Treatment::kUsed) {
      flag.name = row.text;
      flag.key = TakeKey(flag.name);
      flag.negated = flag.name.starts_with(kNegation);
      if (flag.negated) flag.name.replace(0, kNegation.size(), "--");
    }
    for (std::string& spelling : SplitIntoWords(row.names)) {
      flag.arity = TakeArity(spelling);
      entries_.push_back({std::move(spelling), flag});
    }
  }
}

std::optional<KnownFlag> FlagCatalog::Match(const std::string& name) const {
  for (const auto& [spelling, flag] : entries_) {
    if (fnmatch(spelling.c_str(), name.c_str(), 0) != 0) continue;
    KnownFlag found = flag;
    if (found.name.empty()) found.name = name;
    return found;
  }
  return std::nullopt;
}

absl::StatusOr<KnownFlag> FlagCatalog::Find(std::string_view spelling) const {
  std::string name(spelling.substr(0, kLongestName));
  const std::string key = TakeKey(name);
  std::ranges::replace(name, '_', '-');

  if (name.starts_with(kNegation) && key.empty()) {
    std::optional<KnownFlag> flag = Match("--" + name.substr(kNegation.size()));
    // Some of the tables' patterns cover switches beside flags with values.
    if (flag && (flag->arity == Arity::kSwitch || flag->treatment != KnownFlag::Treatment::kUsed)) {
      flag->arity = Arity::kSwitch;
      flag->negated = !flag->negated;
      return *flag;
    }
  } else if (std::optional<KnownFlag> flag = Match(name)) {
    if (key.empty()) return *flag;
    if (!TakesKeys(*flag)) return InvalidArgument("{} has no keys", Printable(name));
    flag->arity = Arity::kOne;
    flag->key = key;
    return *flag;
  }

  std::vector<std::string> candidates;
  for (const auto& [known, flag] : entries_) {
    if (IsPattern(known)) continue;
    candidates.push_back(known);
    if (flag.arity == Arity::kSwitch && name.starts_with(kNegation) && known.starts_with("--")) {
      candidates.push_back(std::string(kNegation) + known.substr(2));
    }
  }
  return InvalidArgument("unknown flag {}; the nearest is {}", Printable(name),
                         Nearest(name, candidates));
}

std::string Nearest(std::string_view word, const std::vector<std::string>& candidates) {
  const auto distance = [&](const std::string& candidate) {
    return std::pair(!candidate.starts_with(word), EditDistance(word, candidate));
  };
  return *std::ranges::min_element(candidates, {}, distance);
}

}  // namespace conclave::cli
