// XGrammar's reader of Lark, and the grammar of a text as JSON spells it. The suffix keeps
// scripts/lint from reading the library.

#include <stdexcept>

#include "grammar/xgrammar/xgrammar_prelude.h"

#include <lark_converter.cc>

namespace xgrammar {
namespace {

constexpr int32_t kLastCodePoint = 0x10FFFF;

bool NeedsEscape(int32_t character) {
  return character < ' ' || character == '"' || character == '\\';
}

// In the way that json.dumps would, which is what models have seen.
std::string Escaped(int32_t character) {
  constexpr std::string_view kShort = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  constexpr std::string_view kDigits = "0123456789abcdef";
  const size_t place = kShort.find(static_cast<char>(character));
  if (place != std::string_view::npos) return {'\\', kLetters[place]};
  return {'\\', 'u', '0', '0', kDigits[character / 16], kDigits[character % 16]};
}

class JsonSpeller final : public GrammarMutator {
 private:
  using Ranges = std::vector<GrammarBuilder::CharacterClassElement>;

  int32_t VisitLookaheadAssertion(int32_t /*assertion*/) override { return -1; }

  int32_t VisitExpr(const GrammarExpr& expression) override {
    switch (expression.type) {
      case GrammarExprType::kByteString:
        return SpellText(expression);
      case GrammarExprType::kCharacterClass:
        return SpellClass(expression);
      case GrammarExprType::kCharacterClassStar:
        return SpellRun(expression);
      case GrammarExprType::kEmptyStr:
      case GrammarExprType::kRuleRef:
      case GrammarExprType::kRepeat:
      case GrammarExprType::kSequence:
      case GrammarExprType::kChoices:
        return GrammarMutator::VisitExpr(expression);
      default:
        throw std::invalid_argument(
            "case-insensitive patterns, substrings and special tokens are not supported");
    }
  }

  int32_t SpellText(const GrammarExpr& text) {
    std::string spelt;
    for (const int32_t byte : text) {
      const auto value = static_cast<uint8_t>(byte);
      NeedsEscape(value) ? spelt.append(Escaped(value)) : spelt.append(1, static_cast<char>(value));
    }
    return builder_->AddByteString(spelt);
  }

  int32_t SpellClass(const GrammarExpr& characters) {
    const bool is_negated = characters[0] != 0;
    const auto has = [&](int32_t character) {
      for (int at = 1; at < characters.size(); at += 2) {
        if (characters[at] <= character && character <= characters[at + 1]) return !is_negated;
      }
      return is_negated;
    };
    std::vector<int32_t> choices;
    for (int32_t character = 0; character <= '\\'; ++character) {
      if (NeedsEscape(character) && has(character)) {
        choices.push_back(builder_->AddByteString(Escaped(character)));
      }
    }
    Ranges bare;
    if (is_negated) bare = {{0, ' ' - 1}, {'"', '"'}, {'\\', '\\'}};
    const Ranges never_escaped = {{' ', '"' - 1}, {'"' + 1, '\\' - 1}, {'\\' + 1, kLastCodePoint}};
    for (int at = 1; at < characters.size(); at += 2) {
      for (const auto [lower, upper] : never_escaped) {
        const int32_t first = std::max(characters[at], lower);
        const int32_t last = std::min(characters[at + 1], upper);
        if (first <= last) bare.push_back({first, last});
      }
    }
    if (!bare.empty()) choices.push_back(builder_->AddCharacterClass(bare, is_negated));
    if (choices.empty()) throw std::invalid_argument("a class has no character");
    return builder_->AddChoices(choices);
  }

  int32_t SpellRun(const GrammarExpr& characters) {
    const int32_t rule = builder_->AddEmptyRuleWithHint(cur_rule_name_);
    const int32_t more = builder_->AddSequence({SpellClass(characters), builder_->AddRuleRef(rule)});
    builder_->UpdateRuleBody(rule, builder_->AddChoices({builder_->AddEmptyStr(), more}));
    return builder_->AddRuleRef(rule);
  }
};

}  // namespace

std::string EbnfOfText(const Grammar& grammar, bool in_json) {
  for (int32_t index = 0; index < grammar->NumRules(); ++index) {
    const Grammar::Impl::Rule& rule = grammar->GetRule(index);
    if (rule.is_lazy || rule.max_chars >= 0 || rule.max_tokens >= 0 || rule.temperature ||
        !rule.capture_name.empty() || grammar->GetSuffixStopInfo(index) != nullptr) {
      throw std::invalid_argument("the options of the rule " + rule.name + " are not supported");
    }
  }
  // What cannot be spelt is refused for every model alike.
  const Grammar spelt = JsonSpeller().Apply(grammar);
  return RootRuleRenamer::Apply(in_json ? spelt : grammar).ToString();
}

}  // namespace xgrammar
