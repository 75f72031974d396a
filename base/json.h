// Parsing of JSON from outside. To use a value, also include <nlohmann/json.hpp>; that header is
// slow to compile, so this one only declares the types.
#pragma once

#include <filesystem>
#include <string_view>

#include <absl/status/statusor.h>
#include <nlohmann/json_fwd.hpp>

namespace conclave {

// Objects are sorted by key, with logarithmic look-up.
using Json = nlohmann::json;
// Objects keep their order, which chat templates can see. Look-up is linear.
using OrderedJson = nlohmann::ordered_json;

inline constexpr int kMaxJsonDepth = 128;
// An ordered object takes quadratic time to build, so its size has a limit.
inline constexpr int kMaxOrderedJsonKeys = 4096;

// Parses strict JSON within the limits above. The error gives the line and column.
absl::StatusOr<Json> ParseJson(std::string_view text);
absl::StatusOr<OrderedJson> ParseOrderedJson(std::string_view text);

// Reads a file that Python wrote: a byte order mark is skipped, and the bare NaN, Infinity and
// -Infinity become null. The top level must be an object. Errors name the file, and are kNotFound
// only when it does not exist.
absl::StatusOr<Json> ReadJsonObject(const std::filesystem::path& path);
// The same, but a file that does not exist is an empty object.
absl::StatusOr<Json> ReadOptionalJsonObject(const std::filesystem::path& path);

}  // namespace conclave
