// Constraints, masks and their scheduling, on a vocabulary in which each byte is its own token.

#include <algorithm>
#include <latch>
#include <semaphore>
#include <string>
#include <string_view>
#include <vector>

#include <gtest/gtest.h>

#include "grammar/constraint.h"
#include "grammar/cursor.h"
#include "grammar/recent_values.h"
#include "grammar/structural_tags.h"
#include "grammar/work_limit.h"
#include "grammar/xgrammar/xgrammar_hooks.h"
#include "tests/status_expectations.h"
#include "text/parsers/forced_call.h"
#include "worker/guidance/grammar_service.h"
#include "worker/scheduler/scheduler.h"

namespace conclave::grammar {
namespace {

using std::chrono::seconds;
using Tokens = std::vector<int32_t>;

// It shows as '$'. No grammar can spell it, nor the bytes 0 and '~'.
constexpr int32_t kEnd = 256;

std::vector<std::string> Vocabulary() {
  std::vector<std::string> tokens(kEnd + 1);
  for (int byte = 1; byte < kEnd; ++byte) tokens[byte] = std::string(1, static_cast<char>(byte));
  tokens['~'].clear();
  return tokens;
}

Tokens TokensOf(std::string_view text) {
  Tokens tokens;
  for (const unsigned char byte : text) tokens.push_back(byte == '$' ? kEnd : byte);
  return tokens;
}

// "anything" is every token but the end.
std::string Allowed(std::span<const uint32_t> mask) {
  if (mask.empty()) return "no mask";
  std::string text;
  for (int token = 0; token <= kEnd; ++token) {
    if ((mask[token / 32] >> token % 32 & 1) != 0) text += token == kEnd ? '$' : token;
  }
  return text.size() == kEnd && !text.ends_with('$') ? "anything" : text;
}

#define DEFINE_CONSTRAINT(Name, field)           \
  v1::Constraint Name(const std::string& text) { \
    v1::Constraint constraint;                   \
    constraint.set_##field(text);                \
    return constraint;                           \
  }
DEFINE_CONSTRAINT(Schema, json_schema)
DEFINE_CONSTRAINT(Regex, regex)
DEFINE_CONSTRAINT(Ebnf, grammar)
DEFINE_CONSTRAINT(Tag, structural_tag)

std::string Repeated(std::string_view text, int count) {
  std::string repeated;
  while (count-- > 0) repeated += text;
  return repeated;
}

CompiledGrammar Compiled(const v1::Constraint& constraint, const Surroundings& reasoning = {}) {
  const std::string source = GrammarSource(constraint, reasoning).value();
  return GrammarCompiler(Vocabulary()).Compile(source, nullptr).value();
}

const OutputRules kPlainRules{.end_tokens = {kEnd}, .stop_tokens = {kEnd}};

bool Matches(const v1::Constraint& constraint, const std::string& text,
             const Surroundings& reasoning = {}) {
  GrammarCursor cursor(Compiled(constraint, reasoning), kPlainRules);
  const auto length = static_cast<int>(text.size());
  return cursor.Advance({}, TokensOf(text)).ok() && cursor.allowed_drafts() == length &&
         Allowed(cursor.mask(length)).ends_with('$');
}

std::string AllowedAfter(const std::string& regex, std::string_view text, OutputRules rules) {
  GrammarCursor cursor(Compiled(Regex(regex)), std::move(rules));
  const absl::Status status = cursor.Advance(TokensOf(text), {});
  return status.ok() ? Allowed(cursor.mask(0)) : std::string(Message(status));
}

TEST(ConstraintTest, WhitespaceInJsonIsBounded) {
  v1::Constraint any_object;
  any_object.set_json_object(true);
  const v1::Constraint tagged = Tag(R"({"type": "structural_tag", "format": {"type": "json_schema",
      "json_schema": {"additionalProperties": true}, "max_whitespace_cnt": 9999}})");
  const std::string longest(kMaxWhitespace, ' ');
  for (const v1::Constraint& constraint : {any_object, Schema("{}"), tagged}) {
    for (const size_t place : {1, 4, 5, 6, 7, 8, 9, 10, 11}) {
      const auto spaced = [&](const std::string& gap) {
        return std::string(R"({"a":[1,{}]})").insert(place, gap);
      };
      EXPECT_TRUE(Matches(constraint, spaced(longest))) << place;
      EXPECT_FALSE(Matches(constraint, spaced(longest + "\n"))) << place;
    }
    EXPECT_FALSE(Matches(constraint, "{} "));
  }
  EXPECT_FALSE(Matches(any_object, "[]"));
}

TEST(ConstraintTest, ContentsThatAreNotDescribedAreFree) {
  const v1::Constraint schema =
      Schema(R"({"properties": {"not": {"type": "array"}, "if": {"type": ["object", "null"]}}})");
  EXPECT_TRUE(Matches(schema, R"({"not": [1, "a"], "if": {"b": 2}})"));
  EXPECT_FALSE(Matches(schema, R"({"other": 1})"));
}

TEST(ConstraintTest, AnEscapeIsOneCharacterOfAStringsLength) {
  for (const auto& [min, max] : {std::pair(1, 2), {0, 33}, {32, 34}, {40, 300}}) {
    const v1::Constraint schema =
        Schema(fmt::format(R"({{"minLength": {}, "maxLength": {}}})", min, max));
    for (const char* character : {"é", "\\n", "\\\"", "\\u00e9", "\\ud83d\\ude42"}) {
      for (const int length : {std::max(min - 1, 0), min, max, max + 1}) {
        EXPECT_EQ(Matches(schema, '"' + Repeated(character, length) + '"'),
                  length >= min && length <= max)
            << length << " of " << character;
      }
    }
    for (const char* wrong : {"\t", "\x1f", "\\x", "\\ud83d"}) {
      EXPECT_FALSE(Matches(schema, '"' + Repeated("a", min) + wrong + '"')) << wrong;
    }
  }
}

TEST(ConstraintTest, ALengthThatIsTooCostlyToMaskIsCheckedAtTheStringsEnd) {
  const CompiledGrammar grammar = Compiled(Schema(R"({"pattern": "^a+b?$", "maxLength": 500})"));
  const auto advance = [&](int length) {
    return GrammarCursor(grammar, kPlainRules)
        .Advance(TokensOf('"' + Repeated("a", length) + '"'), {});
  };
  EXPECT_TRUE(IsOk(advance(500)));
  EXPECT_TRUE(FailsWith(advance(501), "longer than its `maxLength`"));

  GrammarCursor drafting(grammar, kPlainRules);
  EXPECT_TRUE(IsOk(drafting.Advance(TokensOf('"' + Repeated("a", 500)), TokensOf("a\"$"))));
  EXPECT_EQ(drafting.allowed_drafts(), 1);
}

TEST(ConstraintTest, APatternIsAnchoredOnlyWhereItSays) {
  struct Case {
    std::string pattern;  // as in JSON
    std::vector<std::string> fitting;
    std::vector<std::string> others;
  };
  const Case cases[] = {{"^https://", {"https://", "https://é.org"}, {" https://", "https://\""}},
                        {"b", {"b", "abc"}, {"", "ac", "b\t"}},
                        {"é", {"aéc"}, {"e", "é\"", "é\\", "\té"}},
                        {"^a|b$|^c$", {"ax", "xb", "c"}, {"xa", "bx", "cx"}},
                        {"^(a|b)c", {"acx", "bc"}, {"a", "xbc"}},
                        {R"([|^$]x\\^)", {"a|x^b"}, {"x^"}},
                        {"^$|^a$", {"", "a"}, {"b"}},
                        {"^$", {""}, {"a"}},
                        {"", {"", "a"}, {}}};
  for (const auto& [pattern, fitting, others] : cases) {
    const v1::Constraint schema = Schema(R"({"type": "string", "pattern": ")" + pattern + "\"}");
    const auto fits = [&](const std::string& text) { return Matches(schema, '"' + text + '"'); };
    for (const std::string& text : fitting) EXPECT_TRUE(fits(text)) << pattern << " " << text;
    for (const std::string& text : others) EXPECT_FALSE(fits(text)) << pattern << " " << text;
  }
  const v1::Constraint inner_anchors = Tag(R"-({"type": "structural_tag", "format": {
      "type": "json_schema", "json_schema": {"type": "string", "pattern": "(^a$)"}}})-");
  EXPECT_TRUE(Matches(inner_anchors, R"("a")"));
  EXPECT_FALSE(Matches(inner_anchors, R"("ab")"));
}

TEST(ConstraintTest, TakesPydanticsUrlAndDecimal) {
  const v1::Constraint url =
      Schema(R"({"type": "string", "format": "uri", "minLength": 1, "maxLength": 2083})");
  EXPECT_TRUE(Matches(url, R"("https://a.org/b")"));
  EXPECT_FALSE(Matches(url, R"("a b")"));
  const v1::Constraint decimal = Schema(R"({"anyOf": [{"type": "number"},
      {"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"}]})");
  EXPECT_TRUE(Matches(decimal, "1.5"));
  EXPECT_FALSE(Matches(decimal, R"("+")"));
}

TEST(ConstraintTest, ChoicesAreTakenLiterally) {
  const std::vector<std::string> texts = {"", "a\" | \"b", "\\n\n1", "são 🙂", "[a-z]*"};
  v1::Constraint constraint;
  for (const std::string& text : texts) constraint.mutable_choice()->add_texts(text);
  for (const std::string& text : texts) EXPECT_TRUE(Matches(constraint, text)) << text;
  for (const char* text : {"a", "b", "são"}) EXPECT_FALSE(Matches(constraint, text)) << text;
}

TEST(ConstraintTest, AConstantThatTwoMembersOfAOneOfAllowIsLeftOut) {
  const v1::Constraint schema = Schema(R"({"oneOf": [{"const": 1}, {"const": "a"}, {"const": 1.0},
      {"const": 2}, {"const": "b"}, {"enum": ["b", null]}]})");
  for (const char* text : {"2", R"("a")", "null"}) EXPECT_TRUE(Matches(schema, text)) << text;
  for (const char* text : {"1", R"("b")"}) EXPECT_FALSE(Matches(schema, text)) << text;
}

TEST(ConstraintTest, LeavesRoomForReasoningOnlyIfAsked) {
  const Surroundings reasoning{
      text::ReasoningTag({.start = text::ReplyStart::kUndecided}, /*reads_calls=*/false)};
  EXPECT_TRUE(Matches(Regex("ab"), "<think>so <b></think>\n\nab", reasoning));
  EXPECT_TRUE(Matches(Regex("ab"), "ab", reasoning));
  EXPECT_FALSE(Matches(Regex("ab"), "<think>ab", reasoning));
  EXPECT_FALSE(Matches(Regex("ab"), "<think></think>x</think>ab", reasoning));
  EXPECT_FALSE(Matches(Regex("ab"), "<think></think>ab"));
}

TEST(ConstraintTest, TakesTheOlderFormOfAStructuralTag) {
  const v1::Constraint tag = Tag(R"({"triggers": ["<f"],
      "structures": [{"begin": "<f=a>", "schema": {"type": "boolean"}, "end": "</f>"}]})");
  EXPECT_TRUE(Matches(tag, "so <f=a>true</f> then"));
  EXPECT_FALSE(Matches(tag, "so <f=a>1</f> then"));
}

// It has two to the power of `count` cases.
std::string ManyChoices(int count) {
  std::string members = "{}";
  while (count-- > 0) {
    members += fmt::format(R"(, {{"anyOf": [{{"required": ["a{0}"]}}, {{"required": ["b{0}"]}}]}})",
                           count);
  }
  return R"({"allOf": [)" + members + "]}";
}

TEST(ConstraintTest, SaysWhatIsWrong) {
  v1::Constraint no_choices;
  no_choices.mutable_choice();
  const std::pair<v1::Constraint, std::string_view> cases[] = {
      {{}, "is empty"},
      {no_choices, "nothing to choose"},
      {Schema("{"), "the JSON schema cannot be used"},
      {Schema(R"({"type": "colour"})"), "colour"},
      {Schema(R"({"$ref": "#/$defs/lost"})"), "lost"},
      {Schema(R"({"$ref": "elsewhere.json"})"), "cannot be enforced"},
      {Schema(R"({"items": {"uniqueItems": true}})"), "`uniqueItems` can be enforced only"},
      {Schema(R"({"type": "number", "multipleOf": 0.1})"), "`multipleOf` of 0.1"},
      {Schema(R"({"anyOf": [{"type": "string", "pattern": "(?<=a)a"}]})"), "lookbehind"},
      {Schema(R"({"pattern": "(a)\\1"})"), "the escape \\1"},
      {Schema(R"({"oneOf": [{"type": "null"}, {"const": null}]})"),
       "`oneOf` whose members overlap"},
      {Schema(R"({"required": ["a"], "properties": {"a": {"$ref": "#"}}})"), "never ends"},
      {Schema(R"({"properties": {"a": {"not": {"uniqueItems": true}}}})"), "has `uniqueItems`"},
      {Schema(R"({"format": "time", "pattern": "^..:..$"})"), "`format` time and the `pattern`"},
      {Schema(R"({"pattern": "\\p{Han}"})"), "no general category"},
      {Schema(R"({"minimum": 1e50})"), "`minimum` or `maximum` of over 40 digits"},
      {Tag(R"({"format": {"type": "json_schema", "style": "glm_xml",
          "json_schema": {"minProperties": 2}}})"),
       "`minProperties` of 2"},
      {Schema(R"({"contains": {}, "maxContains": 2})"), "`maxContains`"},
      {Schema(R"({"$dynamicRef": "#a"})"), "`$dynamicRef`"},
      {Schema(R"({"minLength": "2"})"), "`minLength` must be a number"},
      {Schema(ManyChoices(30)), "too many cases"},
      {Tag(R"({"format": {"type": "json_schema", "json_schema": {"uniqueItems": true,
          "type": "array"}}})"),
       "`uniqueItems`"},
      {Schema(Repeated("[", 200) + Repeated("]", 200)), "128"},
      {Regex("(a"), "the regular expression cannot be used"},
      {Regex(std::string("a\0b", 3)), "NUL"},
      {Regex(std::string(kMaxConstraintBytes + 1, 'a')), "larger than 256"},
      {Ebnf("root ::= missing"), "missing"},
      {Ebnf("root ::= " + Repeated("(", 100'000)), "the grammar cannot be used"},
      {Tag(R"({"format": {"type": "poem"}})"), "poem"},
      {Tag(R"({"structures": [{}]})"), "needs `begin`"}};
  for (const auto& [constraint, words] : cases) {
    const absl::Status status = GrammarSource(constraint).status();
    EXPECT_TRUE(FailsWith(status, words));
    EXPECT_TRUE(absl::IsInvalidArgument(status)) << status;
  }
}

void Recurse(int depth) {
  OnXGrammarProgress();
  if (depth > 0) Recurse(depth - 1);
}

TEST(WorkLimitTest, StopsWorkThatIsTooLongTooDeepOrAbandoned) {
  const auto run_on = [] {
    while (true) OnXGrammarProgress();
  };
  EXPECT_TRUE(FailsWith(RunLimited({seconds(0)}, run_on), "too complex"));
  EXPECT_TRUE(FailsWith(RunLimited({seconds(99)}, [] { Recurse(1 << 30); }), "nested too deeply"));

  const std::string source = GrammarSource(Regex("[^a]{1,99}[^b]{1,99}")).value();
  EXPECT_TRUE(absl::IsCancelled(
      GrammarCompiler(Vocabulary()).Compile(source, [] { return true; }).status()));
}

TEST(RecentValuesTest, ForgetsTheLeastRecentlyUsed) {
  RecentValues<int> values(10);
  values.Add("a", 1, 4);
  values.Add("b", 2, 4);
  EXPECT_EQ(values.Find("a"), 1);
  values.Add("c", 3, 4);
  EXPECT_EQ(values.Find("b"), std::nullopt);
  EXPECT_EQ(values.Find("a"), 1);
  values.Add("d", 4, 10);
  EXPECT_EQ(values.Find("d"), std::nullopt);
}

TEST(CursorTest, AnOutputEndsEarlyOnlyIfItCannotGoOn) {
  EXPECT_EQ(AllowedAfter("a[bc]?", "", kPlainRules), "a");
  EXPECT_EQ(AllowedAfter("a[bc]?", "a", kPlainRules), "bc$");
  const OutputRules ignoring_eos{.end_tokens = {kEnd}};
  EXPECT_EQ(AllowedAfter("a[bc]?", "a", ignoring_eos), "bc");
  EXPECT_EQ(AllowedAfter("a[bc]?", "ab", ignoring_eos), "$");
  const OutputRules at_least_two{.end_tokens = {kEnd}, .stop_tokens = {'c', kEnd}, .min_tokens = 2};
  EXPECT_EQ(AllowedAfter("[a-c]+", "a", at_least_two), "ab");
  EXPECT_EQ(AllowedAfter("[a-c]+", "aa", at_least_two), "abc$");
  EXPECT_EQ(AllowedAfter("a", "a", at_least_two), "$");
  EXPECT_EQ(AllowedAfter("a~", "a", kPlainRules), "it allows no token after 1 tokens");
}

TEST(CursorTest, DraftsGetMasksAcrossTheGrammarsStartAndLeaveNoTrace) {
  GrammarCursor cursor(Compiled(Regex("ab(c|d~)")),
                       {.begins_after = TokensOf("..!"), .end_tokens = {kEnd}});
  const auto masks = [&](std::string_view tokens, std::string_view drafts) {
    EXPECT_TRUE(IsOk(cursor.Advance(TokensOf(tokens), TokensOf(drafts))));
    std::string all = Allowed(cursor.mask(0));
    for (int index = 1; index <= cursor.allowed_drafts(); ++index) {
      all += " " + Allowed(cursor.mask(index));
    }
    return all;
  };
  EXPECT_EQ(masks("!x..", ".!abc$a"), "anything anything a b cd $");
  EXPECT_EQ(masks("", "$"), "anything");
  EXPECT_EQ(masks("", "x!"), "anything anything anything");
  EXPECT_EQ(masks("!", "axc"), "a b");
  EXPECT_EQ(masks("a", "bd"), "b cd");
}

// Keeps all four threads of a queue of masks busy.
class Blockade {
 public:
  explicit Blockade(TaskQueue& queue) {
    for (int thread = 0; thread < 4; ++thread) {
      queue.Post(0, [latches = latches_] {
        latches->held.count_down();
        latches->lifted.wait();
      });
    }
    latches_->held.wait();
  }
  void Lift() { latches_->lifted.count_down(); }

 private:
  struct Latches {
    std::latch held{4};
    std::latch lifted{1};
  };
  const std::shared_ptr<Latches> latches_ = std::make_shared<Latches>();
};

class GuidedSchedulerTest : public testing::Test {
 protected:
  static control::Submit Request(int id, const std::string& regex, std::string_view resumed = "") {
    control::Submit submit;
    submit.mutable_id()->set_request(id);
    for (const int32_t token : TokensOf(fmt::format("?{}", resumed))) submit.add_tokens(token);
    submit.set_prompt_length(1);
    control::Decoding& decoding = *submit.mutable_decoding();
    decoding.set_max_tokens(20);
    decoding.set_repetition_penalty(1);
    if (regex.empty()) return submit;
    decoding.mutable_grammar()->set_source(GrammarSource(Regex(regex)).value());
    decoding.mutable_grammar()->add_end_tokens(kEnd);
    return submit;
  }

  // What each draw of the next step allows.
  std::string Plan() {
    std::string all;
    const worker::StepPlan& plan = scheduler_.Plan();
    const auto is_masked = [](const auto& each) { return each.first_mask != kernels::kNoIndex; };
    size_t masks = 0;
    for (const auto& each : plan.sequences) masks += is_masked(each) ? each.draw_count : 0;
    for (const kernels::PlannedSequence& each : plan.sequences) {
      for (int draw = 0; draw < each.draw_count; ++draw) {
        std::span<const uint32_t> mask;
        if (is_masked(each)) {
          const size_t words = plan.masks.size() / masks;
          mask = std::span(plan.masks).subspan((each.first_mask + draw) * words, words);
        }
        all += Allowed(mask) + ";";
      }
    }
    return all;
  }

  // As a worker does, it sleeps until it is woken.
  std::string AwaitPlan() {
    std::string plan;
    while ((plan = Plan()).empty() && woken_.try_acquire_for(seconds(60))) {
    }
    return plan;
  }

  std::counting_semaphore<> woken_{0};
  const std::function<void()> wake_ = [this] { woken_.release(); };
  worker::GrammarService service_{Vocabulary(), wake_};
  worker::Scheduler scheduler_{
      worker::CacheManager({.block_tokens = 2, .pools = {{.pages = 32}}}, true),
      {.max_sequences = 4, .max_step_tokens = 16}};
};

TEST_F(GuidedSchedulerTest, AResumedOutputGoesOnAndMovesOnlyAtACommit) {
  const control::Submit submit = Request(1, "abc[de]f", "ab");
  scheduler_.Add(submit, service_.GuideFor(submit));
  EXPECT_EQ(AwaitPlan(), "c;");
  EXPECT_EQ(Plan(), "c;");
  scheduler_.Commit({.sampled_tokens = {'c'}}, {TokensOf("dxx")});
  EXPECT_EQ(AwaitPlan(), "de;f;");
  scheduler_.Commit({.sampled_tokens = TokensOf("ef")}, {TokensOf("f$x")});
  EXPECT_EQ(AwaitPlan(), "f;$;");
  scheduler_.Commit({.sampled_tokens = TokensOf("f$")});
  EXPECT_EQ(scheduler_.TakeReport()->progress(2).finish_reason(), v1::FINISH_REASON_STOP);
}

TEST_F(GuidedSchedulerTest, OthersRunWhileAGuideIsBusy) {
  worker::MaskQueues queues;
  const control::Submit submit = Request(1, "ab");
  const auto guide = std::make_shared<worker::Guide>(submit, queues, wake_);
  scheduler_.Add(submit, guide);
  scheduler_.Add(Request(2, ""));
  EXPECT_EQ(Plan(), "no mask;");
  scheduler_.Abort(Request(2, "").id());
  guide->Start(worker::SharedGrammar{Compiled(Regex("ab"))});
  EXPECT_EQ(AwaitPlan(), "a;");

  Blockade blockade(queues.ordinary);
  scheduler_.Commit({.sampled_tokens = {'a'}});
  scheduler_.Add(Request(3, ""));
  scheduler_.AwaitGuides();
  EXPECT_EQ(Plan(), "no mask;");
  scheduler_.Commit({.sampled_tokens = {'z'}});
  EXPECT_EQ(scheduler_.TakeReport()->progress(1).id().request(), 3);
  scheduler_.Abort(Request(3, "").id());
  blockade.Lift();
  EXPECT_EQ(AwaitPlan(), "b;");
}

TEST_F(GuidedSchedulerTest, OnlyCostlyMasksWaitForCostlyMasks) {
  worker::MaskQueues queues;
  Blockade blockade(queues.costly);
  for (const char* regex : {"c", "d"}) {
    const control::Submit submit = Request(*regex, regex);
    const auto guide = std::make_shared<worker::Guide>(submit, queues, wake_);
    scheduler_.Add(submit, guide);
    const worker::SharedGrammar grammar{Compiled(Regex(regex))};
    *grammar.is_costly = *regex == 'c';
    guide->Start(grammar);
  }
  EXPECT_EQ(AwaitPlan(), "d;");
  scheduler_.Abort(Request('d', "").id());
  EXPECT_EQ(Plan(), "");
  blockade.Lift();
  EXPECT_EQ(AwaitPlan(), "c;");
}

TEST_F(GuidedSchedulerTest, ADeadEndIsTheClientsErrorAndFreesTheCache) {
  const control::Submit submit = Request(1, "a~");
  scheduler_.Add(submit, service_.GuideFor(submit));
  EXPECT_EQ(AwaitPlan(), "a;");
  scheduler_.Commit({.sampled_tokens = {'a'}});
  control::StepReport report = *scheduler_.TakeReport();
  while (report.load().running() > 0 && woken_.try_acquire_for(seconds(60))) {
    if (const auto taken = scheduler_.TakeReport()) report = *taken;
  }
  EXPECT_TRUE(report.progress().rbegin()->invalid_request());
  EXPECT_EQ(report.load().cache_usage(), 0);
}

}  // namespace
}  // namespace conclave::grammar
