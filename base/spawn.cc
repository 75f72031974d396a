#include "base/spawn.h"

#include <fcntl.h>
#include <spawn.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <system_error>

#include "base/status.h"

namespace conclave {
namespace {

std::vector<char*> NullTerminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  std::ranges::transform(strings, pointers.begin(), [](std::string& text) { return text.data(); });
  return pointers;
}

void ArrangeFiles(const SpawnOptions& options, posix_spawn_file_actions_t& files) {
  posix_spawn_file_actions_adddup2(&files, options.descriptor, options.inherited_as);
  if (options.inherited_as != STDIN_FILENO) {
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  }
  if (options.is_silent) {
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  }
  // A child must not keep a server's ports open.
  posix_spawn_file_actions_addclosefrom_np(&files,
                                           std::max(options.inherited_as, STDERR_FILENO) + 1);
}

void Detach(posix_spawnattr_t& attributes) {
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigaddset(&signals, SIGALRM);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
}

}  // namespace

std::vector<std::string> EnvironmentWhere(absl::FunctionRef<bool(std::string_view)> keeps) {
  std::vector<std::string> kept;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (keeps({*entry, std::strcspn(*entry, "=")})) kept.emplace_back(*entry);
  }
  return kept;
}

absl::StatusOr<int> SpawnSelf(SpawnOptions options) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  ArrangeFiles(options, files);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  if (options.is_detached) Detach(attributes);

  options.arguments.insert(options.arguments.begin(), "conclave");
  pid_t pid = 0;
  const int error = posix_spawn(&pid, "/proc/self/exe", &files, &attributes,
                                NullTerminated(options.arguments).data(),
                                NullTerminated(options.environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) return CannotStartProcess(error);
  return pid;
}

absl::Status CannotStartProcess(int error) {
  return Unavailable("cannot start a process: {}", std::generic_category().message(error));
}

}  // namespace conclave
