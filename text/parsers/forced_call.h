// The grammars of replies whose calls must fit their schemas, as structural tags in JSON. See
// PrepareStructuralTag for the one format that XGrammar lacks.
#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "text/parsers/output_format.h"
#include "text/parsers/tool_set.h"

namespace conclave::text {

struct ForcedCall {
  CallDialect dialect = CallDialect::kHermes;
  std::string name;      // of the tool to call once. If it is empty, any tool will do
  bool parallel = true;  // without a name: whether several calls may be made
  // The tag covers the reasoning too, so that the reply can neither end in it nor make a free call
  // from it.
  ReplyStart start = ReplyStart::kContent;
  ReasoningMarkers reasoning;
};

// For a reply that is calls and nothing else. A name that is not among the tools, or no tools at
// all, is kInvalidArgument.
absl::StatusOr<std::string> ForcedCallTag(const ToolSet& tools, const ForcedCall& call);

// For a reply that is free text, with any number of calls in it. Each names one of the tools, and
// fits its schema if the tool is strict. `call` has no name.
absl::StatusOr<std::string> StrictCallsTag(const ToolSet& tools, const ForcedCall& call);

// For the reasoning before an answer, up to and with its closing marker. Empty for kContent. In
// Harmony it takes in the answer's header. `call` has no name.
std::string ReasoningTag(const ForcedCall& call, bool reads_calls);

}  // namespace conclave::text
