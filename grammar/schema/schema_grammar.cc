#include "grammar/schema/schema_grammar.h"

#include <stdexcept>
#include <utility>

#include "base/printable.h"
#include "grammar/schema/json_rules.h"
#include "grammar/schema/parameter_rules.h"
#include "grammar/schema/patterns.h"
#include "grammar/schema/refusal.h"
#include "text/parsers/gemma_values.h"

namespace conclave::grammar {
namespace {

constexpr std::string_view kNothingFits =
    "can be found that fits it. Look for keywords that contradict each other, for a `oneOf` whose "
    "members overlap, and for a `$ref` that never ends";

std::string BarrierOf(const ValueStyle& style) {
  if (style.is_gemma) return std::string(text::kGemmaQuote);
  return std::string(style.parameters == nullptr ? "" : style.parameters->value_end);
}

Symbol Arguments(const CallSchema& call, const ValueStyle& style, Rules& rules, TextRules& text) {
  JsonRules json(*call.parameters, call.strict, style, rules, text);
  Alternatives objects;
  if (style.parameters != nullptr) {
    objects = {{ParameterRules(*call.parameters, *style.parameters, json)}};
  } else {
    for (const Shape& shape : json.ArgumentsOf(*call.parameters)) {
      objects.push_back({json.Value(shape)});
    }
  }
  const Symbol arguments = rules.Add(std::move(objects));
  if (!rules.CanMatch(arguments)) RefuseSchema("no object {}", kNothingFits);
  return arguments;
}

}  // namespace

std::string SchemaGrammar(const OrderedJson& schema, const ValueStyle& style) {
  Rules rules;
  TextRules text(rules, BarrierOf(style));
  if (style.parameters != nullptr) {
    return rules.Ebnf(Arguments({.parameters = &schema}, style, rules, text));
  }
  JsonRules json(schema, /*strict=*/true, style, rules, text);
  const Goal goal = {{&schema}};
  for (const Shape& shape : json.ShapesOf(goal)) {
    if (shape.type == JsonType::kString) text.LetAnythingFollow();
  }
  const Symbol value = json.Value(goal);
  if (!rules.CanMatch(value)) RefuseSchema("no value {}", kNothingFits);
  return rules.Ebnf(value);
}

std::string CallsGrammar(const std::vector<CallSchema>& calls, std::string_view after_head,
                         const ValueStyle& style) {
  Rules rules;
  TextRules text(rules, BarrierOf(style));
  const Symbol gap = text.Exactly(TextsMatching(after_head));
  Alternatives alternatives;
  for (const CallSchema& call : calls) {
    try {
      alternatives.push_back({Literal(call.head), gap, Arguments(call, style, rules, text)});
    } catch (const std::invalid_argument& refusal) {
      RefuseSchema("the parameters of \"{}\": {}", Printable(call.name, 60), refusal.what());
    }
  }
  return rules.Ebnf(rules.Add(std::move(alternatives)));
}

}  // namespace conclave::grammar
