// Turns a command line, which may be meant for vLLM or SGLang, into Conclave's own flags.
#pragma once

#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "cli/switching/flag_catalog.h"
#include "cli/switching/invocation.h"

namespace conclave::cli {

struct Rewritten {
  // The command, then "--flag", "VALUE" for each value and "--flag=true" or false for each switch.
  std::vector<std::string> arguments;
  std::map<std::string, std::string> variables;  // to set in the environment
  std::vector<std::string> notices;              // one line each
  std::vector<std::string> layout_resets;        // see CheckFlags
};

// `own` are the flags of the invocation's command. One that has --config serves: it takes that
// file, and its model as a bare word. An error names every refused flag, on a line each.
absl::StatusOr<Rewritten> RewriteArguments(const Invocation& invocation,
                                           const std::vector<OwnFlag>& own);

// For a command line that is wrong: only the flags that say where the model is, and --json.
absl::StatusOr<Rewritten> RewriteModelArguments(const Invocation& invocation,
                                                const std::vector<OwnFlag>& own);

}  // namespace conclave::cli
