#include "text/parsers/output_format.h"

#include <algorithm>
#include <functional>
#include <optional>

#include "base/printable.h"
#include "base/status.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

struct Parser {
  std::string_view name;
  CallDialect dialect;
};

constexpr Parser kToolCallParsers[] = {{"deepseek_v3", CallDialect::kDeepSeekV3},
                                       {"deepseek_v31", CallDialect::kDeepSeekV31},
                                       {"deepseek_v32", CallDialect::kDeepSeekV32},
                                       {"deepseek_v4", CallDialect::kDeepSeekV4},
                                       {"deepseek_v41", CallDialect::kDeepSeekV41},
                                       {"glm", CallDialect::kGlm45},
                                       {"glm45", CallDialect::kGlm45},
                                       {"glm47", CallDialect::kGlm47},
                                       {"hermes", CallDialect::kHermes},
                                       {"qwen", CallDialect::kHermes},
                                       {"qwen25", CallDialect::kHermes},
                                       {"qwen3_coder", CallDialect::kQwen3Coder},
                                       {"qwen3_xml", CallDialect::kQwen3Coder}};
// They share their markers. Where they differ, in whether a reply starts inside its reasoning, the
// prompt tells.
constexpr std::string_view kReasoningParsers[] = {"deepseek_r1",  "deepseek_v3",   "deepseek_v4",
                                                  "deepseek_v41", "glm45",         "glm47",
                                                  "qwen3",        "qwen3_thinking"};

// A template is of the first dialect whose two signs it has.
struct Signature {
  std::string_view first;
  std::string_view second;
  CallDialect dialect;
};

constexpr Signature kSignatures[] = {
    {"｜DSML｜", " calls>", CallDialect::kDeepSeekV41},
    {"｜DSML｜", "function_calls", CallDialect::kDeepSeekV32},
    {"｜DSML｜", "tool_calls", CallDialect::kDeepSeekV4},
    {"<｜tool▁call▁begin｜>", "```json", CallDialect::kDeepSeekV3},
    {"<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", CallDialect::kDeepSeekV31},
    {"<tool_call>", "</arg_key><arg_value>", CallDialect::kGlm47},
    {"<tool_call>", "<arg_key>", CallDialect::kGlm45},
    {"<tool_call>", "<parameter=", CallDialect::kQwen3Coder},
    {"<tool_call>", "</tool_call>", CallDialect::kHermes}};

bool Contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// vLLM writes deepseek_v3, and SGLang deepseekv3 or deepseek-v3.
std::string WithoutSeparators(std::string_view name) {
  std::string letters(name);
  std::erase_if(letters, [](char letter) { return letter == '_' || letter == '-'; });
  return letters;
}

bool IsAutomatic(std::string_view name) { return name.empty() || name == "auto"; }

// Null for "auto" and "none".
template <typename Entry, size_t kCount, typename NameOf = std::identity>
absl::StatusOr<const Entry*> FindParser(std::string_view flag, std::string_view name,
                                        const Entry (&parsers)[kCount], NameOf name_of = {}) {
  if (IsAutomatic(name) || name == "none") return nullptr;
  std::string known = "auto, none";
  for (const Entry& parser : parsers) {
    const std::string_view parser_name = std::invoke(name_of, parser);
    if (WithoutSeparators(name) == WithoutSeparators(parser_name)) return &parser;
    known.append(", ").append(parser_name);
  }
  return InvalidArgument("{}: expected one of {}; found \"{}\"", flag, known, Printable(name, 60));
}

}  // namespace

std::optional<CallDialect> DialectShownBy(std::string_view markup) {
  for (const auto& [first, second, dialect] : kSignatures) {
    if (Contains(markup, first) && Contains(markup, second)) return dialect;
  }
  return std::nullopt;
}

absl::StatusOr<OutputFormat> ChooseOutputFormat(const ParserNames& names, std::string_view markup) {
  ASSIGN_OR_RETURN(const Parser* calls, FindParser("--tool-call-parser", names.tool_call,
                                                   kToolCallParsers, &Parser::name));
  ASSIGN_OR_RETURN(const std::string_view* reasoning,
                   FindParser("--reasoning-parser", names.reasoning, kReasoningParsers));
  const std::optional<CallDialect> shown = DialectShownBy(markup);
  const bool shows_reasoning = Contains(markup, kReasoningBegin) || Contains(markup, kReasoningEnd);
  return OutputFormat{
      .reasons = IsAutomatic(names.reasoning) ? shows_reasoning : reasoning != nullptr,
      .calls_tools = IsAutomatic(names.tool_call) ? shown.has_value() : calls != nullptr,
      .dialect = calls != nullptr ? calls->dialect : shown.value_or(CallDialect::kHermes)};
}

std::vector<int32_t> MarkerTokens(const OutputFormat& format, const Tokenizer& tokenizer) {
  const CallSyntax& calls = SyntaxOf(format.dialect);
  const ParameterSyntax& parameter = calls.parameter;
  std::vector markers = {calls.block_begin.usual, calls.call_begin,      calls.name_end,
                         calls.call_end,          calls.block_end.usual, parameter.key_begin,
                         parameter.key_end,       parameter.value_end};
  if (format.reasons) markers.insert(markers.end(), {kReasoningBegin, kReasoningEnd});
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.TokenBytes(token);
    if (!tokenizer.IsSpecial(token) || bytes.empty()) continue;
    const auto has_token = [&](std::string_view marker) { return Contains(marker, bytes); };
    if (std::ranges::any_of(markers, has_token)) tokens.push_back(token);
  }
  return tokens;
}

// Only the prompt's very end counts, since a user may write the markers too.
ReplyStart FindReplyStart(const OutputFormat& format, std::string_view prompt,
                          std::string_view continued) {
  if (!format.reasons || Contains(continued, kReasoningEnd)) return ReplyStart::kContent;
  prompt = TrimSpaces(prompt);
  continued = TrimSpaces(continued);
  if (prompt.ends_with(continued)) {
    prompt = TrimSpaces(prompt.substr(0, prompt.size() - continued.size()));
  }
  if (prompt.ends_with(kReasoningBegin) || continued.starts_with(kReasoningBegin)) {
    return ReplyStart::kReasoning;
  }
  return prompt.ends_with(kReasoningEnd) || !continued.empty() ? ReplyStart::kContent
                                                               : ReplyStart::kUndecided;
}

}  // namespace conclave::text
