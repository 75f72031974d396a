#include "grammar/token_rules.h"

#include <memory>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "conclave/v1/inference.pb.h"
#include "grammar/constraint.h"
#include "grammar/cursor.h"
#include "grammar/mask_bits.h"

namespace conclave::grammar {
namespace {

// A token goes by its index, as one digit.
const auto kRuleTokens = std::make_shared<const std::vector<std::string>>(
    std::vector<std::string>{"", "a", "b", "\n", "<t>", "</t>", "</", "t>", "So"});

std::vector<int32_t> Digits(std::string_view digits) {
  std::vector<int32_t> tokens;
  for (const char digit : digits) tokens.push_back(digit - '0');
  return tokens;
}

std::string AllowedIn(std::span<const uint32_t> mask) {
  std::string digits;
  for (int32_t token = 0; token < 32; ++token) {
    if (Allows(mask, token)) digits += static_cast<char>('0' + token);
  }
  return digits;
}

std::string AllowedAfter(const TokenRules& rules, std::string_view output) {
  GrammarCursor cursor({}, {.tokens = rules, .vocabulary = kRuleTokens});
  return cursor.Advance(Digits(output), {}).ok() ? AllowedIn(cursor.mask(0)) : "none";
}

constexpr std::string_view kEveryToken = "012345678";
const TokenRules kBudgetOfTwo = {
    .budget =
        TokenRules::Budget{.tokens = 2, .opening = "<t>", .ends = {"</t>"}, .closing = {8, 5}}};

TEST(TokenRulesTest, ABannedRunLosesItsLastToken) {
  const TokenRules rules = {.allowed = Digits("1238"), .banned_runs = {Digits("8"), Digits("112")}};
  EXPECT_EQ(AllowedAfter(rules, ""), "123");
  EXPECT_EQ(AllowedAfter(rules, "1"), "123");
  EXPECT_EQ(AllowedAfter(rules, "311"), "13");
  EXPECT_EQ(AllowedAfter({.allowed = {1}, .banned_runs = {Digits("11")}}, "1"), "none");
}

TEST(TokenRulesTest, ASpentBudgetForcesTheClosingAndThenNothing) {
  EXPECT_EQ(AllowedAfter(kBudgetOfTwo, "341"), kEveryToken);
  EXPECT_EQ(AllowedAfter(kBudgetOfTwo, "3412"), "8");
  EXPECT_EQ(AllowedAfter(kBudgetOfTwo, "34128"), "5");
  EXPECT_EQ(AllowedAfter(kBudgetOfTwo, "341285"), kEveryToken);
  TokenRules narrow = kBudgetOfTwo;
  narrow.allowed = Digits("14");
  EXPECT_EQ(AllowedAfter(narrow, "411"), "8");
}

TEST(TokenRulesTest, AnAnswerIsNeverCut) {
  // It did not reason, or closed its reasoning in time, with the marker's token or with others.
  for (const char* output : {"1411", "451111", "4671111"}) {
    EXPECT_EQ(AllowedAfter(kBudgetOfTwo, output), kEveryToken) << output;
  }
}

TEST(TokenRulesTest, ReasoningThatWasCutCannotBeginAgain) {
  TokenRules rules = kBudgetOfTwo;
  rules.budget->reopening = {4};
  EXPECT_EQ(AllowedAfter(rules, "41185"), "01235678");
  EXPECT_EQ(AllowedAfter(rules, "415"), kEveryToken);
}

TEST(TokenRulesTest, DraftsGetTheMasksThatTheirTokensWould) {
  GrammarCursor cursor({}, {.tokens = kBudgetOfTwo, .vocabulary = kRuleTokens});
  ASSERT_TRUE(cursor.Advance(Digits("4"), Digits("12811")).ok());
  ASSERT_EQ(cursor.allowed_drafts(), 3);
  EXPECT_EQ(AllowedIn(cursor.mask(2)), "8");
  EXPECT_EQ(AllowedIn(cursor.mask(3)), "5");
  ASSERT_TRUE(cursor.Advance(Digits("1"), {}).ok());
  EXPECT_EQ(AllowedIn(cursor.mask(0)), kEveryToken);
}

TEST(TokenRulesTest, AGrammarMayEndThoughItsEndTokenIsNotAllowed) {
  v1::Constraint constraint;
  constraint.set_regex("[ab]");
  GrammarCursor cursor(
      GrammarCompiler(*kRuleTokens).Compile(GrammarSource(constraint).value(), nullptr).value(),
      {.end_tokens = {0}, .stop_tokens = {0}, .tokens = {.allowed = Digits("23")}});
  ASSERT_TRUE(cursor.Advance({}, {}).ok());
  EXPECT_EQ(AllowedIn(cursor.mask(0)), "2");
  ASSERT_TRUE(cursor.Advance(Digits("2"), {}).ok());
  EXPECT_EQ(AllowedIn(cursor.mask(0)), "0");
}

}  // namespace
}  // namespace conclave::grammar
