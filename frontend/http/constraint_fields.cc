#include "frontend/http/constraint_fields.h"

#include <array>
#include <string>
#include <string_view>
#include <utility>

namespace conclave::frontend {
namespace {

using Kind = v1::Constraint::KindCase;

struct Spelling {
  std::string_view name;
  Kind kind;
};

constexpr std::array kInStructuredOutputs = {
    Spelling{"json", Kind::kJsonSchema}, Spelling{"json_object", Kind::kJsonObject},
    Spelling{"regex", Kind::kRegex},     Spelling{"choice", Kind::kChoice},
    Spelling{"grammar", Kind::kGrammar}, Spelling{"structural_tag", Kind::kStructuralTag}};

constexpr std::array kAtTopLevel = {
    Spelling{"guided_json", Kind::kJsonSchema}, Spelling{"guided_regex", Kind::kRegex},
    Spelling{"guided_choice", Kind::kChoice},   Spelling{"guided_grammar", Kind::kGrammar},
    Spelling{"json_schema", Kind::kJsonSchema}, Spelling{"regex", Kind::kRegex},
    Spelling{"ebnf", Kind::kGrammar},           Spelling{"structural_tag", Kind::kStructuralTag}};

// Returns `out`, after refusing `field` if another has already filled it.
v1::Constraint& Claim(const JsonField& field, v1::Constraint& out) {
  if (out.kind_case() != Kind::KIND_NOT_SET) {
    field.Refuse("cannot be combined with another constraint on the output");
  }
  return out;
}

void Read(const JsonField& field, Kind kind, v1::Constraint& out) {
  if (!field.given() || (kind == Kind::kJsonObject && field.As<bool>() != true)) return;
  Claim(field, out);
  switch (kind) {
    case Kind::kJsonSchema:
      return out.set_json_schema(field.AsJsonText().value_or(""));
    case Kind::kJsonObject:
      return out.set_json_object(true);
    case Kind::kRegex:
      return out.set_regex(field.As<std::string>().value_or(""));
    case Kind::kGrammar:
      return out.set_grammar(field.As<std::string>().value_or(""));
    case Kind::kStructuralTag:
      return out.set_structural_tag(field.AsJsonText().value_or(""));
    case Kind::kChoice: {
      v1::Constraint::Choices& choices = *out.mutable_choice();
      for (std::string& text : field.AsList<std::string>()) choices.add_texts(std::move(text));
      return;
    }
    case Kind::KIND_NOT_SET:
      return;
  }
}

void ReadResponseFormat(const JsonField& format, v1::Constraint& out) {
  if (!format.given()) return;
  const std::string type = format["type"].Required().As<std::string>().value_or("");
  if (type == "json_object") return Claim(format, out).set_json_object(true);
  if (type == "structural_tag") return Read(format, Kind::kStructuralTag, out);
  if (type == "json_schema") {
    // The Responses and Messages APIs, and SGLang's clients, put the schema directly in the format.
    const bool nested =
        format["json_schema"].given() || (!format["schema"].given() && !format["name"].given());
    const JsonField holder = nested ? format["json_schema"].Required() : format;
    return Read(holder["schema"].Required(), Kind::kJsonSchema, out);
  }
  if (type != "text") {
    format["type"].Mistyped(R"("text", "json_object", "json_schema" or "structural_tag")");
  }
}

}  // namespace

v1::Constraint ReadConstraint(const JsonField& body, const JsonField& format) {
  v1::Constraint constraint;
  ReadResponseFormat(format, constraint);
  const JsonField outputs = body["structured_outputs"];
  for (const auto& [name, kind] : kInStructuredOutputs) Read(outputs[name], kind, constraint);
  for (const auto& [name, kind] : kAtTopLevel) Read(body[name], kind, constraint);
  for (const char* name :
       {"whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"}) {
    if (!outputs[name].IsAbsentOrAmong("[false]")) outputs[name].Refuse("is not supported");
  }
  if (constraint.kind_case() != Kind::KIND_NOT_SET) return constraint;
  // A misspelt name would leave the output free.
  outputs.ForEachMember([](std::string_view, const JsonField& member) {
    if (!member.IsAbsentOrAmong("[false]")) member.Refuse("is not a known kind of constraint");
  });
  return constraint;
}

}  // namespace conclave::frontend
