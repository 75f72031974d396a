#include "text/parsers/call_object.h"

#include <algorithm>

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace conclave::text {

std::optional<WholeCall> ReadCallObject(std::string_view json) {
  OrderedJson call = ParseOrderedJson(json).value_or(OrderedJson());
  if (!call.contains("name") || !call["name"].is_string()) return std::nullopt;
  std::string name = call["name"];
  if (name.empty()) return std::nullopt;
  if (call.size() == 1) return WholeCall{std::move(name), "{}"};

  const auto found = call.find(call.contains("arguments") ? "arguments" : "parameters");
  if (found == call.end()) return std::nullopt;
  OrderedJson arguments = found->is_null() ? OrderedJson::object() : std::move(*found);
  if (arguments.is_string()) {
    arguments = ParseOrderedJson(arguments.get<std::string>()).value_or(OrderedJson());
  }
  if (!arguments.is_object()) return std::nullopt;
  return WholeCall{std::move(name), arguments.dump()};
}

bool HasStrayArgument(std::string_view json, const ToolSet& tools, std::string_view tool) {
  const Json call = ParseJson(json).value_or(Json::object());
  return std::ranges::any_of(call.get_ref<const Json::object_t&>(), [&](const auto& member) {
    const std::string& key = member.first;
    return key != "name" && key != "arguments" && key != "parameters" &&
           tools.Find(tool, key) != nullptr;
  });
}

}  // namespace conclave::text
