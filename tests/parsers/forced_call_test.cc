// What XGrammar allows under a forced call's tag is what the parser reads.
#include "text/parsers/forced_call.h"

#include <algorithm>
#include <random>
#include <regex>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "base/status.h"
#include "conclave/v1/inference.pb.h"
#include "grammar/constraint.h"
#include "grammar/cursor.h"
#include "tests/parsers/sample_replies.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/call_writer.h"

namespace conclave::text {
namespace {

// Each byte is the token of its own value. Whole markers follow, so that chance can close a string.
constexpr int32_t kEnd = 256;

const std::vector<std::string>& Vocabulary() {
  static const std::vector<std::string> vocabulary = [] {
    std::vector<std::string> tokens(kEnd + 1);
    for (int byte = 1; byte < kEnd; ++byte) tokens[byte] = {static_cast<char>(byte)};
    tokens.insert(tokens.end(), {"\"", "</think>", "</parameter>", "\n</parameter>", "</arg_value>",
                                 "</｜DSML｜parameter>", "</｜DSML｜ parameter>", "<|\"|>",
                                 "<|end|>", "</function>", "</tool_call>", "<｜tool▁call▁end｜>"});
    return tokens;
  }();
  return vocabulary;
}

grammar::CompiledGrammar Compile(const absl::StatusOr<std::string>& tag) {
  v1::Constraint constraint;
  constraint.set_structural_tag(tag.value());
  const std::string source = grammar::GrammarSource(constraint).value();
  return grammar::GrammarCompiler(Vocabulary()).Compile(source, nullptr).value();
}

grammar::CompiledGrammar Compile(const ToolSet& tools, const ForcedCall& call) {
  return Compile(ForcedCallTag(tools, call));
}

const grammar::OutputRules kRules = {.end_tokens = {kEnd}, .stop_tokens = {kEnd}};

bool Permits(const grammar::GrammarCursor& cursor, int32_t token) {
  return (cursor.mask(0)[token / 32] >> token % 32 & 1) != 0;
}

bool Allows(const grammar::CompiledGrammar& grammar, std::string_view text) {
  grammar::GrammarCursor cursor(grammar, kRules);
  std::vector<int32_t> tokens;
  for (const unsigned char byte : text) tokens.push_back(byte);
  return cursor.Advance(tokens, {}).ok() && Permits(cursor, kEnd);
}

// Any allowed token may come. Those past the bytes are likelier, and bytes outside ASCII come only
// when nothing else can, since a tokenizer would mend the ill-formed ones.
std::string RandomOutput(const grammar::CompiledGrammar& grammar, std::mt19937& random) {
  grammar::GrammarCursor cursor(grammar, kRules);
  std::string text;
  std::vector<int32_t> last;
  while (true) {
    CONCLAVE_CHECK(cursor.Advance(last, {}).ok());
    std::vector<int32_t> choices;
    for (int32_t token = std::ssize(Vocabulary()) - 1; token > 0; --token) {
      if (Permits(cursor, token)) choices.insert(choices.end(), token < kEnd ? 1 : 4, token);
    }
    const auto is_in_character = [](int32_t token) { return token >= 128 && token < kEnd; };
    if (!std::ranges::all_of(choices, is_in_character)) std::erase_if(choices, is_in_character);
    last = {choices[random() % choices.size()]};
    if (last[0] == kEnd) return text;
    text += Vocabulary()[last[0]];
  }
}

// The schemas of SampleTools, by hand.
bool FitsSchema(const CallPiece& call) {
  nlohmann::json rest = nlohmann::json::parse(call.arguments);
  if (call.name != "book") return call.name == "now" && rest.empty();
  const auto take = [&](const char* key, const nlohmann::json& otherwise) {
    nlohmann::json value = rest.value(key, otherwise);
    rest.erase(key);
    return value;
  };
  const auto city = take("city", nullptr);
  const auto days = take("days", nullptr);
  const auto fare = take("fare", nullptr);
  const auto seats = take("seats", nlohmann::json::array());
  return (city == "são paulo" || city == "10") && days.is_number_integer() && days >= 1 &&
         days <= 30 && (fare == "low" || fare.is_null()) && take("note", "").is_string() &&
         seats.is_array() && seats.size() <= 3 &&
         std::ranges::all_of(seats, &nlohmann::json::is_boolean) && rest.empty();
}

TEST(ForcedCallTest, AllowsWhatTheTemplatesWriteAndNoProse) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    const grammar::CompiledGrammar required =
        Compile(*SampleTools(), {.dialect = dialect, .start = ReplyStart::kUndecided});
    EXPECT_TRUE(Allows(required, calls)) << calls;
    EXPECT_TRUE(Allows(required, "\n<think>\nHm.\n</think>" + calls)) << calls;
    for (const std::string& text :
         {std::string(), "No." + calls, calls + "No.", "\n\n\n" + calls}) {
      EXPECT_FALSE(Allows(required, text)) << text;
    }
  }
}

TEST(ForcedCallTest, EveryAllowedOutputIsReadAsCallsThatFitTheSchema) {
  std::mt19937 random(1);
  const std::vector<ForcedCall> demands = {{}, {.name = "book"}, {.parallel = false}};
  for (const SampleReply& sample : AllSampleReplies()) {
    for (ForcedCall demand : demands) {
      demand.dialect = sample.dialect;
      if (!demand.name.empty() || demand.dialect == CallDialect::kHarmony)
        demand.start = ReplyStart::kUndecided;
      const grammar::CompiledGrammar grammar = Compile(*SampleTools(), demand);
      for (int attempt = 0; attempt < 12; ++attempt) {
        const std::string text = RandomOutput(grammar, random);
        const Reading reading =
            ReadChunks({ReplyStart::kUndecided, demand.dialect, SampleTools()}, {text});
        SCOPED_TRACE(testing::Message() << text << "\n" << reading);
        const std::vector<CallPiece>& calls = reading.output.calls;
        ASSERT_TRUE(!calls.empty() && !reading.broken && reading.output.content.empty());
        ASSERT_TRUE(std::ranges::all_of(calls, FitsSchema));
        ASSERT_TRUE(calls.size() == 1 || (demand.parallel && demand.name.empty()));
        ASSERT_TRUE(demand.name.empty() || calls[0].name == demand.name);
      }
    }
  }
}

TEST(ForcedCallTest, OpenReasoningLeadsOnlyToTheForcedCall) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    const bool ends_it = EndsReasoningByACall(dialect);
    const grammar::CompiledGrammar grammar =
        Compile(*SampleTools(), {.dialect = dialect, .start = ReplyStart::kReasoning});
    EXPECT_TRUE(Allows(grammar, "Hm, <é>.\n</think>" + calls)) << calls;
    EXPECT_EQ(Allows(grammar, "Hm." + calls), ends_it) << calls;
    EXPECT_EQ(Allows(grammar, calls + "Hm.</think>" + calls), !ends_it) << calls;
    for (const std::string text : {"", "Hm.", "Hm.</think>"}) EXPECT_FALSE(Allows(grammar, text));
    EXPECT_FALSE(Allows(grammar, "</think>No.</think>" + calls)) << calls;
  }
}

TEST(ForcedCallTest, AStringKeepsToItsPatternAndLength) {
  const auto tools = *ToolSet::Create({{"f", R"({"required": ["p", "s", "u"], "properties": {
      "p": {"type": "string", "pattern": "^a{2}$"},
      "s": {"anyOf": [{"type": "string", "maxLength": 1}]},
      "u": {"type": "string", "pattern": "^b"}}})"}});
  std::mt19937 random(1);
  for (const CallDialect dialect : {CallDialect::kQwen3Coder, CallDialect::kGlm47}) {
    const grammar::CompiledGrammar grammar = Compile(*tools, {.dialect = dialect, .name = "f"});
    size_t longest = 0;
    for (int attempt = 0; attempt < 20; ++attempt) {
      const std::string text = RandomOutput(grammar, random);
      SCOPED_TRACE(text);
      const Reading reading =
          ReadChunks({.dialect = dialect, .tools = tools, .follows_grammar = true}, Bytes(text));
      const auto arguments = nlohmann::json::parse(reading.output.calls.at(0).arguments);
      EXPECT_EQ(arguments["p"].get<std::string>(), "aa");
      EXPECT_LE(arguments["s"].get<std::string>().size(), 1U);
      EXPECT_TRUE(arguments["u"].get<std::string>().starts_with('b'));
      longest = std::max(longest, arguments["u"].get<std::string>().size());
    }
    EXPECT_GT(longest, 2U);
  }
}

TEST(ForcedCallTest, ContentsThatAreNotDescribedMayBeAnything) {
  const auto tools =
      *ToolSet::Create({{"f", R"({"properties": {"a": {"type": "array", "maxItems": 9},
                                "o": {"type": ["object", "null"]}}})"},
                        {"g", "{}"}});
  const grammar::CompiledGrammar grammar = Compile(*tools, {});
  const auto allows = [&](const std::string& name, const std::string& arguments) {
    return Allows(grammar, "<tool_call>\n{\"name\": \"" + name + "\", \"arguments\": " + arguments +
                               "}\n</tool_call>");
  };
  EXPECT_TRUE(allows("f", R"({"a": [1, "b"], "o": {"c": 2}})"));
  EXPECT_TRUE(allows("g", R"({"a": 1})"));
  EXPECT_FALSE(allows("g", "[1]"));
}

std::string WithReplacement(std::string text, std::string_view old, std::string_view replacement) {
  return text.replace(text.find(old), old.size(), replacement);
}

std::shared_ptr<const ToolSet> SampleToolsWithStrict(size_t index) {
  std::vector<ToolSchema> tools = SampleTools()->tools();
  tools[index].strict = true;
  return *ToolSet::Create(std::move(tools));
}

TEST(StrictCallsTest, TextIsFreeAndOnlyAStrictToolIsHeldToItsSchema) {
  for (const auto& [dialect, calls] : kSampleReplies) {
    SCOPED_TRACE(calls);
    const std::string too_long = WithReplacement(calls, "12", "31");
    const grammar::CompiledGrammar grammar =
        Compile(StrictCallsTag(*SampleToolsWithStrict(0), {dialect}));
    std::vector<std::string> texts = {"a < b", "So:" + calls};
    // A list of calls ends its reply.
    if (!SyntaxOf(dialect).lists_objects())
      texts.insert(texts.end(), {"", "So:" + calls + "Done."});
    for (const std::string& text : texts) {
      EXPECT_TRUE(Allows(grammar, text)) << text;
    }
    EXPECT_FALSE(Allows(grammar, too_long));
    EXPECT_FALSE(Allows(grammar, WithReplacement(calls, "book", "cook")));
    EXPECT_TRUE(Allows(Compile(StrictCallsTag(*SampleToolsWithStrict(1), {dialect})), too_long));
    EXPECT_FALSE(Allows(
        Compile(StrictCallsTag(*SampleToolsWithStrict(0), {.dialect = dialect, .parallel = false})),
        calls));
  }
}

TEST(StrictCallsTest, NoCallThatTheParserReadsEscapesTheSchema) {
  const auto tools = SampleToolsWithStrict(0);
  for (const auto& [dialect, calls] : kSampleReplies) {
    const std::string wrong = WithReplacement(calls, "12", "31");
    const std::string bare = wrong.substr(wrong.find('>') + 1);
    for (const ReplyStart start : {ReplyStart::kUndecided, ReplyStart::kReasoning}) {
      const grammar::CompiledGrammar grammar =
          Compile(StrictCallsTag(*tools, {.dialect = dialect, .start = start}));
      EXPECT_TRUE(Allows(grammar, "<think>Hm.</think>So." + calls)) << calls;
      for (const std::string opening : {"", "<think>", "<think></think>", " <think>a</think>b"}) {
        for (const std::string& text : {opening + wrong, opening + bare}) {
          const auto read = ReadChunks({start, dialect, tools}, {text}).output.calls;
          EXPECT_TRUE(std::ranges::all_of(read, FitsSchema) || !Allows(grammar, text)) << text;
        }
      }
    }
  }
}

TEST(StrictCallsTest, ACallWithNoMarkerIsHeldToItsSchemaToo) {
  const auto tools = *ToolSet::Create({{"f", R"({"properties": {"a": {"const": 1}}})", true}});
  const auto grammar = Compile(StrictCallsTag(*tools, {.dialect = CallDialect::kLlama3}));
  for (const char* text : {R"({"name": "f", "parameters": {"a": 1}})", R"(Like {"a": 2}.)",
                           R"(So. <|python_tag|>{"name": "f", "parameters": {}})"}) {
    EXPECT_TRUE(Allows(grammar, text)) << text;
  }
  for (const char* text :
       {R"({"name": "f", "parameters": {"a": 2}})", R"( {"parameters": {"a": 2}, "name": "f"})",
        R"(So. <|python_tag|>{"name": "f", "parameters": {"a": 2}})"}) {
    EXPECT_FALSE(Allows(grammar, text)) << text;
  }
}

std::shared_ptr<const ToolSet> ToolWithGrammar(const std::string& syntax, const std::string& text) {
  return *ToolSet::Create({{"edit", R"({"properties": {"input": {"type": "string"}}})", true,
                            InputGrammar{syntax, text}},
                           {"now", ""}});
}

TEST(InputGrammarTest, EveryDialectSpellsTheTextsOfALarkGrammar) {
  const auto tools = ToolWithGrammar("lark", R"lark(
start: "say \"" line+ END
line: /[+-][^a-z<]{0,3}/ LF -> change
END: /\\\té*/
%import common.LF
)lark");
  const std::regex texts(R"(say "([+-][^a-z<]{0,12}\n)+\\\t(é)*)");
  std::mt19937 random(1);
  for (const SampleReply& sample : AllSampleReplies()) {
    const CallDialect dialect = sample.dialect;
    const ReplyStart start =
        dialect == CallDialect::kHarmony ? ReplyStart::kUndecided : ReplyStart::kContent;
    const auto grammar = Compile(*tools, {.dialect = dialect, .name = "edit", .start = start});
    for (int attempt = 0; attempt < 8; ++attempt) {
      const std::string text = RandomOutput(grammar, random);
      const Reading reading = ReadChunks(
          {.start = start, .dialect = dialect, .tools = tools, .follows_grammar = true}, {text});
      ASSERT_TRUE(reading.output.calls.size() == 1 && !reading.broken) << text;
      const std::string input =
          nlohmann::json::parse(reading.output.calls[0].arguments).at("input");
      EXPECT_TRUE(std::regex_match(input, texts)) << text;
    }
  }
}

TEST(InputGrammarTest, HoldsBesideOtherToolsAndFreeText) {
  const auto tools = ToolWithGrammar("regex", R"(a"\s*\\)");
  const auto grammar = Compile(StrictCallsTag(*tools, {}));
  const auto calling = [](const std::string& name, const std::string& arguments) {
    const WholeCall call = {name, arguments};
    return "So." + WriteCalls(CallDialect::kHermes, {&call, 1});
  };
  EXPECT_TRUE(Allows(grammar, calling("edit", R"({"input": "a\" \n\\"})")));
  EXPECT_TRUE(Allows(grammar, calling("now", "{}")));
  for (const char* arguments : {R"({"input": "a\"n\\"})", R"({"input": "a"\"})", "{}"}) {
    EXPECT_FALSE(Allows(grammar, calling("edit", arguments))) << arguments;
  }
}

TEST(InputGrammarTest, WhatCannotBeEnforcedIsRefusedWithTheToolsName) {
  for (const char* lark : {"start: missing", "start: /a/i", "start[max_tokens=3]: /a*/",
                           "root: \"a\"", R"(start: %json {"type": "string"})"}) {
    v1::Constraint constraint;
    constraint.set_structural_tag(*ForcedCallTag(*ToolWithGrammar("lark", lark), {}));
    const absl::Status refusal = grammar::GrammarSource(constraint).status();
    EXPECT_NE(Message(refusal).find("the grammar of \"edit\""), std::string::npos)
        << lark << refusal;
  }
}

TEST(HarmonyTagTest, AnAnswerOrACallFollowsTheReasoning) {
  const ForcedCall call = {.dialect = CallDialect::kHarmony, .start = ReplyStart::kUndecided};
  const std::string thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
  const std::string final = "<|channel|>final<|message|>";
  const grammar::CompiledGrammar opening = Compile(ReasoningTag(call, /*reads_calls=*/false));
  const grammar::CompiledGrammar forced = Compile(*SampleTools(), call);
  const grammar::CompiledGrammar strict = Compile(StrictCallsTag(*SampleToolsWithStrict(0), call));
  for (const std::string& before : {std::string(), thought}) {
    EXPECT_TRUE(Allows(opening, before + final));
    EXPECT_FALSE(Allows(opening, before));
    EXPECT_TRUE(Allows(strict, before + final + "a < b"));
    EXPECT_FALSE(Allows(forced, before + final + "a"));
    for (const char* header :
         {"<|channel|>commentary to=functions.book <|constrain|>json<|message|>",
          " to=functions.book<|channel|>commentary json<|message|>"}) {
      const std::string right = header + kSampleCalls[0].arguments;
      const std::string wrong = WithReplacement(right, "12", "31");
      EXPECT_TRUE(Allows(forced, before + right) && Allows(strict, before + right));
      EXPECT_FALSE(Allows(forced, before + wrong) || Allows(strict, before + wrong));
      EXPECT_FALSE(Allows(strict, before + final + "a<|end|>" + wrong));
    }
  }
}

TEST(ForcedCallTest, GemmasPropertiesAreSortedAndItsLateChecksHold) {
  const auto tools = *ToolSet::Create({{"f", R"({"properties": {"Z": {"type": "object"}, "a:b": {},
      "c": {"type": "array", "uniqueItems": true}}})"}});
  const grammar::CompiledGrammar grammar = Compile(*tools, {CallDialect::kGemma4});
  const auto allows = [&](const std::string& members) {
    return Allows(grammar, "<|tool_call>call:f{" + absl::StrReplaceAll(members, {{"`", "<|\"|>"}}) +
                               "}<tool_call|>");
  };
  EXPECT_TRUE(allows("`a:b`:null,c:[`\"`,{d:1}],Z:{any:`\n`}"));
  EXPECT_FALSE(allows("Z:{},c:[]"));
  EXPECT_FALSE(allows("c:[{d:`e`},{d:`e`}]"));
  EXPECT_FALSE(allows("c:[\"e\"]"));
}

TEST(ForcedCallTest, RepeatedItemsFailACallOfAToolThatIsNotStrict) {
  ToolSchema tool{"f", R"({"properties": {"a": {"type": "array", "uniqueItems": true}}})"};
  const grammar::CompiledGrammar grammar =
      Compile(**ToolSet::Create({tool}), {CallDialect::kGlm47});
  const auto allows = [&](const std::string& items) {
    return Allows(grammar, "<tool_call>f<arg_key>a</arg_key><arg_value>" + items +
                               "</arg_value></tool_call>");
  };
  EXPECT_TRUE(allows(R"([1, "1", [1], true])"));
  EXPECT_FALSE(allows("[1, 2, 1.0]"));

  tool.strict = true;
  v1::Constraint constraint;
  constraint.set_structural_tag(*ForcedCallTag(**ToolSet::Create({tool}), {}));
  EXPECT_NE(Message(grammar::GrammarSource(constraint).status()).find(R"(of "f": `uniqueItems`)"),
            std::string::npos);
}

TEST(ForcedCallTest, RefusesWhatCannotBeCalled) {
  EXPECT_EQ(Message(ForcedCallTag(*SampleTools(), {.name = "other"}).status()),
            "tool_choice: no tool is named \"other\"");
  EXPECT_EQ(Message(ForcedCallTag(**ToolSet::Create({}), {}).status()),
            "tool_choice: there are no tools to call");
  EXPECT_EQ(Message(ForcedCallTag(**ToolSet::Create({{"f", R"({"type": "array"})"}}), {}).status()),
            R"(tools[0]: parameters: type: expected "object", found "array")");
}

}  // namespace
}  // namespace conclave::text
