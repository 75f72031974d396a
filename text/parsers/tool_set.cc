#include "text/parsers/tool_set.h"

#include <algorithm>
#include <set>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

using value_type::kAny;
using Parameters = std::map<std::string, ToolParameter, std::less<>>;

struct Description {
  Parameters parameters;
  ValueTypes types_of_others = kAny;
};

// Of references and alternatives within one another. What lies deeper may be of any type.
constexpr int kMaxSchemaDepth = 32;

constexpr std::pair<std::string_view, ValueTypes> kTypeNames[] = {
    {"string", value_type::kString},
    {"integer", value_type::kInteger},
    {"number", value_type::kInteger | value_type::kFraction},
    {"boolean", value_type::kBoolean},
    {"null", value_type::kNull},
    {"array", value_type::kArray},
    {"object", value_type::kObject}};
constexpr std::string_view kWordFormats[] = {"date",     "date-time", "duration", "email", "ipv4",
                                             "hostname", "ipv6",      "time",     "uri",   "uuid"};

const Json& Member(const Json& schema, const char* key) {
  static const Json absent;
  const auto found = schema.find(key);
  return found == schema.end() ? absent : *found;
}

std::string_view TextOf(const Json& value) {
  if (!value.is_string()) return {};
  return value.get_ref<const std::string&>();
}

ValueTypes TypesNamed(std::string_view name) {
  for (const auto& [known, types] : kTypeNames) {
    if (name == known) return types;
  }
  return kAny;
}

ValueTypes TypesOfValue(const Json& value) {
  if (value.is_number_integer()) return value_type::kInteger;
  if (value.is_string() && TrimSpaces(TextOf(value)) == TextOf(value)) return value_type::kWord;
  return TypesNamed(value.type_name());
}

// `choices` is a list, or a single choice. If it is absent, nothing is ruled out.
template <typename Function>
ValueTypes Union(const Json& choices, const Function& types_of) {
  ValueTypes types = choices.is_null() ? kAny : 0;
  for (const Json& choice : choices) types |= types_of(choice);
  return types;
}

// Visits each part of a schema once, however many references lead to it. It validates nothing.
class SchemaWalk {
 public:
  explicit SchemaWalk(const Json& root) : root_(root) { AddParameters(root, 0); }

  Description Describe() {
    const bool has_patterns = root_.contains("patternProperties");
    return {std::move(parameters_),
            has_patterns ? kAny : TypesOf(Member(root_, "additionalProperties"), 0)};
  }

 private:
  void AddParameters(const Json& schema, int depth) {
    if (!schema.is_object() || depth > kMaxSchemaDepth || !visited_.insert(&schema).second) return;
    for (const auto& [name, property] : Member(schema, "properties").items()) {
      parameters_[name].types |= TypesOf(property, depth);
    }
    AddParameters(Referent(schema), depth + 1);
    for (const char* key : {"then", "else"}) AddParameters(Member(schema, key), depth + 1);
    for (const char* key : {"allOf", "anyOf", "oneOf", "dependentSchemas"}) {
      for (const Json& part : Member(schema, key)) AddParameters(part, depth + 1);
    }
  }

  ValueTypes TypesOf(const Json& schema, int depth) {
    if (!schema.is_object() || depth > kMaxSchemaDepth) return kAny;
    const auto [known, is_new] = types_.emplace(&schema, kAny);
    if (!is_new) return known->second;

    const auto of_part = [&](const Json& part) { return TypesOf(part, depth + 1); };
    const auto of_name = [](const Json& name) { return TypesNamed(TextOf(name)); };
    ValueTypes types = Union(Member(schema, "type"), of_name) &
                       Union(Member(schema, "enum"), TypesOfValue) &
                       Union(Member(schema, "anyOf"), of_part) &
                       Union(Member(schema, "oneOf"), of_part) & of_part(Referent(schema));
    for (const Json& part : Member(schema, "allOf")) types &= of_part(part);
    if (schema.contains("const")) types &= TypesOfValue(schema["const"]);
    if (std::ranges::count(kWordFormats, TextOf(Member(schema, "format"))) > 0) {
      types &= ~value_type::kPaddedString;
    }
    if (Member(schema, "nullable") == true) types |= value_type::kNull;
    return known->second = types;
  }

  // Not an object, if the schema refers to nothing inside the root.
  const Json& Referent(const Json& schema) const {
    const Json& reference = Member(schema, "$ref");
    if (!TextOf(reference).starts_with('#')) return reference;
    try {
      return root_.at(Json::json_pointer(std::string(TextOf(reference).substr(1))));
    } catch (const Json::exception&) {
      return reference;
    }
  }

  const Json& root_;
  std::set<const Json*> visited_;
  std::map<const Json*, ValueTypes> types_;
  Parameters parameters_;
};

absl::StatusOr<Description> ReadTool(const ToolSchema& tool) {
  const std::string_view name = tool.name;
  if (name.empty() || name.size() > Lookahead::kMaxWordBytes || TrimSpaces(name) != name ||
      name.find_first_of(kNameStops) != std::string_view::npos) {
    return InvalidArgument(
        "name: expected 1 to {} bytes on one line, with none of <>\"\\` and no space at either "
        "end, found \"{}\"",
        Lookahead::kMaxWordBytes, Printable(name, 60));
  }
  if (tool.parameters_json.empty()) return Description();
  const absl::StatusOr<Json> schema = ParseJson(tool.parameters_json);
  RETURN_IF_ERROR(WithContext(schema.status(), "parameters"));
  if (!schema->is_object()) {
    return InvalidArgument("parameters: expected an object, found {}", schema->type_name());
  }
  return SchemaWalk(*schema).Describe();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const ToolSet>> ToolSet::Create(std::vector<ToolSchema> tools) {
  auto set = std::make_shared<ToolSet>();
  for (size_t index = 0; index < tools.size(); ++index) {
    absl::StatusOr<Description> description = ReadTool(tools[index]);
    RETURN_IF_ERROR(WithContext(description.status(), fmt::format("tools[{}]", index)));
    if (tools[index].input_grammar && (description->parameters.size() != 1 ||
                                       !description->parameters.contains(kInputParameter))) {
      return InvalidArgument("tools[{}]: a tool with a grammar must have one parameter, named {}",
                             index, kInputParameter);
    }
    // Clients that gather tools from several servers repeat a name at times. The first counts.
    set->parameters_.emplace(tools[index].name, std::move(description->parameters));
    set->types_of_others_.emplace(tools[index].name, description->types_of_others);
  }
  set->tools_ = std::move(tools);
  return set;
}

bool ToolSet::IsStrict(std::string_view tool) const {
  const auto found = std::ranges::find(tools_, tool, &ToolSchema::name);
  return found != tools_.end() && found->strict;
}

std::vector<std::string> ToolSet::ParameterNames(std::string_view tool) const {
  std::vector<std::string> names;
  if (const auto parameters = parameters_.find(tool); parameters != parameters_.end()) {
    for (const auto& [name, parameter] : parameters->second) names.push_back(name);
  }
  return names;
}

const ToolParameter* ToolSet::Find(std::string_view tool, std::string_view parameter) const {
  const auto parameters = parameters_.find(tool);
  if (parameters == parameters_.end()) return nullptr;
  const auto found = parameters->second.find(parameter);
  return found == parameters->second.end() ? nullptr : &found->second;
}

ValueTypes ToolSet::TypesOf(std::string_view tool, std::string_view parameter) const {
  const ToolParameter* found = Find(tool, parameter);
  return found == nullptr ? TypesOfOthers(tool) : found->types;
}

ValueTypes ToolSet::TypesOfOthers(std::string_view tool) const {
  const auto found = types_of_others_.find(tool);
  return found == types_of_others_.end() ? kAny : found->second;
}

}  // namespace conclave::text
