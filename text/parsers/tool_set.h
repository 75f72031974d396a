// The tools that a request offers.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::text {

// The one parameter of a tool that takes free text.
inline constexpr std::string_view kInputParameter = "input";

struct InputGrammar {
  std::string syntax;  // "lark" or "regex"
  std::string definition;
};

struct ToolSchema {
  std::string name;
  std::string parameters_json;  // a JSON Schema, or empty if the tool takes no arguments
  bool strict = false;          // its calls must fit the schema even when none is forced
  std::optional<InputGrammar> input_grammar;  // for kInputParameter, in a strict tool
};

// The set of what a parameter's schema lets its value be. Some dialects write the string "1" and
// the number 1 alike, and only this tells them apart.
using ValueTypes = uint8_t;

namespace value_type {
inline constexpr ValueTypes kWord = 1 << 0;  // a string with no white space at either end
inline constexpr ValueTypes kPaddedString = 1 << 1;
inline constexpr ValueTypes kInteger = 1 << 2;
inline constexpr ValueTypes kFraction = 1 << 3;
inline constexpr ValueTypes kBoolean = 1 << 4;
inline constexpr ValueTypes kNull = 1 << 5;
inline constexpr ValueTypes kArray = 1 << 6;
inline constexpr ValueTypes kObject = 1 << 7;
inline constexpr ValueTypes kString = kWord | kPaddedString;
inline constexpr ValueTypes kAny = 0xFF;
}  // namespace value_type

struct ToolParameter {
  ValueTypes types = 0;
};

// Immutable, so the choices of a request share one.
class ToolSet {
 public:
  // Errors are kInvalidArgument, and name the tool by its place, as in "tools[1]".
  static absl::StatusOr<std::shared_ptr<const ToolSet>> Create(std::vector<ToolSchema> tools);

  const std::vector<ToolSchema>& tools() const { return tools_; }
  bool Has(std::string_view tool) const { return parameters_.contains(tool); }
  bool IsStrict(std::string_view tool) const;
  std::vector<std::string> ParameterNames(std::string_view tool) const;
  // Null for a parameter that the schema does not describe.
  const ToolParameter* Find(std::string_view tool, std::string_view parameter) const;
  ValueTypes TypesOf(std::string_view tool, std::string_view parameter) const;
  // For a parameter that the schema does not list: those of its `additionalProperties`, or all.
  ValueTypes TypesOfOthers(std::string_view tool) const;

 private:
  template <typename Value>
  using ByName = std::map<std::string, Value, std::less<>>;

  std::vector<ToolSchema> tools_;
  ByName<ByName<ToolParameter>> parameters_;
  ByName<ValueTypes> types_of_others_;
};

}  // namespace conclave::text
