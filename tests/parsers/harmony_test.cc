// gpt-oss's replies, which are messages on channels.

#include <string>

#include <gtest/gtest.h>

#include "base/unicode.h"
#include "tests/parsers/reading.h"

namespace conclave::text {
namespace {

using enum CallDialect;

TEST(HarmonyTest, ChannelsSortTheText) {
  const OutputParser::Options options = {.start = ReplyStart::kUndecided, .dialect = kHarmony};
  const auto message = [](const std::string& channel, const std::string& text) {
    return "<|channel|>" + channel + "<|message|>" + text + "<|end|><|start|>assistant";
  };
  const std::vector<std::pair<std::string, Reading>> cases = {
      {message("analysis", "a<b") + "<|channel|>final<|message|> c\n", Prose("a<b", " c\n")},
      {message("analysis", "a") + message("commentary", "b") + message("analysis", "c") +
           message("final <|constrain|>JSON", "d"),
       Prose("a\nc", "b\nd")},
      {message("commentary to=functions.analysis", "{}"), Prose("", "{}")},
      {"\n<|channel|>analysis a<|start|>assistant<|channel|>final<|message|>b", Prose("a", "b")},
      {message("odd?", "a"), Prose("", "a")},
      {"final analysis, with no header", Prose("", "final analysis, with no header")},
      {"<|channel|>analysis<|message|>a<|end|>b", Prose("a", "b")},
      {"<|channel|>analysis<|message|>a<|channel|>final<|message|><|message|>b", Prose("a", "b")},
      {"<|channel|>analysis a<|end|><|channel|>final final words", Prose("a", "final words")},
      {"<|channel|>final <|constrain|>json{}", Prose("", "{}")},
      {"<|channel|>final " + std::string(900, 'b'), Prose("", std::string(900, 'b'))},
      {"<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", Prose("a", "")}};
  for (const auto& [text, expected] : cases) EXPECT_EQ(Read(options, text), expected) << text;
  EXPECT_EQ(Read({.dialect = kHarmony}, "a<|end|>"), Prose("", "a"));
  EXPECT_EQ(Read({.start = ReplyStart::kReasoning, .dialect = kHarmony}, "a<|end|>b"),
            Prose("a", "b"));
}

TEST(HarmonyTest, ARecipientMakesACallWhereverItStands) {
  const OutputParser::Options options = With(kHarmony, ReplyStart::kUndecided);
  EXPECT_EQ(Read(options, kHarmonyReply.text), (Reading{{"Hm.", "", kSampleCalls}}));
  for (const std::string header :
       {" to=functions.book<|channel|>commentary json<|message|>",
        "<|channel|>analysis to=functions.book code<|message|>",
        "<|channel|>commentary to=functions.book<|channel|>commentary<|message|>\n",
        "<|channel|>commentary to=book<|constrain|>json<|message|>",
        "<|channel|>commentary<|constrain|>json to=functions.book<|message|>",
        "<|channel|>commentary to=functions.book json",
        "<|channel|>commentary to=functions.book"}) {
    EXPECT_EQ(Read(options, header + R"({"note": "<|end|>"})"),
              Call("book", R"({"note": "<|end|>"})"))
        << header;
  }
  EXPECT_EQ(Read(options, "<|channel|>analysis to=python<|message|>1 + 1"), Prose("1 + 1", ""));
  EXPECT_EQ(Read(options, "<|channel|>final to=user<|message|>{}"), Prose("", "{}"));
}

TEST(HarmonyTest, ACallThatIsCutOffOrClosesEarlyStaysOpen) {
  const OutputParser::Options options = With(kHarmony, ReplyStart::kUndecided);
  EXPECT_EQ(Read(options, " to=functions.now<|message|>"), Call("now", "{}"));
  EXPECT_EQ(Read(options, " to=functions.book<|message|>"), Broken(Call("book", "{")));
  EXPECT_EQ(Read(options, R"( to=functions.book<|message|>{"note": "rm "} old"})"),
            Broken(Call("book", R"({"note": "rm ")", R"( old"})")));
  for (size_t size = 0; size < kHarmonyReply.text.size(); ++size) {
    const std::string text = kHarmonyReply.text.substr(0, size);
    if (!IsUtf8(text)) continue;
    const Reading reading = Read(options, text);
    ASSERT_TRUE(OnlyBrokenCallsAreOpen(reading)) << reading;
    for (const CallPiece& call : reading.output.calls) {
      EXPECT_EQ(IsJson(call.arguments), call == kSampleCalls[call.index]) << text;
    }
  }
}

TEST(HarmonyTest, TextAndArgumentsStreamAtOnce) {
  OutputParser parser(With(kHarmony, ReplyStart::kUndecided));
  ParsedOutput output;
  parser.Push("<|channel|>analysis<|message|>H", output);
  EXPECT_TRUE(parser.in_reasoning());
  parser.Push("<|end|><|start|>assistant<|channel|>commentary<|message|>S", output);
  EXPECT_FALSE(parser.in_reasoning());
  EXPECT_EQ(output, Prose("H", "S").output);
  parser.Push(R"(<|end|><|start|>assistant to=functions.book<|message|>{"note": "a)", output);
  EXPECT_EQ(output.calls, Call("book", R"({"note": "a)").output.calls);
}

TEST(HarmonyTest, AJsonAnswerMaySpellMarkers) {
  OutputParser::Options options = With(kHarmony, ReplyStart::kUndecided);
  options.follows_grammar = true;
  const std::string answer = R"(["<|end|><|channel|>analysis<|message|>"])";
  EXPECT_EQ(Read(options, "<|channel|>final<|message|>" + answer), Prose("", answer));
}

}  // namespace
}  // namespace conclave::text
