#include "grammar/structural_tags.h"

#include <functional>
#include <set>
#include <utility>
#include <vector>

#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <xgrammar/grammar.h>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "grammar/schema/refusal.h"
#include "grammar/schema/schema_grammar.h"
#include "grammar/work_limit.h"
#include "grammar/xgrammar/xgrammar_hooks.h"
#include "text/parsers/call_syntax.h"

namespace conclave::grammar {
namespace {

constexpr std::chrono::seconds kLongestSchema{5};

absl::StatusOr<std::string> Limited(const std::function<std::string()>& write) {
  std::string ebnf;
  RETURN_IF_ERROR(RunLimited({kLongestSchema}, [&] { ebnf = write(); }));
  return ebnf;
}

std::vector<CallSchema> CallsIn(const OrderedJson& format) {
  std::vector<CallSchema> calls;
  for (const OrderedJson& call : format.at("calls")) {
    calls.push_back({call.at("name"), call.at("head"), &call.at("parameters"), call.at("strict")});
  }
  return calls;
}

// The first of the dialects that write their arguments in that way.
absl::StatusOr<const text::CallSyntax*> SyntaxInStyle(const OrderedJson& style) {
  std::set<std::string_view> known;
  for (const text::CallSyntax& syntax : text::AllSyntaxes()) {
    if (style == syntax.schema_style) return &syntax;
    known.insert(syntax.schema_style);
  }
  return InvalidArgument("`style` must be one of {}, and is {}", fmt::join(known, ", "),
                         Printable(style.dump(), 40));
}

absl::StatusOr<std::string> EbnfOfFormat(const OrderedJson& format) {
  if (!format.value("excludes", OrderedJson()).empty()) {
    return InvalidArgument("`excludes` cannot be enforced on a JSON schema");
  }
  const OrderedJson bound = format.value("max_whitespace_cnt", OrderedJson());
  const bool is_bounded = bound.is_number_unsigned() && bound < kMaxWhitespace;
  ValueStyle values{.max_spaces = is_bounded ? bound.get<int>() : kMaxWhitespace};
  const bool is_qwen = format.value("type", OrderedJson()) == "qwen_xml_parameter";
  const OrderedJson style = is_qwen ? "qwen_xml" : format.value("style", OrderedJson("json"));
  ASSIGN_OR_RETURN(const text::CallSyntax* syntax, SyntaxInStyle(style));
  if (!syntax->has_json_arguments()) values.parameters = &syntax->parameter;
  values.is_gemma = syntax->has_gemma_values;
  const OrderedJson after_head = format.value("after_head", OrderedJson("^$"));
  return Limited([&] {
    return format.contains("calls")
               ? CallsGrammar(CallsIn(format), after_head.get<std::string>(), values)
               : SchemaGrammar(format["json_schema"], values);
  });
}

absl::StatusOr<std::string> EbnfOfTextGrammar(const OrderedJson& format) {
  return Limited([&] {
    const std::string definition = format.at("text_grammar");
    try {
      return xgrammar::EbnfOfText(format.at("syntax") == "lark"
                                      ? xgrammar::Grammar::FromLark(definition)
                                      : xgrammar::Grammar::FromRegex(definition),
                                  format.at("in_json"));
    } catch (const std::exception& refusal) {
      RefuseSchema("the grammar of \"{}\": {}", Printable(format.value("tool", ""), 60),
                   refusal.what());
    }
  });
}

absl::Status ReplaceSchemasIn(OrderedJson& format) {
  if (!format.is_structured()) return absl::OkStatus();
  const bool is_text = format.contains("text_grammar");
  if (!is_text && !format.contains("json_schema") && !format.contains("calls")) {
    for (OrderedJson& member : format) RETURN_IF_ERROR(ReplaceSchemasIn(member));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const std::string ebnf,
                   is_text ? EbnfOfTextGrammar(format) : EbnfOfFormat(format));
  format = {{"type", "grammar"}, {"grammar", ebnf}};
  return absl::OkStatus();
}

absl::StatusOr<OrderedJson> FromOlderForm(const OrderedJson& tag) {
  OrderedJson tags = OrderedJson::array();
  for (const OrderedJson& structure : tag["structures"]) {
    if (!structure.contains("begin") || !structure.contains("schema") ||
        !structure.contains("end")) {
      return InvalidArgument("each of `structures` needs `begin`, `schema` and `end`");
    }
    tags.push_back({{"begin", structure["begin"]},
                    {"content", {{"type", "json_schema"}, {"json_schema", structure["schema"]}}},
                    {"end", structure["end"]}});
  }
  const OrderedJson format = {{"type", "triggered_tags"},
                              {"triggers", tag.value("triggers", OrderedJson())},
                              {"tags", std::move(tags)}};
  return OrderedJson{{"type", "structural_tag"}, {"format", format}};
}

}  // namespace

absl::StatusOr<std::string> PrepareStructuralTag(std::string_view tag) {
  ASSIGN_OR_RETURN(OrderedJson parsed, ParseOrderedJson(tag));
  if (parsed.contains("structures")) {
    ASSIGN_OR_RETURN(parsed, FromOlderForm(parsed));
  }
  RETURN_IF_ERROR(ReplaceSchemasIn(parsed));
  return parsed.dump();
}

absl::StatusOr<std::string> PrepareSchema(std::string_view schema) {
  ASSIGN_OR_RETURN(const OrderedJson parsed, ParseOrderedJson(schema));
  return Limited([&] { return SchemaGrammar(parsed, {.max_spaces = kMaxWhitespace}); });
}

}  // namespace conclave::grammar
