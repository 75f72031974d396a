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
      {"qwen25", CallDialect::kHermes},           {"auto", CallDialect::kHermes}};
  for (const auto& [name, dialect] : names) {
    const OutputFormat format = ChooseOutputFormat({name}, kQwen3Markup).value();
    EXPECT_TRUE(format.calls_tools && format.dialect == dialect) << name;
  }
  for (const char* name : {"deepseek_r1", "deepseek-r1", "qwen3-thinking", "glm45"}) {
    EXPECT_TRUE(ChooseOutputFormat({.reasoning = name}, "").value().reasons) << name;
  }
}

TEST(OutputFormatTest, ParsersCanBeOff) {
  for (const OutputFormat format : {ChooseOutputFormat({"none", "none"}, kQwen3Markup).value(),
                                    ChooseOutputFormat({}, "{{ messages }}").value()}) {
    EXPECT_FALSE(format.reasons || format.calls_tools);
  }
}

TEST(OutputFormatTest, AnUnknownNameListsTheKnownOnes) {
  const std::string message(Message(ChooseOutputFormat({.reasoning = "kimi\n"}, "").status()));
  EXPECT_TRUE(message.starts_with("--reasoning-parser: expected one of auto, none, deepseek_r1, "));
  EXPECT_TRUE(message.ends_with(", qwen3, qwen3_thinking; found \"kimi\\x0a\"")) << message;
  const absl::Status error = ChooseOutputFormat({.tool_call = "mistral"}, "").status();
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
