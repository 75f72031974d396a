// The file of --config: a YAML mapping from flags to their values.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::cli {

struct ConfigEntry {
  std::string flag;  // with dashes before it
  int line = 0;
  // A scalar as it was written, each item of a list, or a mapping as JSON. Empty for null.
  std::vector<std::string> values;
  std::optional<std::string> list_as_json;
};

// An error names the file.
absl::StatusOr<std::vector<ConfigEntry>> ReadConfigFile(const std::string& path);

// As YAML 1.1 spells them, or 1 and 0.
std::optional<bool> ParseBoolean(const std::string& text);

}  // namespace conclave::cli
