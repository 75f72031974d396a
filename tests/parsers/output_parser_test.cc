#include "text/parsers/output_parser.h"

#include <algorithm>
#include <string>
#include <vector>

#include <absl/strings/str_replace.h>
#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "base/unicode.h"
#include "tests/parsers/reading.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/call_writer.h"
#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

using enum CallDialect;

std::string Replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

// vLLM lost a call's last parameter when one chunk held it and the closing tag too.
TEST(OutputParserTest, StreamedCallsLoseNoArguments) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    const std::string reply = "<think>\nHm.\n</think>\n\nOne moment." + calls;
    const std::string_view text = reply;
    const OutputParser::Options options = With(dialect, ReplyStart::kUndecided);
    const Reading expected = {{"Hm.", "One moment.", kSampleCalls}};
    EXPECT_EQ(Read(options, text), expected);
    for (size_t split = 0; split <= text.size(); ++split) {
      ASSERT_EQ(ReadChunks(options, {text.substr(0, split), text.substr(split)}), expected)
          << split;
    }
  }
}

TEST(OutputParserTest, StreamsAStringBeforeItEnds) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    OutputParser parser(With(dialect));
    ParsedOutput first;
    ParsedOutput second;
    parser.Push(calls.substr(0, calls.find('7') + 1), first);
    parser.Push(" and so on", second);
    const std::string start = R"({"city": "são paulo", "days": 12, "note": "7)";
    EXPECT_EQ(first, Call("book", start).output) << calls;
    EXPECT_EQ(second, Call("", " and so on").output) << calls;
    EXPECT_EQ(parser.call_count(), 1);
  }
}

TEST(OutputParserTest, ACallThatIsCutOffAnywhereIsWholeOrNotJson) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    for (size_t size = 0; size < calls.size(); ++size) {
      const std::string text = calls.substr(0, size);
      if (!IsUtf8(text)) continue;
      const Reading reading = ReadChunks(With(dialect), {text});
      ASSERT_TRUE(OnlyBrokenCallsAreOpen(reading)) << reading;
      if (reading.output.calls.empty()) {
        EXPECT_EQ(reading.output.content, text);
      }
      for (const CallPiece& call : reading.output.calls) {
        EXPECT_EQ(IsJson(call.arguments), call == kSampleCalls[call.index]) << text;
      }
    }
    EXPECT_EQ(Read(With(dialect), calls.substr(0, calls.find(" paulo"))),
              Broken(Call("book", R"({"city": "são)")));
  }
}

TEST(OutputParserTest, ArgumentsThatCloseTooEarlyStayOpen) {
  const std::string start = R"(<tool_call>{"name": "book", "arguments": )";
  EXPECT_EQ(Read(With(kHermes), start + R"({"note": "rm -r "} old"}})"),
            Broken(Call("book", R"({"note": "rm -r ")", R"( old"}})")));
  EXPECT_EQ(Read(With(kHermes), start + R"({"note": "a"}, "days": 2})"),
            Broken(Call("book", R"({"note": "a")", R"(, "days": 2})")));
  EXPECT_EQ(Read(With(kDeepSeekV31),
                 R"(<｜tool▁call▁begin｜>book<｜tool▁sep｜>{"note": "a"}, "days": 2})"),
            Broken(Call("book", R"({"note": "a")", R"(, "days": 2})")));
  for (const std::string& text :
       {start + "}", std::string(R"(<tool_call>{"arguments": {}, "days": 2, "name": "book"})")}) {
    EXPECT_EQ(Read(With(kHermes), text), Prose("", text));
  }
}

TEST(OutputParserTest, OnlyAWholeMarkerConfirmsTheArguments) {
  for (const auto& [dialect, start] : std::vector<SampleReply>{
           {kHermes, R"(<tool_call>{"name": "book", "arguments": )"},
           {kHermes, R"(<tool_call>{"name": "book", "parameters": )"},
           {kDeepSeekV3, "<｜tool▁call▁begin｜>function<｜tool▁sep｜>book\n```json\n"},
           {kDeepSeekV31, "<｜tool▁call▁begin｜>book<｜tool▁sep｜>"}}) {
    for (const char* arguments : {R"({"note": "a"}}, "days": 2})", R"({"note": "<a href="}<b>"}})",
                                  R"({"note": "echo `x "}` y"}})"}) {
      const Reading reading = Read(With(dialect), start + arguments);
      EXPECT_TRUE(OnlyBrokenCallsAreOpen(reading) &&
                  (reading.broken || reading.output.calls.empty()))
          << reading;
    }
  }
}

TEST(OutputParserTest, AValueWithNoClearEndIsNeverPartOfAWholeCall) {
  for (const CallDialect dialect :
       {kGlm45, kGlm47, kDeepSeekV32, kDeepSeekV4, kDeepSeekV41, kMiniMaxM2}) {
    const std::string& calls = kSampleReplies[static_cast<size_t>(dialect)].text;
    const std::string_view tag = SyntaxOf(dialect).parameter.value_end;
    for (size_t at = calls.find(tag); at != std::string::npos; at = calls.find(tag, at + 1)) {
      const Reading reading = Read(With(dialect), std::string(calls).erase(at, tag.size()));
      EXPECT_FALSE(IsJson(reading.output.calls.at(0).arguments)) << reading;
      EXPECT_EQ(reading.output.calls.back(), kSampleCalls[1]);
    }
  }
  EXPECT_EQ(
      Read(With(kQwen3Coder),
           "<function=book><parameter=note>\na </parameter></function> b\n</parameter></function>"),
      Call("book", R"({"note": "a </parameter></function> b"})"));
}

TEST(OutputParserTest, CallsAreWrittenAsTheModelsWriteThem) {
  std::vector<WholeCall> written;
  for (const CallPiece& call : kSampleCalls) written.push_back({call.name, call.arguments});
  for (const auto& [dialect, calls] : kSampleReplies) {
    // Only the white space of a list, and that of a DSML call with no arguments, may differ.
    const auto squeezed = [](std::string_view text) {
      return absl::StrReplaceAll(std::string(TrimSpaces(text)),
                                 {{"true, ", "true,"}, {"\n\n", "\n"}});
    };
    EXPECT_EQ(squeezed(WriteCalls(dialect, written)), squeezed(calls));
  }
}

// A value's closing tag that the next tag follows directly cannot be told from the real one.
TEST(OutputParserTest, KeepsMarkersInsideStrings) {
  const std::string markers =
      "</think> <tool_call></tool_call> <parameter=a> </function> </parameter> <arg_key> "
      "</arg_value> ```<｜tool▁call▁end｜> </｜DSML｜invoke> </｜DSML｜parameter> } <";
  for (const auto& [dialect, calls] : kSampleReplies) {
    Reading expected = {{"", "", kSampleCalls}};
    expected.output.calls[0].arguments = Replaced(kSampleCalls[0].arguments, "7", markers);
    EXPECT_EQ(Read(With(dialect), Replaced(calls, "7", markers)), expected);
  }
}

TEST(OutputParserTest, LeavesCallsAsContentWithoutTools) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    EXPECT_EQ(Read({.dialect = dialect}, calls + "\n"), Prose("", calls + "\n"));
  }
}

TEST(OutputParserTest, KeepsOnlyTheFirstCallIfAsked) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    OutputParser::Options options = With(dialect);
    options.parallel_calls = false;
    EXPECT_EQ(Read(options, calls), Call("book", kSampleCalls[0].arguments));
  }
}

TEST(OutputParserTest, KeepsTheTextAroundCalls) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    // Nothing closes Mistral's call, so on the same line this could be more of its arguments.
    const std::string after = dialect == kMistral ? "\nDone.\n" : "Done.\n";
    const Reading reading = Read(With(dialect), "A < b. " + calls + after);
    std::string content = reading.output.content;
    std::erase(content, '\n');
    EXPECT_EQ(content, "A < b. Done.");
    EXPECT_EQ(reading.output.calls, kSampleCalls);
  }
}

TEST(OutputParserTest, SeparatesReasoning) {
  const OutputParser::Options undecided = {.start = ReplyStart::kUndecided};
  const OutputParser::Options inside = {.start = ReplyStart::kReasoning};
  EXPECT_EQ(Read(undecided, "\n<think>a\n\nb</think>\n\n  c\n"), Prose("a\n\nb", "  c\n"));
  EXPECT_EQ(Read(undecided, "<think></think>\n"), Prose("", ""));
  EXPECT_EQ(Read(undecided, " a <think>b</think>"), Prose("", " a <think>b</think>"));
  EXPECT_EQ(Read(undecided, "<thin"), Prose("", "<thin"));
  EXPECT_EQ(Read(inside, "a</think>b</think>"), Prose("a", "b</think>"));
  EXPECT_EQ(Read(inside, "<think>\na</think>b"), Prose("a", "b"));
  EXPECT_EQ(Read(inside, " carried on </thi"), Prose(" carried on </thi", ""));
  EXPECT_EQ(Read({}, "<think>a</think>b"), Prose("", "<think>a</think>b"));
}

TEST(OutputParserTest, OnlyTheLaterDialectsCallsEndTheReasoning) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    const bool ends_it = EndsReasoningByACall(dialect);
    const Reading expected =
        ends_it ? Reading{{"Hm.", "", kSampleCalls}} : Prose("Hm." + calls, "");
    EXPECT_EQ(Read(With(dialect, ReplyStart::kReasoning), "Hm." + calls), expected);
  }
}

TEST(OutputParserTest, DeepSeekV41MayWriteV4sTags) {
  for (const std::string& calls :
       {DsmlReply("tool_calls"), absl::StrReplaceAll(DsmlReply("tool_calls"), {{"L｜", "L｜ "}})}) {
    EXPECT_EQ(Read(With(kDeepSeekV41, ReplyStart::kReasoning), "Hm." + calls),
              (Reading{{"Hm.", "", kSampleCalls}}));
  }
}

TEST(OutputParserTest, AKimiCallsIdNamesItsTool) {
  const auto read = [](const std::string& id) {
    return Read(With(kKimiK2), "<|tool_call_begin|>" + id + "<|tool_call_argument_begin|> {}");
  };
  for (const char* id : {"functions.now:31", "\nfunctions.now:0\n", "now:0", "functions.now"}) {
    EXPECT_EQ(read(id), Call("now", "{}"));
  }
  EXPECT_EQ(read("functions.a.b:c:2"), Call("a.b:c", "{}"));
  EXPECT_EQ(read("functions." + std::string(256, 'f') + ":2"), Call(std::string(256, 'f'), "{}"));
}

TEST(OutputParserTest, GemmasValuesBecomeJson) {
  const auto read = [](const std::string& arguments) {
    return Read(
        With(kGemma4),
        "<|tool_call>call:f" + absl::StrReplaceAll(arguments, {{"`", "<|\"|>"}}) + "<tool_call|>");
  };
  EXPECT_EQ(read("{a b:`\"\\n\n{c:1},<|`,é:{d:[{},``,-1.5e3,None]}}"),
            Call("f", R"({"a b": "\"\\n\n{c:1},<|", "é": {"d": [{}, "", -1.5e3, null]}})"));
  EXPECT_EQ(read(R"({`a:b`: 1,  c : "x,y:", "d":'e'})"),
            Call("f", R"({"a:b": 1, "c": "x,y:", "d": "e"})"));
  EXPECT_EQ(read("{a:`rm -r `old`}"),
            Broken(Call("f", R"({"a": "rm -r ")", "old<|\"|>}<tool_call|>")));
  EXPECT_EQ(read("{<a>:1}"), Call("f", R"({"<a>": 1})"));
  EXPECT_EQ(read("{a:1},b:2}"), Broken(Call("f", R"({"a": 1)", ",b:2}<tool_call|>")));
}

TEST(OutputParserTest, ReasoningMayHaveOtherMarkers) {
  OutputParser::Options options = {.start = ReplyStart::kUndecided};
  options.reasoning = {"<|channel>thought", "<channel|>"};
  EXPECT_EQ(Read(options, "<|channel>thought\na</think>\n<channel|>b"), Prose("a</think>", "b"));
  options.reasoning = {"◁think▷", "◁/think▷"};
  EXPECT_EQ(Read(options, "◁think▷a → b◁/think▷c"), Prose("a → b", "c"));
}

TEST(OutputParserTest, ReadsOtherShapesOfAHermesCall) {
  const auto read = [](const std::string& object) {
    return Read(With(kHermes), "<tool_call>" + object + "</tool_call>");
  };
  EXPECT_EQ(read(R"({ "name" : "other" ,"arguments":{"a":1}}})"), Call("other", R"({"a":1})"));
  EXPECT_EQ(read(R"({"name": "f", "arguments": {"a":1})"), Call("f", R"({"a":1})"));
  EXPECT_EQ(read(R"({"arguments": {"b":1,"a":2}, "name": "f"})"), Call("f", R"({"b":1,"a":2})"));
  EXPECT_EQ(read(R"({"name": "f", "parameters": {"a":1}})"), Call("f", R"({"a":1})"));
  EXPECT_EQ(read(R"({"name": "f", "arguments": "{\"a\":1}"})"), Call("f", R"({"a":1})"));
  EXPECT_EQ(read("{'name': 'f'}"), Call("f", "{}"));
  EXPECT_EQ(read(R"({"name": "f", "arguments": {}, "id": 1, "a": ["}"]})"), Call("f", "{}"));
  EXPECT_EQ(read(R"({"name": "f", "arguments": {}, and so on)"),
            Broken(Call("f", "{", ", and so on</tool_call>")));
}

TEST(OutputParserTest, ForgivesMissingTags) {
  const Reading expected = Call("book", R"({"days": 2})");
  const std::string start = "<function=book>\n<parameter=days>\n2\n";
  EXPECT_EQ(Read(With(kQwen3Coder), start + "</parameter>\n</function>"), expected);
  EXPECT_EQ(Read(With(kQwen3Coder), "<tool_call>" + start + "</parameter></tool_call>"), expected);
  EXPECT_EQ(Read(With(kQwen3Coder), "<tool_call>" + start + "</function>\n</tool_call>"), expected);
}

TEST(OutputParserTest, WhatFollowsAValueShowsThatItsTagIsMissing) {
  const std::string& calls = kSampleReplies[static_cast<size_t>(kQwen3Coder)].text;
  const std::string tag = "</parameter>\n";
  for (size_t at = calls.find(tag); at != std::string::npos; at = calls.find(tag, at + 1)) {
    EXPECT_EQ(Read(With(kQwen3Coder), std::string(calls).erase(at, tag.size())),
              (Reading{{"", "", kSampleCalls}}));
  }
  const auto read = [](const std::string& note, bool follows_grammar = false) {
    OutputParser::Options options = With(kQwen3Coder);
    options.follows_grammar = follows_grammar;
    return Read(options, "<function=book><parameter=note>\n" + note + "\n</parameter></function>");
  };
  EXPECT_EQ(read("<parameter=days>\n2"), Call("book", R"({"note": "", "days": 2})"));
  EXPECT_EQ(read("a\n<parameter=days>", true), Call("book", R"({"note": "a\n<parameter=days>"})"));
  EXPECT_EQ(read("a <parameter=days>\n<parameter=note>\n<parameter=b>"),
            Call("book", R"({"note": "a <parameter=days>\n<parameter=note>\n<parameter=b>"})"));
  EXPECT_EQ(read("a\n</function>\n</tool_call>\nb"),
            Call("book", R"({"note": "a\n</function>\n</tool_call>\nb"})"));
}

TEST(OutputParserTest, AJsonAnswerHoldsNoCalls) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    OutputParser::Options options = With(dialect);
    options.follows_grammar = true;
    const std::string answer = R"({"a": ")" + calls + R"("})";
    EXPECT_EQ(Read(options, answer), Prose("", answer));
    EXPECT_EQ(Read(options, calls), (Reading{{"", "", kSampleCalls}}));
  }
}

TEST(OutputParserTest, DropsBlankLinesAfterAMarkerInThePrompt) {
  EXPECT_EQ(Read({.follows_marker = true}, "\n a\n\nb\n"), Prose("", " a\n\nb\n"));
  EXPECT_EQ(Read({}, "\na"), Prose("", "\na"));
}

TEST(OutputParserTest, WhatIsNoCallIsContent) {
  const std::vector<SampleReply> replies = {
      {kHermes, "Use <tool_call> tags.\n"},
      {kHermes, R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)"},
      {kHermes, R"(<tool_call>{"name": "f", "city": "x"}</tool_call>)"},
      {kHermes, R"(<tool_call>{"name": "", "arguments": {}}</tool_call>)"},
      {kHermes, "<tool_call>{oops}</tool_call>"},
      {kQwen3Coder, "<tool_call>\n<function=f>\nwords\n</function>\n</tool_call>"},
      {kGlm45, "Write <tool_call> and </tool_call>."},
      {kDeepSeekV3, "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁call▁end｜>"},
      {kDeepSeekV4,
       "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"" + std::string(300, 'f') + "\">"}};
  for (const auto& [dialect, text] : replies) EXPECT_EQ(Read(With(dialect), text), Prose("", text));
}

TEST(OutputParserTest, TheRestOfMalformedArgumentsIsContent) {
  const std::string bad = R"(<tool_call>{"name": "f", "arguments": {"a": [1, oops]}}</tool_call>)";
  Reading expected = Broken(Call("f", R"({"a": [1, oops)", "]}}</tool_call>"));
  EXPECT_EQ(Read(With(kHermes), bad), expected);
  expected.output.calls.push_back({1, "now", "{}"});
  EXPECT_EQ(Read(With(kHermes), bad + R"(<tool_call>{"name": "now"}</tool_call>)"), expected);
  EXPECT_EQ(Read(With(kGlm45), "<tool_call>f\n<arg_key>a</arg_key>oops</tool_call>"),
            Broken(Call("f", "{", "<arg_key>a</arg_key>oops</tool_call>")));
}

TEST(OutputParserTest, TheSchemaTypesBareValues) {
  const auto read = [](const std::string& schema, const std::string& text) {
    const auto tools = *ToolSet::Create({{"f", R"({"properties": {"p": )" + schema + "}}"}});
    const Reading reading =
        Read({.dialect = kQwen3Coder, .tools = tools},
             "<function=f><parameter=p>\n" + text + "\n</parameter></function>");
    const std::string& arguments = reading.output.calls.at(0).arguments;
    return arguments.substr(6, arguments.size() - 7);
  };
  const std::string digits(40, '1');
  const std::vector<std::vector<std::string>> cases = {
      {R"({"type": "string"})", "null", R"("null")"},
      {R"({"type": "string"})", "\n  \"a\"\\\t\x01\n", R"("\n  \"a\"\\\t\u0001\n")"},
      {R"({"type": "string"})", "", R"("")"},
      {R"({"type": "integer"})", " " + digits + " ", digits},
      {R"({"type": "integer"})", "007", R"("007")"},
      {R"({"type": "boolean"})", "True", "true"},
      {R"({"type": "array"})", "['a', None]", R"(["a", null])"},
      {R"({"type": "array"})", "[1] or so", R"("[1] or so")"},
      {R"({"type": ["string", "null"]})", "None", "null"},
      {R"({"type": ["string", "null"]})", "1", R"("1")"},
      {R"({"type": ["string", "integer"]})", "1.10", R"("1.10")"},
      {R"({"type": ["string", "array"]})", "[" + digits + "]", "[" + digits + "]"},
      {R"({"enum": ["a", "b"]})", "\ta ", R"("a")"},
      {R"({"enum": [" ", ","]})", " ", R"(" ")"},
      {"{}", R"({"a": 1})", R"({"a": 1})"},
      {"{}", R"("a")", R"("\"a\"")"}};
  for (const auto& each : cases) EXPECT_EQ(read(each[0], each[1]), each[2]) << each[0];
}

// Were the time quadratic, each of these would take minutes.
TEST(OutputParserTest, ReadsLongRunsByteByByte) {
  constexpr size_t kSize = 300'000;
  const std::vector<SampleReply> starts = {{kHermes, "<tool_call>"},
                                           {kHermes, R"(<tool_call>{"name": "f", "arguments": {")"},
                                           {kHermes, R"(<tool_call>{"arguments": {"a": ")"},
                                           {kQwen3Coder, "<function=f><parameter=a>[</parameter>"}};
  for (const auto& [dialect, start] : starts) {
    const std::string text = start + std::string(kSize, ' ') + "x";
    const Reading reading = ReadChunks(With(dialect), Bytes(text));
    size_t size = reading.output.content.size();
    for (const CallPiece& call : reading.output.calls) size += call.arguments.size();
    EXPECT_GT(size, kSize);
  }
}

// A sample reply, damaged by cuts and by insertions of its own parts and of awkward text.
std::string DamagedReply(const std::string& calls) {
  static const std::vector<std::string> awkward = {"<think>",
                                                   "</think>",
                                                   "\n",
                                                   " ",
                                                   "\"",
                                                   "'",
                                                   "\\",
                                                   "\\u",
                                                   "\\ud83d",
                                                   "\\ude00",
                                                   "{",
                                                   "}",
                                                   "[",
                                                   "]",
                                                   ",",
                                                   ":",
                                                   "<",
                                                   "é",
                                                   "😀",
                                                   "-1.5e3",
                                                   "\t",
                                                   "None",
                                                   "true",
                                                   "words",
                                                   "`",
                                                   "<|\"|>",
                                                   "<|end|>",
                                                   "<|channel|>",
                                                   "<|message|>",
                                                   "to=",
                                                   std::string(480, 'x'),
                                                   std::string(40, ' ')};
  std::string text = *rc::gen::element<std::string>("", "<think>a</think>\n", "a</think>b") + calls;
  const auto place = [&] {
    size_t offset = *rc::gen::resize(100, rc::gen::inRange<size_t>(0, text.size() + 1));
    while (!StartsCharacter(text[offset])) --offset;
    return offset;
  };
  for (int edits = *rc::gen::inRange(0, 8); edits > 0; --edits) {
    const auto [first, last] = std::minmax({place(), place()});
    const int kind = *rc::gen::element(0, 1, 2, 3);
    if (kind == 0) text.erase(first, last - first);
    if (kind == 1) text.insert(place(), text.substr(first, last - first));
    if (kind >= 2) text.insert(first, *rc::gen::elementOf(awkward));
  }
  return text;
}

RC_GTEST_PROP(OutputParserTest, AnySplitGivesTheSameValidCalls, ()) {
  for (const auto& [dialect, calls] : AllSampleReplies()) {
    const std::string text = DamagedReply(calls);
    RC_LOG() << text << "\n";
    const OutputParser::Options options = With(
        dialect,
        *rc::gen::element(ReplyStart::kContent, ReplyStart::kUndecided, ReplyStart::kReasoning));
    std::vector<std::string_view> chunks;
    for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(chunks.back().size())) {
      chunks.push_back(rest.substr(0, *rc::gen::element<size_t>(1, 2, 3, 7, 20, 90)));
    }
    const Reading whole = ReadChunks(options, {text});
    RC_ASSERT(ReadChunks(options, chunks) == whole);
    RC_ASSERT(ReadChunks(options, Bytes(text)) == whole);
    RC_ASSERT(OnlyBrokenCallsAreOpen(whole));
    RC_ASSERT(IsUtf8(whole.output.reasoning) && IsUtf8(whole.output.content));
  }
}

}  // namespace
}  // namespace conclave::text
