// Starts the running program once more, even if its file has been replaced or deleted.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

namespace conclave {

// This process's variables whose names `keeps` accepts, each as NAME=value.
std::vector<std::string> EnvironmentWhere(absl::FunctionRef<bool(std::string_view name)> keeps);

struct SpawnOptions {
  std::vector<std::string> arguments;  // after the program's name
  std::vector<std::string> environment = EnvironmentWhere([](std::string_view) { return true; });
  // Beyond standard output and error the child inherits only this, under the number 0 or 3. With 3,
  // its standard input is /dev/null.
  int descriptor = -1;
  int inherited_as = 3;
  // Sends its standard output and error to /dev/null.
  bool is_silent = false;
  // Gives it a process group of its own, where it misses the terminal's Ctrl-C. It then blocks no
  // signal, and SIGALRM ends it.
  bool is_detached = false;
};

// Returns the id of the child, which the caller must reap.
absl::StatusOr<int> SpawnSelf(SpawnOptions options);

// The kUnavailable that it gives for this errno.
absl::Status CannotStartProcess(int error);

}  // namespace conclave
