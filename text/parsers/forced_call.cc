#include "text/parsers/forced_call.h"

#include <set>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/call_writer.h"
#include "text/parsers/harmony.h"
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

OrderedJson Matching(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }

OrderedJson BlankLines() { return Matching("\\n{0,2}"); }

std::string Dump(OrderedJson format) {
  return OrderedJson{{"type", "structural_tag"}, {"format", std::move(format)}}.dump(
      -1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace);
}

// As much of a marker as the parser takes only in one spelling.
std::string_view FixedStartOf(std::string_view marker) {
  return marker.substr(0, marker.find_first_of(" \n\":,<", 1));
}

// It ends where the parser takes it to.
OrderedJson Reasoning(const ForcedCall& call, bool reads_calls, bool is_closed) {
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  std::vector<std::string_view> ends = {call.reasoning.end};
  if (reads_calls && syntax.block_ends_reasoning) {
    const std::string_view block = syntax.block_begin.usual;
    ends.push_back(FixedStartOf(block.empty() ? syntax.call_begin : block));
  }
  std::vector<OrderedJson> parts = {TextWithout(ends)};
  if (is_closed) parts.push_back(Fixed(call.reasoning.end));
  if (call.start == ReplyStart::kUndecided) {
    parts.insert(parts.begin(), {BlankLines(), Fixed(call.reasoning.begin)});
  }
  return Sequence(std::move(parts));
}

// All that may come before the first block of calls: the reasoning, and then `gap`.
OrderedJson Preamble(const ForcedCall& call, const OrderedJson& gap) {
  if (call.start == ReplyStart::kContent) return gap;
  std::vector<OrderedJson> ways = {
      Sequence({Reasoning(call, /*reads_calls=*/true, /*is_closed=*/true), gap})};
  if (SyntaxOf(call.dialect).block_ends_reasoning) {
    ways.push_back(Reasoning(call, /*reads_calls=*/true, /*is_closed=*/false));
  }
  if (call.start == ReplyStart::kUndecided) ways.push_back(gap);
  return Either(std::move(ways));
}

OrderedJson HarmonyText() {
  return TextWithout(
      {harmony::kStart, harmony::kChannel, harmony::kEnd, harmony::kCall, harmony::kReturn});
}

OrderedJson HarmonyHeader(std::string_view channel) {
  return Fixed(fmt::format("{}{}{}", harmony::kChannel, channel, harmony::kMessage));
}

// The text of a message that another follows, up to that one's channel or recipient.
OrderedJson RestOfHarmonyMessage() {
  return Sequence(
      {HarmonyText(), Fixed(fmt::format("{}{}assistant", harmony::kEnd, harmony::kStart))});
}

// The end of the message that the prompt has opened, or else perhaps one of reasoning.
OrderedJson HarmonyPreamble(ReplyStart start) {
  if (start != ReplyStart::kUndecided) return RestOfHarmonyMessage();
  return Optional(Sequence({HarmonyHeader(harmony::kAnalysis), RestOfHarmonyMessage()}));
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

// From the end of `head` to the end of the arguments, which are written around the text as the
// dialect writes them around any other.
OrderedJson CallWithText(const ToolSchema& tool, const InputGrammar& grammar, std::string_view head,
                         CallDialect dialect) {
  constexpr std::string_view kText = "TEXT";
  const CallSyntax& syntax = SyntaxOf(dialect);
  const std::string arguments =
      WriteArguments(dialect, fmt::format(R"({{"{}": "{}"}})", kInputParameter, kText));
  const size_t text = arguments.find(kText);
  std::vector<OrderedJson> parts = {Fixed(head)};
  if (!syntax.name_end_pattern.empty()) parts.push_back(Matching(syntax.name_end_pattern));
  parts.push_back(Fixed(arguments.substr(0, text)));
  parts.push_back({{"text_grammar", grammar.definition},
                   {"syntax", grammar.syntax},
                   {"tool", tool.name},
                   {"in_json", syntax.has_json_arguments() && !syntax.has_gemma_values}});
  parts.push_back(Fixed(arguments.substr(text + kText.size())));
  return Sequence(std::move(parts));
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
  std::vector<OrderedJson> ways;
  std::set<std::string_view> names;
  for (size_t index = 0; index < tools.tools().size(); ++index) {
    const ToolSchema& tool = tools.tools()[index];
    if ((!call.name.empty() && tool.name != call.name) || !names.insert(tool.name).second) continue;
    absl::StatusOr<OrderedJson> schema =
        holds_all || tool.strict ? SchemaOf(tool) : OrderedJson::object();
    RETURN_IF_ERROR(WithContext(schema.status(), fmt::format("tools[{}]: parameters", index)));
    if (tool.name.find_first_of(syntax.further_name_stops) != std::string::npos) {
      return InvalidArgument("tools[{}]: name: this model's calls cannot hold {} in it", index,
                             syntax.further_name_stops == "{" ? "a brace" : "a bracket");
    }
    const std::string_view name_end = syntax.name_end_pattern.empty() ? syntax.name_end : "";
    const std::string head = fmt::format("{}{}{}", syntax.name_prefix, tool.name, name_end);
    if (tool.input_grammar) {
      ways.push_back(CallWithText(tool, *tool.input_grammar, head, call.dialect));
      continue;
    }
    calls.push_back({{"name", tool.name},
                     {"head", head},
                     {"parameters", *std::move(schema)},
                     {"strict", tool.strict}});
  }
  if (!calls.empty()) {
    ways.push_back({{"type", "calls"},
                    {"calls", std::move(calls)},
                    {"style", syntax.schema_style},
                    {"max_whitespace_cnt", kMaxSpacesInArguments}});
    if (!syntax.name_end_pattern.empty()) ways.back()["after_head"] = syntax.name_end_pattern;
  }
  OrderedJson any_call = ways.size() == 1 ? std::move(ways.front()) : Either(std::move(ways));
  if (call.dialect == CallDialect::kHarmony) {
    // The token that ends the call ends the reply too, and so is no text of the grammar's.
    return Sequence({Either({Fixed(syntax.call_begin), Fixed(" to=")}), std::move(any_call)});
  }
  return Sequence({Fixed(syntax.call_begin), std::move(any_call), Fixed(syntax.call_end)});
}

OrderedJson Several(OrderedJson tag, const ForcedCall& call) {
  return {{"type", "tags_with_separator"},
          {"tags", OrderedJson::array({std::move(tag)})},
          {"separator", SyntaxOf(call.dialect).separator},
          {"at_least_one", true},
          {"stop_after_first", !call.name.empty() || !call.parallel}};
}

// XGrammar refuses a tag with no end around a list of any length.
OrderedJson UpToBlockEnd(std::string_view begin, OrderedJson calls, const CallSyntax& syntax) {
  if (syntax.calls_share_block && syntax.block_end.usual.empty()) {
    return Sequence({Fixed(begin), std::move(calls)});
  }
  return Tag(begin, std::move(calls), syntax.block_end.usual);
}

OrderedJson InBlock(OrderedJson one_call, const ForcedCall& call) {
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  if (syntax.calls_share_block) one_call = Several(Tag("", std::move(one_call), ""), call);
  if (!syntax.list_begin.empty()) {
    one_call = Sequence({Matching(" ?"), Fixed(syntax.list_begin), std::move(one_call)});
  }
  return UpToBlockEnd(syntax.block_begin.usual, std::move(one_call), syntax);
}

// The parser takes JSON at the reply's start for calls, so no answer may start like that.
OrderedJson AnswerOrListOfCalls(const OrderedJson& one_call, const ForcedCall& call) {
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  std::vector<std::string_view> triggers;
  std::vector<OrderedJson> markers;
  for (const std::string_view marker : {syntax.block_begin.usual, syntax.block_begin.other}) {
    if (marker.empty()) continue;
    triggers.push_back(marker);
    markers.push_back(Sequence({Fixed(marker), Matching(" ?")}));
  }
  const OrderedJson marker = Either(std::move(markers));
  const OrderedJson list =
      UpToBlockEnd(syntax.list_begin, Several(Tag("", one_call, ""), call), syntax);
  const OrderedJson answer = Sequence(
      {Matching(R"([^ \t\r\n<\[{])"), TextWithout(triggers), Optional(Sequence({marker, list}))});
  return Sequence({Preamble(call, Matching(R"([ \n]{0,2})")),
                   Either({Sequence({Optional(marker), list}), answer})});
}

// The model may say on the channel `commentary` what it is about to do.
OrderedJson HarmonyAnswerOrCall(ReplyStart start, OrderedJson one_call) {
  const OrderedJson remark = Sequence({HarmonyHeader("commentary"), RestOfHarmonyMessage()});
  const OrderedJson answer = Sequence({HarmonyHeader("final"), HarmonyText()});
  OrderedJson reply =
      Sequence({HarmonyPreamble(start), Optional(remark), Either({answer, std::move(one_call)})});
  return start == ReplyStart::kContent ? Either({HarmonyText(), std::move(reply)}) : reply;
}

}  // namespace

absl::StatusOr<std::string> ForcedCallTag(const ToolSet& tools, const ForcedCall& call) {
  ASSIGN_OR_RETURN(OrderedJson one_call, OneCall(tools, call, /*holds_all=*/true));
  if (call.dialect == CallDialect::kHarmony) {
    return Dump(Sequence({HarmonyPreamble(call.start), std::move(one_call)}));
  }
  OrderedJson calls = InBlock(std::move(one_call), call);
  if (!SyntaxOf(call.dialect).calls_share_block) calls = Several(std::move(calls), call);
  return Dump(Sequence({Preamble(call, BlankLines()), std::move(calls)}));
}

absl::StatusOr<std::string> StrictCallsTag(const ToolSet& tools, const ForcedCall& call) {
  const CallSyntax& syntax = SyntaxOf(call.dialect);
  ASSIGN_OR_RETURN(OrderedJson one_call, OneCall(tools, call, /*holds_all=*/false));
  if (call.dialect == CallDialect::kHarmony)
    return Dump(HarmonyAnswerOrCall(call.start, std::move(one_call)));
  if (syntax.lists_objects()) return Dump(AnswerOrListOfCalls(one_call, call));
  // The parser also reads a call that has no block around it.
  std::vector<std::string_view> triggers;
  for (const std::string_view marker : {syntax.block_begin.usual, syntax.call_begin}) {
    if (marker.starts_with('<') || marker.starts_with('['))
      triggers.push_back(FixedStartOf(marker));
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

std::string ReasoningTag(const ForcedCall& call, bool reads_calls) {
  if (call.start == ReplyStart::kContent) return "";
  if (call.dialect == CallDialect::kHarmony) {
    return Dump(Sequence({HarmonyPreamble(call.start), HarmonyHeader("final")}));
  }
  OrderedJson format = Sequence({Reasoning(call, reads_calls, /*is_closed=*/true), BlankLines()});
  return Dump(call.start == ReplyStart::kUndecided ? Optional(std::move(format))
                                                   : std::move(format));
}

}  // namespace conclave::text
