// Finds the command in what a process was started with.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::cli {

struct Invocation {
  std::string command;  // empty if there is nothing but, at most, --help or --version
  std::vector<std::string> arguments;
  bool as_sglang = false;     // it names SGLang's program or module
  bool names_command = true;  // false if `serve` is only implied
};

// `words` begins with the program's name. Besides `conclave COMMAND`, it takes the ways in which
// vLLM and SGLang are started, and the bare arguments that their images are given.
absl::StatusOr<Invocation> ReadInvocation(std::vector<std::string> words,
                                          const std::vector<std::string>& commands);

}  // namespace conclave::cli
