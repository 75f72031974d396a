// Conclave's tables against those that XGrammar's parser makes, and its merged automata against
// RE2.

#include <random>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include <gtest/gtest.h>
#include <re2/re2.h>
#include <xgrammar/compiler.h>

#include "conclave/v1/inference.pb.h"
#include "grammar/constraint.h"
#include "grammar/cursor.h"
#include "grammar/tables/token_tree.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

constexpr int32_t kEndToken = 0;
const OutputRules kRules{.end_tokens = {kEndToken}, .stop_tokens = {kEndToken}};
// Ends a rule so that XGrammar's parser makes the tables.
const std::string kOrABudget = " | short\nshort[max_chars=1] ::= [x]+";

// All texts of one to `longest` letters.
std::vector<std::string> Texts(const std::vector<std::string>& letters, int longest) {
  if (longest == 0) return {};
  std::vector<std::string> texts = letters;
  for (const std::string& rest : Texts(letters, longest - 1)) {
    for (const std::string& letter : letters) texts.push_back(letter + rest);
  }
  return texts;
}

// Bytes are the tokens of their values. The others cross the ends of rules in every way.
std::vector<std::string> TableVocabulary() {
  std::vector<std::string> tokens(256);
  for (int byte = 1; byte < 256; ++byte) tokens[byte] = {static_cast<char>(byte)};
  const std::vector<std::string> more =
      Texts({"a", "b", "1", "\"", ",", ":", " ", "}", "]", "(", ")", "\\", "é", "</"}, 3);
  tokens.insert(tokens.end(), more.begin(), more.end());
  tokens.insert(tokens.end(), {"\n</parameter>", "a\n</parameter>\n<", std::string(20, 'a')});
  return tokens;
}

std::vector<int32_t> Allowed(const GrammarCursor& cursor, size_t vocabulary) {
  std::vector<int32_t> allowed;
  for (size_t token = 0; token < vocabulary; ++token) {
    if ((cursor.mask(0)[token / 32] >> token % 32 & 1) != 0) allowed.push_back(token);
  }
  return allowed;
}

class TablesTest : public testing::Test {
 protected:
  static xgrammar::Grammar Parsed(const std::string& source) {
    return std::get<xgrammar::Grammar>(xgrammar::Grammar::DeserializeJSON(source));
  }

  void ExpectTheParsersMasks(const v1::Constraint& constraint) {
    SCOPED_TRACE(constraint.DebugString().substr(0, 200));
    const std::string source = GrammarSource(constraint).value();
    const CompiledGrammar ours = compiler_.Compile(source, nullptr).value();
    // XGrammar's tables are wrong for a root that calls itself, so it is given another.
    const xgrammar::Grammar rerooted = xgrammar::Grammar::Concat({Parsed(source)});
    const CompiledGrammar reference{std::make_shared<xgrammar::CompiledGrammar>(
        xgrammar::CompileByParsing(SIZE_MAX, rerooted, tokens_).value())};
    for (int walk = 0; walk < 4; ++walk) ExpectEqualMasks(ours, reference);
  }

  void ExpectEqualMasks(const CompiledGrammar& ours, const CompiledGrammar& reference) {
    GrammarCursor our_cursor(ours, kRules);
    GrammarCursor reference_cursor(reference, kRules);
    std::vector<int32_t> last;
    std::string text;
    for (int count = 0; count < 120 && last != std::vector{kEndToken}; ++count) {
      const absl::Status status = reference_cursor.Advance(last, {});
      ASSERT_EQ(our_cursor.Advance(last, {}), status) << text;
      if (!status.ok()) return;
      const std::vector<int32_t> allowed = Allowed(reference_cursor, vocabulary_.size());
      ASSERT_EQ(Allowed(our_cursor, vocabulary_.size()), allowed) << text;
      last = {allowed[random_() % allowed.size()]};
      text += vocabulary_[last[0]];
    }
  }

  std::set<std::string> Offered(const std::string& rules, const std::string& after) const {
    v1::Constraint constraint;
    constraint.set_grammar(rules);
    GrammarCursor cursor(compiler_.Compile(GrammarSource(constraint).value(), nullptr).value(),
                         kRules);
    EXPECT_EQ(cursor.Advance(std::vector<int32_t>(after.begin(), after.end()), {}),
              absl::OkStatus());
    std::set<std::string> offered;
    for (const int32_t token : Allowed(cursor, vocabulary_.size())) {
      offered.insert(vocabulary_[token]);
    }
    return offered;
  }

  std::string RandomRegex(int depth) {
    if (depth == 0) return std::vector{"a", "b", "ab", "[ab]", "[bc]", "abc"}[random_() % 6];
    std::string group = "(";
    for (auto count = random_() % 4; count-- > 0;) {
      group += RandomRegex(depth - 1);
      group += RandomRegex(0) + '|';
    }
    group += RandomRegex(depth - 1);
    return group + std::vector{")", ")", ")?", ")*", ")+", "){1,2}"}[random_() % 6];
  }

  const std::vector<std::string> vocabulary_ = TableVocabulary();
  const GrammarCompiler compiler_{vocabulary_};
  const xgrammar::TokenizerInfo tokens_{vocabulary_, xgrammar::VocabType::RAW, std::nullopt,
                                        std::vector<int32_t>()};
  std::mt19937 random_{1};
};

TEST_F(TablesTest, SchemasGiveTheParsersMasks) {
  v1::Constraint constraint;
  for (const char* schema :
       {"{}", R"({"type": "object"})", R"({"maxLength": 5})",
        R"({"items": {"minLength": 35, "maxLength": 40}})",
        R"({"items": {"enum": ["a", "ab", "abé", 1, 11]}, "minItems": 130, "maxItems": 140})",
        R"({"properties": {"a": {"pattern": "^a+b?1"}, "ab": {"maximum": 11}, "b": {"$ref": "#"}},
            "additionalProperties": {"maxLength": 2}})"}) {
    constraint.set_json_schema(schema);
    ExpectTheParsersMasks(constraint);
  }
  constraint.set_structural_tag(R"({"format": {"type": "triggered_tags", "triggers": ["("],
      "tags": [{"begin": "(a", "end": "]", "content": {"type": "json_schema", "style": "qwen_xml",
        "json_schema": {"properties": {"a": {"maxLength": 9}}, "required": ["a"]}}}]}})");
  ExpectTheParsersMasks(constraint);
}

TEST_F(TablesTest, GrammarsGiveTheParsersMasks) {
  v1::Constraint constraint;
  for (const char* grammar : {R"-(root ::= sum ":"
            sum ::= sum "," term | term
            term ::= [ab1]+ | "(" sum ")")-",
                              R"-(root ::= "(" root ")" root | [a-z]*)-",
                              R"-(root ::= maybe maybe "," [^,]{2,5} "é"* maybe "}"
            maybe ::= "a" maybe "b" | "")-",
                              R"-(root ::= ([ab] | "1" " "?){129,135} "]" [^a]{130,} "a")-",
                              R"-(root ::= (short "]")+
            short[max_chars=3] ::= [ab]*)-"}) {
    constraint.set_grammar(grammar);
    ExpectTheParsersMasks(constraint);
  }
  std::string optional_parts;
  for (int part = 0; part < 1200; ++part) optional_parts += "(a" + std::to_string(part) + ")?";
  constraint.set_regex("b" + optional_parts + ":");
  ExpectTheParsersMasks(constraint);
}

TEST_F(TablesTest, ATokenMayCrossTheEndOfARootThatCallsItself) {
  for (const std::string& rules : {std::string(R"-(root ::= "(" root ")" | "a")-"),
                                   std::string(R"-(root ::= "(" root{1,200} ")" | "a")-"),
                                   R"-(root ::= "(" root ")" | "a")-" + kOrABudget}) {
    const std::set<std::string> offered = Offered(rules, "((");
    EXPECT_TRUE(offered.contains("a))")) << rules;
    EXPECT_FALSE(offered.contains("a),")) << rules;
  }
}

TEST_F(TablesTest, ATokenMayRunIntoARangeThatBeginsInAscii) {
  for (const std::string& more : {std::string(), kOrABudget}) {
    const std::set<std::string> offered =
        Offered(R"(root ::= ones [b-\u0100] ",")" + more + "\n" + R"(ones ::= "1" ones | "1")", "");
    EXPECT_TRUE(offered.contains("1b")) << more;
    EXPECT_FALSE(offered.contains("1a")) << more;
  }
}

TEST_F(TablesTest, MergedStatesMatchWhatTheRegexDoes) {
  const std::vector<std::string> texts = Texts({"a", "b", "c"}, 5);
  v1::Constraint constraint;
  for (int round = 0; round < 60; ++round) {
    const std::string regex = RandomRegex(1 + round % 2);
    constraint.set_regex(regex);
    // In a tag, XGrammar makes the automaton in another way.
    if (round % 3 == 0) {
      constraint.set_structural_tag(R"({"format": {"type": "regex", "pattern": ")" + regex +
                                    "\"}}");
    }
    const CompiledGrammar grammar =
        compiler_.Compile(GrammarSource(constraint).value(), nullptr).value();
    const RE2 reference(regex);
    for (const std::string& text : texts) {
      GrammarCursor cursor(grammar, kRules);
      const bool matches =
          cursor.Advance(std::vector<int32_t>(text.begin(), text.end()), {}).ok() &&
          (cursor.mask(0)[0] & 1) != 0;
      ASSERT_EQ(matches, RE2::FullMatch(text, reference)) << regex << " " << text;
    }
  }
}

TEST_F(TablesTest, ALongerEnumTakesMemoryInProportion) {
  const auto bytes = [&](int count) {
    v1::Constraint constraint;
    while (count-- > 0) constraint.mutable_choice()->add_texts("item " + std::to_string(count));
    return compiler_.Compile(GrammarSource(constraint).value(), nullptr).value().bytes;
  };
  EXPECT_LT(bytes(20'000), 5 * bytes(5'000));
}

TEST_F(TablesTest, CompilingStopsAtItsLimitOnMemory) {
  const TokenTree tree(tokens_.GetSortedDecodedVocab());
  const xgrammar::Grammar grammar = xgrammar::Grammar::FromRegex("[^x]{1,100}");
  const auto compile = [&](size_t limit) {
    return xgrammar::CompileWithin(limit, grammar, tokens_, tree);
  };
  const size_t needed = xgrammar::HeldBytes(compile(SIZE_MAX).value());
  EXPECT_TRUE(compile(needed).has_value());
  EXPECT_FALSE(compile(needed - 1).has_value());
  EXPECT_FALSE(compile(needed / 10).has_value());
}

}  // namespace
}  // namespace conclave::grammar
