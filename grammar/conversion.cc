#include "grammar/conversion.h"

#include <string_view>
#include <variant>

#include <xgrammar/grammar.h>

#include "base/printable.h"
#include "base/status.h"
#include "conclave/v1/inference.pb.h"
#include "grammar/schema/rules.h"
#include "grammar/structural_tags.h"
#include "grammar/work_limit.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

using ConstraintKind = v1::Constraint::KindCase;

constexpr size_t kMaxSourceBytes = 4 << 20;

absl::StatusOr<std::string> EbnfOf(const v1::Constraint::Choices& choices) {
  if (choices.texts().empty()) return InvalidArgument("it has nothing to choose from");
  std::string ebnf;
  for (const std::string& text : choices.texts()) {
    ebnf += (ebnf.empty() ? "root ::= " : " | ") + Literal(text).text;
  }
  return ebnf;
}

// XGrammar's reader of these stops at a NUL.
absl::StatusOr<std::string> WithoutNul(const std::string& text) {
  if (text.find('\0') != std::string::npos) return InvalidArgument("it has a NUL; write \\u0000");
  return text;
}

absl::StatusOr<std::string> TextOf(const v1::Constraint& constraint) {
  switch (constraint.kind_case()) {
    case ConstraintKind::kJsonSchema:
      return PrepareSchema(constraint.json_schema());
    case ConstraintKind::kJsonObject:
      return PrepareSchema(R"({"type": "object"})");
    case ConstraintKind::kRegex:
      return WithoutNul(constraint.regex());
    case ConstraintKind::kChoice:
      return EbnfOf(constraint.choice());
    case ConstraintKind::kGrammar:
      return WithoutNul(constraint.grammar());
    default:
      return PrepareStructuralTag(constraint.structural_tag());
  }
}

xgrammar::Grammar Parse(ConstraintKind kind, const std::string& text) {
  using xgrammar::Grammar;
  if (kind == ConstraintKind::kRegex) return Grammar::FromRegex(text);
  if (kind != ConstraintKind::kStructuralTag) return Grammar::FromEBNF(text);
  const auto parsed = Grammar::FromStructuralTag(text);
  if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&parsed)) {
    std::visit([](const auto& each) { throw each; }, *error);
  }
  return std::get<Grammar>(parsed);
}

// Most of XGrammar's warnings say that it will ignore a part of the constraint.
bool IsHarmless(std::string_view warning) {
  return warning.find("Escape sequence") != std::string_view::npos;
}

}  // namespace

absl::StatusOr<std::string> Convert(const v1::Constraint& constraint,
                                    const Surroundings& surroundings) {
  ASSIGN_OR_RETURN(const std::string text, TextOf(constraint));
  std::string alternative;
  if (!surroundings.alternative.empty()) {
    ASSIGN_OR_RETURN(alternative, PrepareStructuralTag(surroundings.alternative));
  }
  std::string ignored;
  const WorkLimit limit{.processor_time = kLongestConversion,
                        .on_warning = [&](const std::string& warning) {
                          if (ignored.empty() && !IsHarmless(warning)) ignored = warning;
                        }};
  std::string source;
  RETURN_IF_ERROR(RunLimited(limit, [&] {
    using xgrammar::Grammar;
    Grammar grammar = Parse(constraint.kind_case(), text);
    if (!surroundings.opening.empty()) {
      grammar =
          Grammar::Concat({Parse(ConstraintKind::kStructuralTag, surroundings.opening), grammar});
    }
    if (!alternative.empty()) {
      grammar = Grammar::Union({grammar, Parse(ConstraintKind::kStructuralTag, alternative)});
    }
    source = grammar.SerializeJSON();
    if (source.size() <= kMaxSourceBytes) xgrammar::Rehearse(grammar);
  }));
  if (!ignored.empty()) {
    return InvalidArgument("a part of it cannot be enforced ({})", Printable(ignored));
  }
  if (source.size() > kMaxSourceBytes) {
    return InvalidArgument("it is too complex, and expands to over {}",
                           PrintableBytes(kMaxSourceBytes));
  }
  return source;
}

}  // namespace conclave::grammar
