#include "text/parsers/output_format.h"

#include <algorithm>
#include <optional>

#include "base/printable.h"
#include "base/status.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/gemma_values.h"
#include "text/parsers/harmony.h"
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
                                       {"gemma4", CallDialect::kGemma4},
                                       {"glm", CallDialect::kGlm45},
                                       {"glm45", CallDialect::kGlm45},
                                       {"glm47", CallDialect::kGlm47},
                                       {"gpt-oss", CallDialect::kHarmony},
                                       {"granite", CallDialect::kGranite},
                                       {"granite4", CallDialect::kHermes},
                                       {"hermes", CallDialect::kHermes},
                                       {"kimi_k2", CallDialect::kKimiK2},
                                       {"llama3", CallDialect::kLlama3},
                                       {"llama3_json", CallDialect::kLlama3},
                                       {"minimax_m2", CallDialect::kMiniMaxM2},
                                       {"mistral", CallDialect::kMistralList},
                                       {"openai", CallDialect::kHarmony},
                                       {"qwen", CallDialect::kHermes},
                                       {"qwen25", CallDialect::kHermes},
                                       {"qwen3_coder", CallDialect::kQwen3Coder},
                                       {"qwen3_xml", CallDialect::kQwen3Coder}};

enum class ReasoningStyle : uint8_t { kThinkTags, kGemmaChannel, kMistralTags, kHarmony };

struct ReasoningParser {
  std::string_view name;
  ReasoningStyle style = ReasoningStyle::kThinkTags;
};

// Where those of one style differ, in whether a reply starts inside its reasoning, the prompt
// tells.
constexpr ReasoningParser kReasoningParsers[] = {{"deepseek_r1"},
                                                 {"deepseek_v3"},
                                                 {"deepseek_v4"},
                                                 {"deepseek_v41"},
                                                 {"gemma4", ReasoningStyle::kGemmaChannel},
                                                 {"glm45"},
                                                 {"glm47"},
                                                 {"gpt-oss", ReasoningStyle::kHarmony},
                                                 {"kimi_k2"},
                                                 {"minimax"},
                                                 {"minimax-append-think"},
                                                 {"minimax_m2"},
                                                 {"minimax_m2_append_think"},
                                                 {"mistral", ReasoningStyle::kMistralTags},
                                                 {"openai_gptoss", ReasoningStyle::kHarmony},
                                                 {"qwen3"},
                                                 {"qwen3_thinking"}};

constexpr std::string_view kGemmaThoughtBegin = "<|channel>thought";
constexpr std::string_view kGemmaThoughtEnd = "<channel|>";
constexpr std::string_view kMistralThoughtBegin = "[THINK]";
constexpr std::string_view kMistralThoughtEnd = "[/THINK]";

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
    {"<|tool_call_begin|>", "<|tool_call_argument_begin|>", CallDialect::kKimiK2},
    {"<minimax:tool_call>", "<invoke name=", CallDialect::kMiniMaxM2},
    {"<|tool_call>", "<tool_call|>", CallDialect::kGemma4},
    {harmony::kChannel, harmony::kMessage, CallDialect::kHarmony},
    {"<tool_call>", "</arg_key><arg_value>", CallDialect::kGlm47},
    {"<tool_call>", "<arg_key>", CallDialect::kGlm45},
    {"<tool_call>", "<parameter=", CallDialect::kQwen3Coder},
    {"<tool_call>", "</tool_call>", CallDialect::kHermes},
    {"<|tool_call|>", "<|start_of_role|>", CallDialect::kGranite},
    {"[TOOL_CALLS]", "[ARGS]", CallDialect::kMistral},
    {"[TOOL_CALLS]", "[AVAILABLE_TOOLS]", CallDialect::kMistralList},
    {"<|start_header_id|>", R"("parameters": )", CallDialect::kLlama3}};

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
template <typename Entry, size_t kCount>
absl::StatusOr<const Entry*> FindParser(std::string_view flag, std::string_view name,
                                        const Entry (&parsers)[kCount]) {
  if (IsAutomatic(name) || name == "none") return nullptr;
  std::string known = "auto, none";
  for (const Entry& parser : parsers) {
    if (WithoutSeparators(name) == WithoutSeparators(parser.name)) return &parser;
    known.append(", ").append(parser.name);
  }
  return InvalidArgument("{}: expected one of {}; found \"{}\"", flag, known, Printable(name, 60));
}

std::optional<ReasoningStyle> StyleShownBy(std::string_view markup) {
  const ReasoningMarkers tags;
  if (Contains(markup, kGemmaThoughtEnd)) return ReasoningStyle::kGemmaChannel;
  if (Contains(markup, tags.begin) || Contains(markup, tags.end)) return ReasoningStyle::kThinkTags;
  if (Contains(markup, kMistralThoughtEnd)) return ReasoningStyle::kMistralTags;
  return std::nullopt;
}

// One parser reads both its calls and its reasoning, so either flag may ask for it or turn it off.
absl::StatusOr<bool> ChoosesHarmony(const ParserNames& names, const Parser* calls,
                                    const ReasoningParser* reasoning, bool is_shown) {
  const bool for_calls = calls != nullptr && calls->dialect == CallDialect::kHarmony;
  const bool for_reasoning = reasoning != nullptr && reasoning->style == ReasoningStyle::kHarmony;
  const bool is_ruled_out =
      (calls != nullptr && !for_calls) || (!IsAutomatic(names.reasoning) && !for_reasoning);
  if (!for_calls && !for_reasoning) return is_shown && !is_ruled_out;
  if (!is_ruled_out) return true;
  return InvalidArgument(
      "--tool-call-parser {} cannot be combined with --reasoning-parser {}, since gpt-oss's calls "
      "and reasoning have one parser. Leave out either flag",
      names.tool_call, names.reasoning);
}

absl::Status ApplyReasoningConfig(const ParserNames& names, OutputFormat& format) {
  const std::string_view begin = TrimSpaces(names.reasoning_begin);
  const std::string_view end = TrimSpaces(names.reasoning_end);
  if (names.reasoning_begin.empty() && names.reasoning_end.empty()) return absl::OkStatus();
  if (begin.empty() != names.reasoning_begin.empty() ||
      end.empty() != names.reasoning_end.empty()) {
    return InvalidArgument("--reasoning-config: expected markers, found only white space");
  }
  if (names.reasoning == "none" || format.dialect == CallDialect::kHarmony) {
    return InvalidArgument("--reasoning-config cannot set markers, since {}",
                           format.reasons ? "gpt-oss's reasoning is a message of its own"
                                          : "--reasoning-parser is none");
  }
  format.reasons = true;
  if (!format.reasoning.begin.starts_with(begin)) format.reasoning.begin = begin;
  if (!end.empty() && !end.ends_with(format.reasoning.end)) format.reasoning.end = end;
  if (!end.empty()) {
    format.closing_words =
        names.reasoning_end.substr(0, names.reasoning_end.rfind(format.reasoning.end));
  }
  return absl::OkStatus();
}

std::vector<std::string_view> EndTokensOf(std::optional<CallDialect> dialect) {
  if (dialect == CallDialect::kHarmony) return {harmony::kReturn, harmony::kCall};
  if (dialect == CallDialect::kGemma4) return {"<turn|>", "<|tool_response>"};
  if (dialect == CallDialect::kKimiK2) return {"<|im_end|>"};
  if (dialect == CallDialect::kLlama3) return {"<|eom_id|>", "<|eot_id|>"};
  return {};
}

std::vector<std::string_view> MarkersOf(const OutputFormat& format) {
  if (format.dialect == CallDialect::kHarmony) {
    return {harmony::kStart, harmony::kChannel, harmony::kConstrain, harmony::kMessage,
            harmony::kEnd};
  }
  const CallSyntax& calls = SyntaxOf(format.dialect);
  const ParameterSyntax& parameter = calls.parameter;
  std::vector markers = {calls.block_begin.usual, calls.call_begin,      calls.name_end,
                         calls.call_end,          calls.block_end.usual, parameter.key_begin,
                         parameter.key_end,       parameter.value_end,   calls.block_begin.other,
                         calls.id_begin};
  if (calls.has_gemma_values) markers.push_back(kGemmaQuote);
  if (format.reasons) markers.insert(markers.end(), {format.reasoning.begin, format.reasoning.end});
  return markers;
}

ReplyStart FindHarmonyStart(std::string_view prompt) {
  const size_t start = prompt.rfind(harmony::kStart);
  if (start == std::string_view::npos) return ReplyStart::kUndecided;
  const std::string_view last = prompt.substr(start);
  const size_t body = last.find(harmony::kMessage);
  const auto has = [&](std::string_view marker) { return Contains(last, marker); };
  if (body == std::string_view::npos || has(harmony::kEnd) || has(harmony::kReturn) ||
      has(harmony::kCall)) {
    return ReplyStart::kUndecided;
  }
  return Contains(last.substr(0, body), harmony::kAnalysis) ? ReplyStart::kReasoning
                                                            : ReplyStart::kContent;
}

}  // namespace

std::optional<CallDialect> DialectShownBy(std::string_view markup) {
  for (const auto& [first, second, dialect] : kSignatures) {
    if (Contains(markup, first) && Contains(markup, second)) return dialect;
  }
  return std::nullopt;
}

absl::StatusOr<OutputFormat> ChooseOutputFormat(const ParserNames& names, std::string_view markup) {
  ASSIGN_OR_RETURN(const Parser* calls,
                   FindParser("--tool-call-parser", names.tool_call, kToolCallParsers));
  ASSIGN_OR_RETURN(const ReasoningParser* reasoning,
                   FindParser("--reasoning-parser", names.reasoning, kReasoningParsers));
  const std::optional<CallDialect> shown = DialectShownBy(markup);
  std::optional<CallDialect> dialect = calls != nullptr ? calls->dialect : shown;
  // Both peers have one name for Mistral's two forms.
  if (dialect == CallDialect::kMistralList && shown == CallDialect::kMistral) dialect = shown;
  std::optional<ReasoningStyle> style;
  if (IsAutomatic(names.reasoning)) style = StyleShownBy(markup);
  if (reasoning != nullptr) style = reasoning->style;
  ASSIGN_OR_RETURN(const bool is_harmony,
                   ChoosesHarmony(names, calls, reasoning, shown == CallDialect::kHarmony));
  if (is_harmony) {
    dialect = CallDialect::kHarmony;
    style = ReasoningStyle::kHarmony;
  } else if (dialect == CallDialect::kHarmony) {
    dialect.reset();
  }
  OutputFormat format = {.reasons = style.has_value(),
                         .calls_tools = dialect && names.tool_call != "none",
                         .dialect = dialect.value_or(CallDialect::kHermes),
                         .end_tokens = EndTokensOf(shown ? shown : dialect)};
  if (style == ReasoningStyle::kGemmaChannel) {
    format.reasoning = {std::string(kGemmaThoughtBegin), std::string(kGemmaThoughtEnd)};
  } else if (style == ReasoningStyle::kMistralTags) {
    format.reasoning = {std::string(kMistralThoughtBegin), std::string(kMistralThoughtEnd)};
  }
  RETURN_IF_ERROR(ApplyReasoningConfig(names, format));
  return format;
}

std::vector<int32_t> MarkerTokens(const OutputFormat& format, const Tokenizer& tokenizer) {
  const std::vector<std::string_view> markers = MarkersOf(format);
  std::vector<int32_t> tokens;
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    const std::string_view bytes = tokenizer.TokenBytes(token);
    if (!tokenizer.IsSpecial(token) || bytes.empty()) continue;
    const auto has_token = [&](std::string_view marker) { return Contains(marker, bytes); };
    if (std::ranges::any_of(markers, has_token)) tokens.push_back(token);
  }
  return tokens;
}

ReasoningBounds BoundsOfReasoning(const OutputFormat& format, bool reads_calls) {
  if (format.dialect == CallDialect::kHarmony) {
    const std::string channel = fmt::format("{}{}", harmony::kChannel, harmony::kAnalysis);
    return {.opening = fmt::format("{}{}", channel, harmony::kMessage),
            .ends = {std::string(harmony::kEnd)},
            .reopening = channel};
  }
  ReasoningBounds bounds = {format.reasoning.begin, {format.reasoning.end}, format.closing_words};
  if (const CallSyntax& calls = SyntaxOf(format.dialect);
      reads_calls && calls.block_ends_reasoning) {
    for (const std::string_view marker : {calls.block_begin.usual, calls.block_begin.other}) {
      if (!marker.empty()) bounds.ends.emplace_back(TrimSpaces(marker));
    }
    if (calls.block_begin.usual.empty()) bounds.ends.emplace_back(calls.call_begin);
  }
  return bounds;
}

// Only the prompt's very end counts, since a user may write the markers too.
ReplyStart FindReplyStart(const OutputFormat& format, std::string_view prompt,
                          std::string_view continued) {
  if (format.dialect == CallDialect::kHarmony) return FindHarmonyStart(prompt);
  const auto& [begin, end] = format.reasoning;
  if (!format.reasons || Contains(continued, end)) return ReplyStart::kContent;
  prompt = TrimSpaces(prompt);
  continued = TrimSpaces(continued);
  if (prompt.ends_with(continued)) {
    prompt = TrimSpaces(prompt.substr(0, prompt.size() - continued.size()));
  }
  if (prompt.ends_with(begin) || continued.starts_with(begin)) {
    return ReplyStart::kReasoning;
  }
  return prompt.ends_with(end) || !continued.empty() ? ReplyStart::kContent
                                                     : ReplyStart::kUndecided;
}

}  // namespace conclave::text
