#include "text/parsers/tool_set.h"

#include <string>

#include <gtest/gtest.h>

#include "base/status.h"

namespace conclave::text {
namespace {

ValueTypes TypesOfP(const std::string& schema) {
  return (*ToolSet::Create({{"f", schema}}))->TypesOf("f", "p");
}

TEST(ToolSetTest, FollowsReferencesAndAlternatives) {
  const auto types = [](const std::string& property) {
    return TypesOfP(R"({"$defs": {"n": {"type": "integer"}}, "properties": {"p": )" + property +
                    "}}");
  };
  EXPECT_EQ(types(R"({"anyOf": [{"$ref": "#/$defs/n"}, {"type": "null"}]})"),
            value_type::kInteger | value_type::kNull);
  EXPECT_EQ(types(R"({"allOf": [{"$ref": "#/$defs/n"}, {"title": "a"}]})"), value_type::kInteger);
  EXPECT_EQ(types(R"({"oneOf": [{"const": true}, {"enum": ["a", 1]}]})"),
            value_type::kBoolean | value_type::kWord | value_type::kInteger);
  EXPECT_EQ(types(R"({"type": "string", "format": "date", "nullable": true})"),
            value_type::kWord | value_type::kNull);
  EXPECT_EQ(TypesOfP(R"({"$ref": "#/a", "a": {"anyOf": [{"properties": {"p": {"const": []}}}]}})"),
            value_type::kArray);
}

TEST(ToolSetTest, AnOddSchemaAllowsAnyType) {
  for (const std::string schema :
       {"", "{}", R"({"$ref": "#"})", R"({"properties": 3, "anyOf": "a", "$ref": 1})",
        R"({"properties": {"p": {"$ref": "#/properties/p"}}})",
        R"({"properties": {"p": {"$ref": "#nowhere", "type": "text"}}})",
        R"({"properties": {"p": {"$ref": "other.json", "type": 3}}})"}) {
    EXPECT_EQ(TypesOfP(schema), value_type::kAny) << schema;
  }
}

TEST(ToolSetTest, NamesTheToolAtFault) {
  const auto error = [](const ToolSchema& tool) {
    return std::string(Message(ToolSet::Create({{"fine", ""}, tool}).status()));
  };
  for (const std::string name : {"", "a>b", "a\"b", "a\nb", " a"}) {
    EXPECT_TRUE(error({name, ""}).starts_with("tools[1]: name: expected")) << name;
  }
  EXPECT_EQ(error({"f", "[]"}), "tools[1]: parameters: expected an object, found array");
  EXPECT_TRUE(error({"f", "{"}).starts_with("tools[1]: parameters: "));
  EXPECT_EQ(error({"files.read-all 2", ""}), "");
}

TEST(ToolSetTest, ANameThatIsNotListedHasTheTypesOfAdditionalProperties) {
  const auto tools = *ToolSet::Create(
      {{"f", R"({"additionalProperties": {"type": "string"}})"},
       {"g", R"({"additionalProperties": {"type": "string"}, "patternProperties": {"a": {}}})"}});
  EXPECT_EQ(tools->TypesOf("f", "a"), value_type::kString);
  EXPECT_EQ(tools->TypesOf("g", "a"), value_type::kAny);
}

}  // namespace
}  // namespace conclave::text
