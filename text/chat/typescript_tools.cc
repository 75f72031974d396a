#include "text/chat/typescript_tools.h"

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/strings/str_split.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "text/chat/chat_template.h"

namespace conclave::text {
namespace {

constexpr std::string_view kDefinitions = "#/$defs/";
constexpr std::string_view kRootName = "parameters";

// The keywords that a comment repeats, and the type as one of a list of types.
struct TypeNotation {
  std::string_view name;
  std::string_view in_union;
  std::vector<const char*> limits;
};

const TypeNotation* NotationOf(const Json& type) {
  static const std::vector<TypeNotation> notations = {
      {"string", "string", {"maxLength", "minLength", "pattern"}},
      {"number", "number", {"maximum", "minimum"}},
      {"integer", "number", {"maximum", "minimum"}},
      {"boolean", "boolean"},
      {"null", "null"},
      {"object", "{}"},
      {"array", "Array<any>", {"maxItems", "minItems"}}};
  const auto found =
      std::ranges::find_if(notations, [&](const auto& each) { return type == each.name; });
  return found == notations.end() ? nullptr : &*found;
}

const Json& KeywordOf(const Json& schema, const char* keyword) {
  static const Json absent;
  return schema.contains(keyword) ? schema[keyword] : absent;
}

// Declares one tool.
class TypeScriptWriter {
 public:
  std::optional<std::string> Declare(const Json& function) {
    const Json& root = KeywordOf(function, "parameters");
    // The notation would show such a tool as having no parameters.
    for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf"}) {
      if (root.contains(keyword) && !root.contains("properties")) return std::nullopt;
    }
    std::string type = Object(root, "");
    std::string text;
    if (refers_to_root_) {
      type = kRootName;
      text += fmt::format("interface {} {}\n", kRootName,
                          Braced(Fields(root, "", /*required_first=*/false), ""));
    }
    for (const auto& [name, schema] : std::map(definitions_)) {
      text += fmt::format("{}interface {} {}\n", Description(*schema, ""), name, Type(*schema, ""));
    }
    text += fmt::format("{}type {} = (_: {}) => any;\n", Description(function, ""),
                        AsPython(KeywordOf(function, "name")), type);
    return failed_ ? std::nullopt : std::optional(std::move(text));
  }

 private:
  std::string Fail() {
    failed_ = true;
    return "";
  }

  // Python's str() of the value, or else its json.dumps().
  std::string AsPython(const Json& value, bool as_json = false) {
    static const auto writer = *ChatTemplate::Compile("{{ value | tojson if as_json else value }}");
    absl::StatusOr<std::string> text = writer->Render({{"value", value}, {"as_json", as_json}});
    return text.ok() ? *std::move(text) : Fail();
  }

  std::string Description(const Json& holder, const std::string& indent) {
    const Json& description = KeywordOf(holder, "description");
    if (description.is_null() || description == "") return "";
    if (!description.is_string()) return Fail();
    std::string comment;
    const std::vector<std::string> lines = absl::StrSplit(description.get<std::string>(), '\n');
    for (const std::string& line : lines)
      comment += line.empty() ? "\n" : fmt::format("{}// {}\n", indent, line);
    return comment;
  }

  std::string Comment(const Json& schema, const std::string& indent) {
    std::vector<std::string> limits;
    const TypeNotation* notation = NotationOf(KeywordOf(schema, "type"));
    if (notation != nullptr && !schema.contains("$ref") && !schema.contains("anyOf") &&
        !schema.contains("enum")) {
      for (const char* keyword : notation->limits) {
        if (schema.contains(keyword))
          limits.push_back(fmt::format("{}: {}", keyword, AsPython(schema[keyword])));
      }
    }
    return Description(schema, indent) +
           (limits.empty() ? "" : fmt::format("{}// {}\n", indent, fmt::join(limits, ", ")));
  }

  std::string Type(const Json& schema, const std::string& indent) {
    if (schema.is_boolean()) return schema == true ? "any" : "null";
    if (schema.contains("$ref")) return Reference(schema["$ref"]);
    if (schema.contains("anyOf")) {
      return Union(schema["anyOf"], [&](const Json& member) { return Type(member, indent); });
    }
    if (schema.contains("enum")) {
      return Union(schema["enum"], [&](const Json& value) {
        return value.is_string() ? '"' + value.get<std::string>() + '"' : AsPython(value);
      });
    }
    const Json& type = KeywordOf(schema, "type");
    if (type == "object") return Object(schema, indent);
    if (type == "array") return Array(KeywordOf(schema, "items"), indent);
    if (type.is_string()) return type == "integer" ? "number" : type.get<std::string>();
    if (schema == Json::object()) return "any";
    return Union(type, [&](const Json& name) {
      const TypeNotation* notation = NotationOf(name);
      return notation == nullptr ? Fail() : std::string(notation->in_union);
    });
  }

  template <typename Write>
  std::string Union(const Json& members, const Write& write) {
    if (!members.is_array()) return Fail();
    std::vector<std::string> texts;
    for (const Json& member : members) texts.push_back(write(member));
    return fmt::to_string(fmt::join(texts, " | "));
  }

  std::string Reference(const Json& target) {
    if (target == "#") {
      refers_to_root_ = true;
      return std::string(kRootName);
    }
    const std::string path = target.is_string() ? target.get<std::string>() : "";
    if (!path.starts_with(kDefinitions)) return Fail();
    std::string name = path.substr(kDefinitions.size());
    return definitions_.contains(name) ? name : Fail();
  }

  std::string Array(const Json& items, const std::string& indent) {
    if (items.empty() || items == false) return "Array<any>";
    const std::string inner = indent + "  ";
    const std::string comment = Comment(items, inner);
    if (comment.empty()) return fmt::format("Array<{}>", Type(items, indent));
    return fmt::format("Array<\n{}{}{}\n{}>", comment, inner, Type(items, inner), indent);
  }

  std::vector<std::string> Fields(const Json& object, const std::string& indent,
                                  bool required_first) {
    const std::string inner = indent + "  ";
    const Json& names = KeywordOf(object, "required");
    const std::set<Json> required(names.begin(), names.end());
    std::vector<std::string> first;
    std::vector<std::string> later;
    for (const auto& [name, schema] : KeywordOf(object, "properties").items()) {
      std::string field = Comment(schema, inner);
      if (const Json& fallback = KeywordOf(schema, "default"); !fallback.is_null()) {
        field +=
            fmt::format("{}// Default: {}\n", inner, AsPython(fallback, !fallback.is_boolean()));
      }
      const bool is_required = required.contains(name);
      field += fmt::format("{}{}{}: {}", inner, name, is_required ? "" : "?", Type(schema, inner));
      (is_required || !required_first ? first : later).push_back(std::move(field));
    }
    std::ranges::move(later, std::back_inserter(first));
    return first;
  }

  static std::string Braced(const std::vector<std::string>& fields, const std::string& indent) {
    return fields.empty() ? "{}" : fmt::format("{{\n{}\n{}}}", fmt::join(fields, ",\n"), indent);
  }

  std::string Object(const Json& object, const std::string& indent) {
    for (const auto& [name, schema] : KeywordOf(object, "$defs").items())
      definitions_[name] = &schema;
    std::vector<std::string> fields = Fields(object, indent, /*required_first=*/true);
    if (const Json& others = KeywordOf(object, "additionalProperties"); !others.is_null()) {
      fields.push_back(fmt::format("{}  [k: string]: {}", indent,
                                   others == false ? "never" : Type(others, indent + "  ")));
    }
    return Braced(fields, indent);
  }

  std::map<std::string, const Json*> definitions_;
  bool refers_to_root_ = false;
  bool failed_ = false;
};

}  // namespace

std::optional<std::string> DeclareInTypeScript(const Json& tools) {
  std::string text = "# Tools\n\n## functions\nnamespace functions {\n";
  for (const Json& tool : tools) {
    const std::optional<std::string> declared =
        TypeScriptWriter().Declare(KeywordOf(tool, "function"));
    if (!declared) return std::nullopt;
    text += *declared;
  }
  return text + "}\n";
}

}  // namespace conclave::text
