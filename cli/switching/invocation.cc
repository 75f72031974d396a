#include "cli/switching/invocation.h"

#include <algorithm>
#include <filesystem>
#include <span>

#include "base/printable.h"
#include "base/status.h"
#include "cli/switching/flag_catalog.h"

namespace conclave::cli {
namespace {

using Words = std::span<const std::string>;

// Drops the first word if it is one of these.
bool Take(Words& words, std::initializer_list<std::string_view> choices) {
  if (words.empty() || std::ranges::count(choices, words.front()) == 0) return false;
  words = words.subspan(1);
  return true;
}

// Any other first word is more likely a mistyped command.
bool BeginsServingArguments(const std::string& word) {
  std::error_code ignored;
  return word.starts_with('-') || word.find('/') != std::string::npos ||
         std::filesystem::is_directory(word, ignored);
}

}  // namespace

absl::StatusOr<Invocation> ReadInvocation(std::vector<std::string> words,
                                          const std::vector<std::string>& commands) {
  Invocation invocation;
  if (words.empty()) return invocation;
  // An image has links to the program under the peers' names.
  invocation.as_sglang = std::filesystem::path(words.front()).filename() == "sglang";
  Words rest = Words(words).subspan(1);
  if (Take(rest, {"sglang"})) invocation.as_sglang = true;
  Take(rest, {"vllm", "python", "python3"});
  Take(rest, {"-u"});

  if (Take(rest, {"-m"})) {
    invocation.as_sglang = Take(rest, {"sglang.launch_server"});
    if (Take(rest, {"vllm.entrypoints.grpc_server"})) {
      invocation.arguments = {"--grpc"};
    } else if (!invocation.as_sglang && !Take(rest, {"vllm.entrypoints.openai.api_server"})) {
      return InvalidArgument(
          "this is Conclave, not Python; -m takes only vllm.entrypoints.openai.api_server, "
          "vllm.entrypoints.grpc_server or sglang.launch_server");
    }
    invocation.command = "serve";
  } else if (rest.empty() || rest[0] == "-h" || rest[0] == "--help" || rest[0] == "--version") {
    invocation.names_command = false;
  } else if (std::ranges::count(commands, rest[0]) > 0) {
    invocation.command = rest[0];
    rest = rest.subspan(1);
    if (invocation.command == "bench") Take(rest, {"serve"});
  } else if (BeginsServingArguments(rest[0])) {
    invocation.command = "serve";
    invocation.names_command = false;
  } else {
    const std::string word = Printable(rest[0], 100);
    return InvalidArgument("{} is neither a command nor a folder; the nearest command is {}", word,
                           Nearest(word, commands));
  }
  invocation.arguments.insert(invocation.arguments.end(), rest.begin(), rest.end());
  return invocation;
}

}  // namespace conclave::cli
