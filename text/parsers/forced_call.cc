#include "text/parsers/forced_call.h"

#include <set>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

// No template writes more in a row, and a model that is allowed more can go on for ever.
constexpr int kMaxSpacesInArguments = 1;

OrderedJson Tag(std::string_view begin, OrderedJson content, std::string_view end) {
  return {{"type", "tag"}, {"begin", begin}, {"content", std::move(content)}, {"end", end}};
}

OrderedJson Sequence(std::vector<OrderedJson> elements) {
  return {{"type", "sequence"}, {"elements", std::move(elements)}};
}

OrderedJson Either(std::vector<OrderedJson> elements) {
  return {{"type", "or"}, {"elements", std::move(elements)}};
}

OrderedJson Optional(OrderedJson content) {
  return {{"type", "optional"}, {"content", std::move(content)}};
}

OrderedJson Fixed(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }

OrderedJson TextWithout(const std::vector<std::string_view>& markers) {
  return {{"type", "any_text"}, {"excludes", markers}};
}

OrderedJson BlankLines() { return {{"type", "regex"}, {"pattern", "\\n{0,2}"}}; }

std::string Dump(OrderedJson format) {
  return OrderedJson{{"type", "structural_tag"}, {"format", std::move(format)}}.dump(
      -1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace);
}

// As much of a marker as the parser takes only in one spelling.
std::string_view FixedStartOf(std::string_view marker) {
  return marker.substr(0, marker.find_first_of(" \n\":,<", 1));
}

// It ends where the parser takes it to. `syntax` is null if no calls are read.
OrderedJson Reasoning(ReplyStart start, const CallSyntax* syntax, bool is_closed) {
  std::vector<std::string_view> ends = {kReasoningEnd};
  if (syntax != nullptr && syntax->block_ends_reasoning) {
    ends.push_back(FixedStartOf(syntax->block_begin.usual));
  }
  std::vector<OrderedJson> parts = {TextWithout(ends)};
  if (is_closed) parts.push_back(Fixed(kReasoningEnd));
  if (start == ReplyStart::kUndecided) {
    parts.insert(parts.begin(), {BlankLines(), Fixed(kReasoningBegin)});
  }
  return Sequence(std::move(parts));
}

// All that may come before the first block of calls: the reasoning, and then `gap`.
OrderedJson Preamble(const ForcedCall& call, const OrderedJson& gap) {
  if (call.start == ReplyStart::kContent) return gap;
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  std::vector<OrderedJson> ways = {
      Sequence({Reasoning(call.start, &syntax, /*is_closed=*/true), gap})};
  if (syntax.block_ends_reasoning) {
    ways.push_back(Reasoning(call.start, &syntax, /*is_closed=*/false));
  }
  if (call.start == ReplyStart::kUndecided) ways.push_back(gap);
  return Either(std::move(ways));
}

absl::StatusOr<OrderedJson> SchemaOf(const ToolSchema& tool) {
  constexpr std::string_view kNoArguments = R"({"properties": {}, "additionalProperties": false})";
  ASSIGN_OR_RETURN(
      OrderedJson schema,
      ParseOrderedJson(tool.parameters_json.empty() ? kNoArguments : tool.parameters_json));
  const OrderedJson type = schema.value("type", OrderedJson());
  if (type.is_string() && type != "object") {
    return InvalidArgument(R"(type: expected "object", found "{}")",
                           Printable(type.get<std::string>(), 40));
  }
  return schema;
}

// One call, without the markers of its block. Unless `holds_all`, a tool that is not strict takes
// any object.
absl::StatusOr<OrderedJson> OneCall(const ToolSet& tools, const ForcedCall& call, bool holds_all) {
  if (tools.tools().empty()) return InvalidArgument("tool_choice: there are no tools to call");
  if (!call.name.empty() && !tools.Has(call.name)) {
    return InvalidArgument("tool_choice: no tool is named \"{}\"", Printable(call.name, 60));
  }
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  std::vector<OrderedJson> calls;
  std::set<std::string_view> names;
  for (size_t index = 0; index < tools.tools().size(); ++index) {
    const ToolSchema& tool = tools.tools()[index];
    if ((!call.name.empty() && tool.name != call.name) || !names.insert(tool.name).second) continue;
    absl::StatusOr<OrderedJson> schema =
        holds_all || tool.strict ? SchemaOf(tool) : OrderedJson::object();
    RETURN_IF_ERROR(WithContext(schema.status(), fmt::format("tools[{}]: parameters", index)));
    calls.push_back({{"name", tool.name},
                     {"head", tool.name + std::string(syntax.name_end)},
                     {"parameters", *std::move(schema)},
                     {"strict", tool.strict}});
  }
  OrderedJson any_call = {{"type", "calls"},
                          {"calls", std::move(calls)},
                          {"style", syntax.schema_style},
                          {"max_whitespace_cnt", kMaxSpacesInArguments}};
  return Sequence({Fixed(syntax.call_begin), std::move(any_call), Fixed(syntax.call_end)});
}

OrderedJson Several(OrderedJson tag, const ForcedCall& call) {
  return {{"type", "tags_with_separator"},
          {"tags", OrderedJson::array({std::move(tag)})},
          {"separator", SyntaxOf(call.dialect).separator},
          {"at_least_one", true},
          {"stop_after_first", !call.name.empty() || !call.parallel}};
}

OrderedJson InBlock(OrderedJson one_call, const ForcedCall& call) {
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  if (syntax.calls_share_block) one_call = Several(Tag("", std::move(one_call), ""), call);
  return Tag(syntax.block_begin.usual, std::move(one_call), syntax.block_end.usual);
}

}  // namespace

absl::StatusOr<std::string> ForcedCallTag(const ToolSet& tools, const ForcedCall& call) {
  ASSIGN_OR_RETURN(OrderedJson one_call, OneCall(tools, call, /*holds_all=*/true));
  OrderedJson calls = InBlock(std::move(one_call), call);
  if (!SyntaxOf(call.dialect).calls_share_block) calls = Several(std::move(calls), call);
  return Dump(Sequence({Preamble(call, BlankLines()), std::move(calls)}));
}

absl::StatusOr<std::string> StrictCallsTag(const ToolSet& tools, const ForcedCall& call) {
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  ASSIGN_OR_RETURN(OrderedJson one_call, OneCall(tools, call, /*holds_all=*/false));
  // The parser also reads a call that has no block around it.
  std::vector<std::string_view> triggers;
  for (const std::string_view marker : {syntax.block_begin.usual, syntax.call_begin}) {
    if (marker.starts_with('<')) triggers.push_back(FixedStartOf(marker));
  }
  // Qwen3-Coder often leaves the block out, so there its end is left to the free text.
  const bool may_lack_block = triggers.size() == 2 && !syntax.calls_share_block;
  OrderedJson block =
      may_lack_block ? Sequence({Optional(Fixed(syntax.block_begin.usual)), std::move(one_call)})
                     : InBlock(std::move(one_call), call);
  OrderedJson calls = {{"type", call.parallel ? "star" : "optional"},
                       {"content", Sequence({std::move(block), TextWithout(triggers)})}};
  return Dump(Sequence({Preamble(call, TextWithout(triggers)), std::move(calls)}));
}

std::string ReasoningTag(ReplyStart start, std::optional<CallDialect> dialect) {
  if (start == ReplyStart::kContent) return "";
  const CallSyntax* syntax = dialect ? &SyntaxOf(*dialect) : nullptr;
  OrderedJson format = Sequence({Reasoning(start, syntax, /*is_closed=*/true), BlankLines()});
  return Dump(start == ReplyStart::kUndecided ? Optional(std::move(format)) : std::move(format));
}

}  // namespace conclave::text
