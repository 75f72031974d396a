// How a model spells its reasoning and its tool calls.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "text/tokenizer.h"

namespace conclave::text {

// Neither is empty, or has white space at an end.
struct ReasoningMarkers {
  std::string begin = "<think>";
  std::string end = "</think>";
};

enum class CallDialect : uint8_t {
  kHermes,
  kQwen3Coder,
  kGlm45,
  kGlm47,
  kDeepSeekV3,
  kDeepSeekV31,
  kDeepSeekV32,
  kDeepSeekV4,
  kDeepSeekV41,
  kKimiK2,
  kMiniMaxM2,
  kGemma4,
  kGranite,
  kLlama3,
  kMistralList,  // up to version 7 of its tokenizer
  kMistral,
  kHarmony,  // the whole reply is messages, which tell reasoning apart too
};

struct OutputFormat {
  bool reasons = false;
  // If false, the model has shown no dialect that is known. A grammar can still force a call out of
  // it, and `dialect` is the one for that.
  bool calls_tools = false;
  CallDialect dialect = CallDialect::kHermes;
  ReasoningMarkers reasoning;  // Harmony has no use for them
  std::string closing_words;   // said before the marker when a budget ends the reasoning
  // Tokens that end a reply, and that not every copy of a model's configs lists.
  std::vector<std::string_view> end_tokens;
};

// `markup` is ChatTemplate::markup().
std::optional<CallDialect> DialectShownBy(std::string_view markup);

// The values of --tool-call-parser and --reasoning-parser, under vLLM's or SGLang's names. Empty
// leaves the choice to the checkpoint, and "none" turns the parser off.
struct ParserNames {
  std::string tool_call;
  std::string reasoning;
  // From --reasoning-config. Each that is not empty replaces the parser's marker, unless it is that
  // marker's start, or a phrase that ends with it, which gives the closing words.
  std::string reasoning_begin;
  std::string reasoning_end;
};

// `markup` is ChatTemplate::markup(), or empty. The error for an unknown name lists the known ones.
absl::StatusOr<OutputFormat> ChooseOutputFormat(const ParserNames& names, std::string_view markup);

// The special tokens that are part of the format's markers, in rising order. A parser must see them
// (Detokenizer::Options::kept_tokens), and a grammar must be able to produce them. It visits the
// whole vocabulary, so call it once.
std::vector<int32_t> MarkerTokens(const OutputFormat& format, const Tokenizer& tokenizer);

// What control::ReasoningBudget needs, as text.
struct ReasoningBounds {
  std::string opening;
  std::vector<std::string> ends;  // the first is the one to force
  std::string closing_words;
  std::string reopening;  // may be empty
};

ReasoningBounds BoundsOfReasoning(const OutputFormat& format, bool reads_calls);

// Where a prompt leaves the reply.
enum class ReplyStart : uint8_t {
  kContent,    // there will be no reasoning
  kUndecided,  // the model may open its reasoning, or answer at once; in Harmony, a header is next
  kReasoning,  // the reasoning is open, and runs until its closing marker
};

// `continued` is the text at the prompt's end that the reply carries on from, if there is any.
ReplyStart FindReplyStart(const OutputFormat& format, std::string_view prompt,
                          std::string_view continued = {});

}  // namespace conclave::text
