// Every flag that one command recognises: its own, and its peers'.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "cli/switching/peer_flags.h"

namespace conclave::cli {

enum class Arity { kSwitch, kOne, kList };

struct OwnFlag {
  std::vector<std::string> names;  // with their dashes, and the usual one first
  Arity arity = Arity::kSwitch;
};

struct KnownFlag {
  enum class Treatment { kUsed, kRefused, kIgnored };

  Arity arity = Arity::kSwitch;
  Treatment treatment = Treatment::kUsed;
  std::string name;  // for kUsed, the name that all of its spellings share
  std::string key;   // what follows the first dot in --flag.key.key
  bool negated = false;
  PeerFlags row;  // empty for a flag that only Conclave defines

  bool IsHarmless(std::string_view value) const;
};

class FlagCatalog {
 public:
  FlagCatalog(const std::vector<OwnFlag>& own, const PeerTable& peers);

  // Takes `_` for `-`, --no- before a switch, and .key after a flag with a value. The error
  // suggests the nearest flag.
  absl::StatusOr<KnownFlag> Find(std::string_view spelling) const;

 private:
  struct Entry {
    std::string spelling;
    KnownFlag flag;
  };

  void AddRows(std::span<const PeerFlags> rows, KnownFlag::Treatment treatment);
  std::optional<KnownFlag> Match(const std::string& name) const;

  std::vector<Entry> entries_;  // the first match counts
};

// The candidate that `word` begins, or else the one that the fewest edits turn it into.
std::string Nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace conclave::cli
