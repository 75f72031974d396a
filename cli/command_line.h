// Turns the program's arguments, ours or those of vLLM and SGLang, into a command to run.
#pragma once

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include <absl/status/status.h>

namespace conclave::cli {

using Command = std::function<absl::Status()>;

// Returns the command to run. If it has printed help or a usage error instead, it returns the exit
// status: 0 or 2. `words` begins with the program's name.
std::variant<Command, int> ParseCommandLine(std::vector<std::string> words);

}  // namespace conclave::cli
