// Turns JSON Schemas into a grammar, all of whose outputs fit them. XGrammar's own converter heeds
// only some of a schema's keywords at a time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

namespace conclave::text {
struct ParameterSyntax;
}  // namespace conclave::text

namespace conclave::grammar {

struct ValueStyle {
  int max_spaces = 1;  // in a row, between two tokens of JSON
  // If there is one, the value is an object whose members stand between these tags.
  const text::ParameterSyntax* parameters = nullptr;
  bool is_gemma = false;  // see text/parsers/gemma_values.h
};

// A call, from its tool's name to the end of its arguments.
struct CallSchema {
  std::string name;
  std::string head;  // the text before the arguments
  const OrderedJson* parameters = nullptr;
  // If not, `uniqueItems` is left to a late check where no grammar can hold it, `multipleOf` may be
  // any decimal, and formats are read as SchemaSolver describes.
  bool strict = true;
};

// These give XGrammar's EBNF. Call them inside RunLimited: they throw if a schema is malformed,
// cannot be enforced or allows nothing.
std::string SchemaGrammar(const OrderedJson& schema, const ValueStyle& style);
// For any one of the calls. They share rules, so each tool adds little to the time to compile.
// Text that matches the regular expression `after_head` comes before the arguments.
std::string CallsGrammar(const std::vector<CallSchema>& calls, std::string_view after_head,
                         const ValueStyle& style);

}  // namespace conclave::grammar
