#include "grammar/constraint.h"

#include <mutex>
#include <optional>
#include <string_view>
#include <variant>
#include <vector>

#include <xgrammar/compiler.h>
#include <xgrammar/grammar.h>

#include "base/printable.h"
#include "base/status.h"
#include "conclave/v1/inference.pb.h"
#include "grammar/child_process.h"
#include "grammar/recent_values.h"
#include "grammar/schema/rules.h"
#include "grammar/structural_tags.h"
#include "grammar/work_limit.h"
#include "grammar/xgrammar_hooks.h"

namespace conclave {
namespace {

using Kind = v1::Constraint::KindCase;

constexpr ChildLimits kConversionLimits{std::chrono::seconds(5), size_t{1} << 30};
constexpr size_t kMaxSourceBytes = 4 << 20;
constexpr size_t kCachedBytes = 16 << 20;

std::string_view NameOf(Kind kind) {
  switch (kind) {
    case Kind::kRegex:
      return "the regular expression";
    case Kind::kChoice:
      return "the choice";
    case Kind::kGrammar:
      return "the grammar";
    case Kind::kStructuralTag:
      return "the structural tag";
    default:
      return "the JSON schema";
  }
}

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
    case Kind::kJsonSchema:
      return PrepareSchema(constraint.json_schema());
    case Kind::kJsonObject:
      return PrepareSchema(R"({"type": "object"})");
    case Kind::kRegex:
      return WithoutNul(constraint.regex());
    case Kind::kChoice:
      return EbnfOf(constraint.choice());
    case Kind::kGrammar:
      return WithoutNul(constraint.grammar());
    default:
      return PrepareStructuralTag(constraint.structural_tag());
  }
}

xgrammar::Grammar Parse(Kind kind, const std::string& text) {
  using xgrammar::Grammar;
  if (kind == Kind::kRegex) return Grammar::FromRegex(text);
  if (kind != Kind::kStructuralTag) return Grammar::FromEBNF(text);
  const auto parsed = Grammar::FromStructuralTag(text);
  if (const auto* error = std::get_if<xgrammar::StructuralTagError>(&parsed)) {
    std::visit([](const auto& each) { throw each; }, *error);
  }
  return std::get<Grammar>(parsed);
}

// Does all of a worker's compiling that needs no vocabulary, so that it fails here if anywhere.
// That also refuses a grammar that names tokens by their ids.
void Rehearse(const xgrammar::Grammar& grammar) {
  xgrammar::CompileAlone(grammar, xgrammar::TokenizerInfo(std::vector<std::string>()));
}

// Most of XGrammar's warnings say that it will ignore a part of the constraint.
bool IsHarmless(std::string_view warning) {
  return warning.find("Escape sequence") != std::string_view::npos;
}

absl::StatusOr<std::string> Convert(const v1::Constraint& constraint,
                                    const Surroundings& surroundings) {
  ASSIGN_OR_RETURN(const std::string text, TextOf(constraint));
  std::string alternative;
  if (!surroundings.alternative.empty()) {
    ASSIGN_OR_RETURN(alternative, PrepareStructuralTag(surroundings.alternative));
  }
  std::string ignored;
  const WorkLimit limit{.processor_time = kConversionLimits.processor_time,
                        .on_warning = [&](const std::string& warning) {
                          if (ignored.empty() && !IsHarmless(warning)) ignored = warning;
                        }};
  std::string source;
  RETURN_IF_ERROR(RunLimited(limit, [&] {
    using xgrammar::Grammar;
    Grammar grammar = Parse(constraint.kind_case(), text);
    if (!surroundings.opening.empty()) {
      grammar = Grammar::Concat({Parse(Kind::kStructuralTag, surroundings.opening), grammar});
    }
    if (!alternative.empty()) {
      grammar = Grammar::Union({grammar, Parse(Kind::kStructuralTag, alternative)});
    }
    source = grammar.SerializeJSON();
    if (source.size() <= kMaxSourceBytes) Rehearse(grammar);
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

// XGrammar's converters take unbounded time, memory and stack on some small inputs.
absl::StatusOr<std::string> ConvertInChild(const v1::Constraint& constraint,
                                           const Surroundings& surroundings) {
  absl::StatusOr<std::string> source =
      RunInChildProcess(kConversionLimits, [&] { return Convert(constraint, surroundings); });
  if (!absl::IsAborted(source.status())) return source;
  return InvalidArgument("it is too complex to convert within {} s and {}",
                         kConversionLimits.processor_time.count(),
                         PrintableBytes(kConversionLimits.added_memory_bytes));
}

}  // namespace

absl::StatusOr<std::string> GrammarSource(const v1::Constraint& constraint,
                                          const Surroundings& surroundings) {
  const auto& [opening, alternative] = surroundings;
  if (constraint.kind_case() == Kind::KIND_NOT_SET)
    return InvalidArgument("the constraint is empty");
  std::string name(NameOf(constraint.kind_case()));
  if (!alternative.empty()) name += " or its alternative";
  // The message's own tag and length take four bytes.
  if (constraint.ByteSizeLong() > kMaxConstraintBytes + 4 ||
      alternative.size() > kMaxConstraintBytes) {
    return InvalidArgument("{} is larger than {}", name, PrintableBytes(kMaxConstraintBytes));
  }

  std::string key =
      fmt::format("{} {} {}{}", opening.size(), alternative.size(), opening, alternative);
  key += constraint.SerializeAsString();
  static std::mutex mutex;
  static auto& recent = *new RecentValues<std::string>(kCachedBytes);
  if (const std::lock_guard lock(mutex); std::optional<std::string> known = recent.Find(key)) {
    return *std::move(known);
  }
  absl::StatusOr<std::string> source = ConvertInChild(constraint, surroundings);
  RETURN_IF_ERROR(WithContext(source.status(), fmt::format("{} cannot be used", name)));
  const std::lock_guard lock(mutex);
  recent.Add(std::move(key), *source, source->size());
  return source;
}

}  // namespace conclave
