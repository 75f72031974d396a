#include "cli/switching/config_file.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <yaml-cpp/yaml.h>

#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"
#include "cli/flags/json_members.h"

namespace conclave::cli {
namespace {

constexpr size_t kMaxFileBytes = 1 << 20;
// Aliases can make a short file endless, or enormous.
constexpr int kMaxDepth = 32;
constexpr size_t kMaxValueBytes = 1 << 20;

// Only a scalar without quotes or a tag can be anything but a string.
std::string ScalarAsJson(const YAML::Node& node) {
  const std::string& text = node.Scalar();
  if (node.Tag() != "?") return QuoteJson(text);
  if (int64_t integer = 0; absl::SimpleAtoi(text, &integer)) return std::to_string(integer);
  if (double real = 0; absl::SimpleAtod(text, &real) && std::isfinite(real)) {
    return fmt::format("{}", real);
  }
  if (const std::optional<bool> truth = ParseBoolean(text)) return *truth ? "true" : "false";
  return QuoteJson(text);
}

absl::Status AppendJson(const YAML::Node& node, int depth, std::string& json) {
  if (depth > kMaxDepth || json.size() > kMaxValueBytes) {
    return InvalidArgument("the value is too large or too deeply nested");
  }
  if (!node.IsMap() && !node.IsSequence()) {
    json += node.IsScalar() ? ScalarAsJson(node) : "null";
    return absl::OkStatus();
  }
  json += node.IsMap() ? '{' : '[';
  const char* separator = "";
  for (const auto& item : node) {
    json += std::exchange(separator, ",");
    if (node.IsMap()) json += QuoteJson(item.first.Scalar()) + ':';
    RETURN_IF_ERROR(AppendJson(node.IsMap() ? item.second : YAML::Node(item), depth + 1, json));
  }
  json += node.IsMap() ? '}' : ']';
  return absl::OkStatus();
}

absl::StatusOr<std::string> AsText(const YAML::Node& node) {
  if (node.IsScalar()) return node.Scalar();
  std::string json;
  RETURN_IF_ERROR(AppendJson(node, 0, json));
  return json;
}

absl::Status ReadValue(const YAML::Node& node, ConfigEntry& entry) {
  if (node.IsNull()) return absl::OkStatus();
  ASSIGN_OR_RETURN(std::string whole, AsText(node));
  if (!node.IsSequence()) {
    entry.values = {std::move(whole)};
    return absl::OkStatus();
  }
  entry.list_as_json = std::move(whole);
  for (const YAML::Node& item : node) {
    if (item.IsNull()) return InvalidArgument("an item of the list is empty");
    ASSIGN_OR_RETURN(entry.values.emplace_back(), AsText(item));
  }
  return absl::OkStatus();
}

// YAML takes a lone CR for a line break, but yaml-cpp lets a comment run past it.
std::string WithLineFeeds(std::string text) {
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text;
}

absl::StatusOr<std::vector<ConfigEntry>> Parse(const std::string& text) {
  std::vector<YAML::Node> documents;
  try {
    for (const YAML::Node& document : YAML::LoadAll(text)) {
      if (!document.IsNull()) documents.push_back(document);
    }
  } catch (const YAML::Exception& error) {
    return InvalidArgument("line {}: {}", error.mark.line + 1, Printable(error.msg));
  }
  std::vector<ConfigEntry> entries;
  if (documents.empty()) return entries;
  if (documents.size() > 1 || !documents.front().IsMap()) {
    return InvalidArgument("expected one YAML mapping, with lines such as `port: 8000`");
  }
  for (const auto& item : documents.front()) {
    const std::string& key = item.first.Scalar();
    ConfigEntry& entry = entries.emplace_back();
    entry.flag = key.starts_with('-') ? key : "--" + key;
    entry.line = item.first.Mark().line + 1;
    RETURN_IF_ERROR(WithContext(ReadValue(item.second, entry), fmt::format("line {}", entry.line)));
  }
  return entries;
}

}  // namespace

absl::StatusOr<std::vector<ConfigEntry>> ReadConfigFile(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadTextStream(path, kMaxFileBytes);
  RETURN_IF_ERROR(WithContext(text.status(), "--config"));
  absl::StatusOr<std::vector<ConfigEntry>> entries = Parse(WithLineFeeds(*text));
  RETURN_IF_ERROR(WithContext(entries.status(), Printable(path)));
  return entries;
}

std::optional<bool> ParseBoolean(const std::string& text) {
  const std::string word = absl::AsciiStrToLower(text);
  if (word == "true" || word == "yes" || word == "on" || word == "1") return true;
  if (word == "false" || word == "no" || word == "off" || word == "0") return false;
  return std::nullopt;
}

}  // namespace conclave::cli
