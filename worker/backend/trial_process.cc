#include "worker/backend/trial_process.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>
#include <string>
#include <thread>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/numbers.h>

#include "base/spawn.h"
#include "base/status.h"
#include "kernels/cuda/trial/trial.h"
#include "worker/backend/backend.h"

namespace conclave::worker {
namespace {

constexpr std::string_view kTrialCommand = "try-gpu-library";
// A trial takes seconds, but may first read cuBLASLt from a slow disk, or compile PTX.
constexpr std::chrono::minutes kTrialTime{3};
// Libraries may print, so the answer has a descriptor of its own: a status code, then its message.
constexpr int kAnswerDescriptor = 3;

// How it ended, if it does so in time.
std::optional<int> AwaitEnd(pid_t child, std::chrono::seconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  int how = 0;
  while (waitpid(child, &how, WNOHANG) == 0) {
    if (std::chrono::steady_clock::now() > deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return how;
}

absl::StatusOr<int> AwaitTrial(pid_t child) {
  if (const std::optional<int> how = AwaitEnd(child, kTrialTime)) return *how;
  kill(child, SIGKILL);
  // It holds the card until it ends, but one that hangs in the driver may outlive even SIGKILL.
  AwaitEnd(child, std::chrono::seconds(10));
  return Unavailable("its trial did not end within {} minutes", kTrialTime.count());
}

}  // namespace

absl::Status TryLibraryApart(int ordinal, kernels::Library library) {
  const int answer = memfd_create("verdict", MFD_CLOEXEC);
  if (answer < 0) return CannotStartProcess(errno);
  const absl::Cleanup closing = [&] { close(answer); };
  // What it printed would not have the log's format.
  ASSIGN_OR_RETURN(const pid_t child, SpawnSelf({.arguments = {std::string(kTrialCommand),
                                                               std::string(NamesOf(library).key),
                                                               std::to_string(ordinal)},
                                                 .descriptor = answer,
                                                 .inherited_as = kAnswerDescriptor,
                                                 .is_silent = true}));
  ASSIGN_OR_RETURN(const int how, AwaitTrial(child));

  std::array<char, 2048> text{};
  if (pread(answer, text.data(), text.size() - 1, 0) > 0) {
    return {static_cast<absl::StatusCode>(text.front()), text.data() + 1};
  }
  constexpr std::array kCrashes = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
  if (WIFSIGNALED(how) && std::ranges::count(kCrashes, WTERMSIG(how)) > 0) {
    return FailedPrecondition("its trial crashed with SIG{}", sigabbrev_np(WTERMSIG(how)));
  }
  return Unavailable("its trial ended without a verdict");
}

void TryLibraryIfAsked(int argc, char** argv) {
  if (argc != 4 || argv[1] != kTrialCommand) return;
  const auto* named = std::ranges::find(kernels::kLibraries, argv[2], &kernels::LibraryNames::key);
  int ordinal = 0;
  if (named == kernels::kLibraries.end() || !absl::SimpleAtoi(argv[3], &ordinal)) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);

  const absl::Status verdict = kernels::TryLibrary(ordinal, named->library);
  const std::string text = static_cast<char>(verdict.code()) + std::string(Message(verdict));
  _exit(write(kAnswerDescriptor, text.data(), text.size()) == std::ssize(text) ? 0 : 1);
}

}  // namespace conclave::worker
