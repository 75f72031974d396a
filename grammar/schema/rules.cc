#include "grammar/schema/rules.h"

#include <algorithm>
#include <set>
#include <utility>

#include "grammar/schema/refusal.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

constexpr size_t kMaxRules = 100'000;

std::string Escaped(char32_t character) {
  const auto code = static_cast<uint32_t>(character);
  return code > 0xFFFF ? fmt::format("\\U{:08x}", code) : fmt::format("\\u{:04x}", code);
}

bool IsUsable(const Sequence& sequence, const std::vector<bool>& usable) {
  return std::ranges::all_of(sequence, [&](const Symbol& symbol) {
    return symbol.rule == Symbol::kNoRule || usable[symbol.rule];
  });
}

}  // namespace

Symbol Literal(std::string_view text) {
  std::string literal = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\' || static_cast<unsigned char>(byte) < ' ') {
      literal += Escaped(byte);
    } else {
      literal += byte;
    }
  }
  return {.text = literal + '"'};
}

Symbol OneOf(const Characters& characters) {
  std::string text = "[";
  for (const auto& [first, last] : characters) {
    text += first == last ? Escaped(first) : Escaped(first) + '-' + Escaped(last);
  }
  return {.text = text + ']'};
}

Symbol Rules::Declare() {
  OnXGrammarProgress();
  if (rules_.size() == kMaxRules) {
    RefuseSchema("it is too complex, and needs over {} rules", kMaxRules);
  }
  rules_.push_back({fmt::format("r{}", rules_.size())});
  return {static_cast<int>(rules_.size()) - 1};
}

void Rules::Define(const Symbol& rule, Alternatives alternatives) {
  std::set<Sequence> seen;
  std::erase_if(alternatives, [&](const Sequence& each) { return !seen.insert(each).second; });
  rules_[rule.rule].alternatives = std::move(alternatives);
}

Symbol Rules::Add(Alternatives alternatives) {
  if (alternatives.size() == 1 && alternatives[0].size() == 1 && alternatives[0][0].text.empty()) {
    return alternatives[0][0];
  }
  const auto [place, is_new] = known_.try_emplace(std::move(alternatives));
  if (is_new) Define(place->second = Declare(), place->first);
  return place->second;
}

Symbol Rules::Repeat(const Symbol& rule, int64_t min, int64_t max) {
  Alternatives alternatives(min == 0 && max >= 0 ? 1 : 0);
  if (min == 0 && max == kUnbounded) {
    const Symbol loop = Declare();
    Define(loop, {{}, {rule, loop}});
    return loop;
  }
  min = std::max<int64_t>(min, 1);
  if (max >= min) {
    const std::string upper = max == kUnbounded ? "" : std::to_string(max);
    alternatives.push_back({{rule.rule, fmt::format("{{{},{}}}", min, upper)}});
  }
  return Add(std::move(alternatives));
}

Symbol Rules::Checked(const Symbol& value, std::string_view check) {
  const Symbol rule = Declare();
  Define(rule, {{value}});
  rules_[rule.rule].attributes = fmt::format("[capture=\"{}\"]", check);
  return rule;
}

void Rules::Expect(const Symbol& rule, Sequence following) {
  rules_[rule.rule].following = std::move(following);
}

void Rules::ExpectAfterCounted(const Symbol& rule, Sequence following) {
  Expect(rule, std::move(following));
  // cmake/xgrammar.patch makes XGrammar look for this name.
  rules_[rule.rule].name = fmt::format("conclave_counted{}", rule.rule);
}

void Rules::FindUsable() {
  const size_t first = usable_.size();
  usable_.resize(rules_.size());
  const auto learn = [&](size_t rule) {
    OnXGrammarProgress();
    const auto is_usable = [&](const Sequence& each) { return IsUsable(each, usable_); };
    if (usable_[rule] || std::ranges::none_of(rules_[rule].alternatives, is_usable)) return false;
    usable_[rule] = true;
    return true;
  };
  // Chains of rules run in both directions.
  for (bool learnt = true; std::exchange(learnt, false);) {
    for (size_t rule = first; rule < rules_.size(); ++rule) learnt |= learn(rule);
    for (size_t rule = rules_.size(); rule-- > first;) learnt |= learn(rule);
  }
}

bool Rules::CanMatch(const Symbol& rule) {
  FindUsable();
  return usable_[rule.rule];
}

std::string Rules::Ebnf(const Symbol& root) {
  if (!CanMatch(root)) RefuseSchema("it allows nothing");
  std::vector<int> pending;
  std::set<int> seen;
  const auto spell = [&](const Sequence& sequence) {
    std::string text = sequence.empty() ? " \"\"" : "";
    for (const auto& [rule, suffix] : sequence) {
      text += ' ' + (rule == Symbol::kNoRule ? "" : rules_[rule].name) + suffix;
      if (rule != Symbol::kNoRule && seen.insert(rule).second) pending.push_back(rule);
    }
    return text;
  };
  std::string ebnf = "root ::=" + spell({root});
  while (!pending.empty()) {
    const Rule& rule = rules_[pending.back()];
    pending.pop_back();
    ebnf += '\n' + rule.name + rule.attributes;
    const char* separator = " ::=";
    for (const Sequence& sequence : rule.alternatives) {
      if (IsUsable(sequence, usable_)) ebnf += std::exchange(separator, " |") + spell(sequence);
    }
    if (!rule.following.empty()) ebnf += " (=" + spell(rule.following) + ')';
  }
  return ebnf;
}

}  // namespace conclave::grammar
