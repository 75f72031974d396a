// The peers' flags whose meaning depends on other flags.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "cli/switching/invocation.h"

namespace conclave::cli {

// What a command line and its config file come to.
struct Settings {
  // By KnownFlag::name. No list is empty, and a switch is "true" or "false".
  std::map<std::string, std::vector<std::string>> values;
  std::set<std::string> spellings;  // the flags as they were given, with `-` for `_`
  std::vector<std::string> notices;
  std::vector<std::string> layout_resets;  // see CheckFlags
};

// Leaves only Conclave's own flags, and variables, in the settings of a command that serves.
absl::Status ResolveCombinations(const Invocation& invocation, Settings& settings);

}  // namespace conclave::cli
