// The rules for a call's arguments in the dialects that write them between tags.
#pragma once

#include "base/json.h"
#include "grammar/schema/json_rules.h"
#include "text/parsers/call_syntax.h"

namespace conclave::grammar {

// Whatever this allows, the parser reads as an object that fits `schema`. Where a dialect writes a
// string and another value alike, only the one that the parser would choose is allowed.
Symbol ParameterRules(const OrderedJson& schema, const text::ParameterSyntax& syntax,
                      JsonRules& json);

}  // namespace conclave::grammar
