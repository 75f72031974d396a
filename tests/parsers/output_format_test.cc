#include "text/parsers/output_format.h"

#include <string>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "base/status.h"
#include "tests/text/listed_tokens.h"
#include "text/detokenizer.h"

namespace conclave::text {
namespace {

constexpr std::string_view kQwen3Markup = "<think></think><tool_call></tool_call>";

TEST(OutputFormatTest, KnowsTheNamesOfVllmAndSglang) {
  const std::vector<std::pair<std::string, CallDialect>> names = {
      {"deepseek_v3", CallDialect::kDeepSeekV3},  {"deepseekv31", CallDialect::kDeepSeekV31},
      {"deepseekv32", CallDialect::kDeepSeekV32}, {"deepseek_v4", CallDialect::kDeepSeekV4},
      {"qwen3_coder", CallDialect::kQwen3Coder},  {"glm", CallDialect::kGlm45},
      {"qwen25", CallDialect::kHermes},           {"auto", CallDialect::kHermes},
      {"deepseekv41", CallDialect::kDeepSeekV41}, {"kimi_k2", CallDialect::kKimiK2},
      {"minimax-m2", CallDialect::kMiniMaxM2},    {"gemma4", CallDialect::kGemma4},
      {"openai", CallDialect::kHarmony},          {"gpt-oss", CallDialect::kHarmony}};
  for (const auto& [name, dialect] : names) {
    const OutputFormat format = ChooseOutputFormat({name}, kQwen3Markup).value();
    EXPECT_TRUE(format.calls_tools && format.dialect == dialect) << name;
  }
  for (const char* name :
       {"deepseek_r1", "deepseek-r1", "qwen3-thinking", "glm45", "deepseek-v41", "kimi_k2",
        "minimax", "minimax_m2", "gemma4", "openai_gptoss", "gpt-oss"}) {
    EXPECT_TRUE(ChooseOutputFormat({.reasoning = name}, "").value().reasons) << name;
  }
}

TEST(OutputFormatTest, ParsersCanBeOff) {
  for (const OutputFormat& format : {ChooseOutputFormat({"none", "none"}, kQwen3Markup).value(),
                                     ChooseOutputFormat({}, "{{ messages }}").value()}) {
    EXPECT_FALSE(format.reasons || format.calls_tools);
  }
}

TEST(OutputFormatTest, AnUnknownNameListsTheKnownOnes) {
  const std::string message(Message(ChooseOutputFormat({.reasoning = "kimi\n"}, "").status()));
  EXPECT_TRUE(message.starts_with("--reasoning-parser: expected one of auto, none, deepseek_r1, "));
  EXPECT_TRUE(message.ends_with(", qwen3, qwen3_thinking; found \"kimi\\x0a\"")) << message;
  const absl::Status error = ChooseOutputFormat({.tool_call = "pythonic"}, "").status();
  EXPECT_TRUE(Message(error).starts_with("--tool-call-parser: expected one of auto, none, deep"));
}

TEST(OutputFormatTest, OnlyThePromptsEndOpensTheReasoning) {
  const OutputFormat format = {.reasons = true};
  EXPECT_EQ(FindReplyStart(format, "Q<A><think>\n"), ReplyStart::kReasoning);
  EXPECT_EQ(FindReplyStart(format, "Q<A><think>\n\n</think>\n\n"), ReplyStart::kContent);
  EXPECT_EQ(FindReplyStart(format, "What is <think><A>"), ReplyStart::kUndecided);
  EXPECT_EQ(FindReplyStart({}, "Q<A><think>"), ReplyStart::kContent);

  EXPECT_EQ(FindReplyStart(format, "Q<A>So", "So "), ReplyStart::kContent);
  EXPECT_EQ(FindReplyStart(format, "Q<A><think>\nSo", "So"), ReplyStart::kReasoning);
  EXPECT_EQ(FindReplyStart(format, "Q<A><think>So", "<think>So"), ReplyStart::kReasoning);
  EXPECT_EQ(FindReplyStart(format, "Q<A><think>a</think>", "<think>a</think>"),
            ReplyStart::kContent);
}

TEST(OutputFormatTest, HarmonyIsOneParserForBothFlags) {
  constexpr std::string_view kMarkup = "<|channel|>final<|message|>";
  for (const OutputFormat& format :
       {ChooseOutputFormat({}, kMarkup).value(), ChooseOutputFormat({"openai"}, "").value(),
        ChooseOutputFormat({"", "openai_gptoss"}, kQwen3Markup).value()}) {
    EXPECT_TRUE(format.reasons && format.calls_tools && format.dialect == CallDialect::kHarmony);
  }
  const OutputFormat off = ChooseOutputFormat({"", "none"}, kMarkup).value();
  EXPECT_FALSE(off.reasons || off.calls_tools || off.dialect == CallDialect::kHarmony);
  EXPECT_EQ(off.end_tokens, (std::vector<std::string_view>{"<|return|>", "<|call|>"}));
  EXPECT_FALSE(ChooseOutputFormat({"openai", "qwen3"}, kMarkup).ok());
  EXPECT_FALSE(ChooseOutputFormat({"hermes", "gpt-oss"}, kMarkup).ok());
}

TEST(OutputFormatTest, HarmonysLastMessageSaysWhereAReplyStarts) {
  const OutputFormat format = {.reasons = true, .dialect = CallDialect::kHarmony};
  const std::string question = "<|start|>user<|message|>analysis<|end|>";
  const std::string opening = question + "<|start|>assistant";
  EXPECT_EQ(FindReplyStart(format, question), ReplyStart::kUndecided);
  EXPECT_EQ(FindReplyStart(format, opening), ReplyStart::kUndecided);
  EXPECT_EQ(FindReplyStart(format, opening + "<|channel|>final<|message|>analysis"),
            ReplyStart::kContent);
  EXPECT_EQ(FindReplyStart(format, opening + "<|channel|>analysis<|message|>"),
            ReplyStart::kReasoning);
}

TEST(OutputFormatTest, TheReasoningConfigReplacesOnlyMarkersThatAreNew) {
  const auto markers = [](const std::string& parser, const std::string& begin,
                          const std::string& end) {
    const absl::StatusOr<OutputFormat> format = ChooseOutputFormat({"", parser, begin, end}, "");
    return format.ok() && format->reasons ? format->reasoning.begin + " " + format->reasoning.end
                                          : "";
  };
  EXPECT_EQ(markers("", "[THINK]\n", "[/THINK]"), "[THINK] [/THINK]");
  EXPECT_EQ(markers("", "", "Time is up.</think>"), "<think> </think>");
  EXPECT_EQ(markers("gemma4", "<|channel>", "<channel|>"), "<|channel>thought <channel|>");
  EXPECT_EQ(markers("none", "a", "b") + markers("gpt-oss", "a", "b") + markers("", " ", "b"), "");
}

TEST(OutputFormatTest, MarkersSurviveTheSkippingOfSpecialTokens) {
  const ListedTokens tokenizer({"<end>", "</think>", "｜DSML｜", "<tool_call>", "", "<"},
                               /*special_count=*/5);
  Detokenizer detokenizer(
      tokenizer, {.kept_tokens = MarkerTokens({true, true, CallDialect::kDeepSeekV4}, tokenizer)});
  std::string text;
  for (const int32_t token : {1, 5, 2, 3, 4, 0}) text += detokenizer.Push(token);
  EXPECT_EQ(text, "</think><｜DSML｜");
}

}  // namespace
}  // namespace conclave::text
