// Reads and edits the JSON values of flags as text, so that one file pays for the JSON library.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::cli {

std::string QuoteJson(std::string_view text);

// As vLLM reads `--flag.a.b VALUE`: it sets {"a": {"b": VALUE}} in `object`, which may be empty.
// A value that is not JSON is a string, and a + after the last key appends a list, split at commas.
absl::StatusOr<std::string> WithKey(std::string_view object, std::string key,
                                    const std::string& value);

absl::StatusOr<std::string> WithoutKey(std::string_view object, const std::string& key);

// A string is given as its text, and any other value as JSON.
absl::StatusOr<std::map<std::string, std::string>> MembersOf(std::string_view object);

absl::StatusOr<std::vector<std::string>> StringsOf(std::string_view list);

}  // namespace conclave::cli
