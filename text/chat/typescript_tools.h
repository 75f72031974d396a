// From K2.5 on, Kimi's tokenizer declares the tools for its template, which gets them as
// `tools_ts_str`.
#pragma once

#include <optional>
#include <string>

#include "base/json.h"

namespace conclave::text {

// `tools` is the template's variable. Nothing, if the notation cannot show one of their schemas;
// the template then shows their JSON.
std::optional<std::string> DeclareInTypeScript(const Json& tools);

}  // namespace conclave::text
