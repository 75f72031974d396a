#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "cli/command_line.h"
#include "cli/console/logging.h"
#include "grammar/constraint.h"
#include "worker/backend/backend.h"

namespace {

void PrepareProcess() {
  // Otherwise a pipe or socket would take the number of one that is closed. Writing still fails.
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(standard, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }

  // Gloo writes to sockets without suppressing it, so a peer's death would kill this process too.
  std::signal(SIGPIPE, SIG_IGN);

  // Each client takes a descriptor, and the usual soft limit is 1,024.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

}  // namespace

int main(int argc, char** argv) {
  conclave::grammar::ConvertConstraintsIfAsked(argc, argv);
  conclave::worker::TryLibraryIfAsked(argc, argv);
  PrepareProcess();
  const auto parsed = conclave::cli::ParseCommandLine({argv, argv + argc});
  if (const int* exit_status = std::get_if<int>(&parsed)) return *exit_status;

  const absl::Status status = std::get<conclave::cli::Command>(parsed)();
  if (status.ok()) return 0;
  conclave::cli::ReportFailure(status);
  return 1;
}
