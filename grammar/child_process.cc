#include "grammar/child_process.h"

#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <utility>

#include <absl/cleanup/cleanup.h>

#include "base/spawn.h"
#include "base/status.h"
#include "grammar/child_protocol.h"

namespace conclave::grammar {
namespace {

using child_protocol::kTickTime;
using child_protocol::Receive;

constexpr std::chrono::milliseconds kLaunchersDeath{500};

// Only what the loader and the sanitizers read, since the rest may hold keys.
bool IsPassedOn(std::string_view variable) {
  return variable.starts_with("LD_") || variable.ends_with("SAN_OPTIONS");
}

absl::Status SpawnLauncher(const std::string& subcommand, int socket) {
  // Detached, it serves through the drain that a Ctrl-C begins.
  ASSIGN_OR_RETURN(const int pid, SpawnSelf({.arguments = {subcommand},
                                             .environment = EnvironmentWhere(IsPassedOn),
                                             .descriptor = socket,
                                             .inherited_as = STDIN_FILENO,
                                             .is_silent = true,
                                             .is_detached = true}));
  // It exits as soon as it has been loaded, and leaves a copy of itself to serve.
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0 ? absl::OkStatus() : Unavailable("cannot load this program a second time");
}

// Whether there is something to read, or the peer has gone.
bool Await(int socket, std::chrono::milliseconds patience) {
  pollfd watched{.fd = socket, .events = POLLIN};
  return poll(&watched, 1, static_cast<int>(patience.count())) > 0;
}

absl::Status HandOver(int socket, int launcher) {
  child_protocol::Handover handover;
  cmsghdr* rights = CMSG_FIRSTHDR(&handover.message);
  *rights = {
      .cmsg_len = CMSG_LEN(sizeof socket), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &socket, sizeof socket);
  const bool sent = sendmsg(launcher, &handover.message, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
  return sent ? absl::OkStatus() : CannotStartProcess(errno);
}

absl::Status Died() { return absl::AbortedError("the child process ended without an answer"); }

absl::StatusOr<std::string> ReceiveAnswer(int socket) {
  child_protocol::Answer answer;
  if (!Receive(socket, &answer, sizeof answer)) return Died();
  std::string text(answer.bytes, '\0');
  if (!Receive(socket, text.data(), text.size())) return Died();
  if (answer.code != absl::StatusCode::kOk) return absl::Status(answer.code, text);
  return text;
}

absl::StatusOr<std::string> AwaitAnswer(int socket, ChildLimits limits,
                                        const TieredQueue::MustYield& must_yield) {
  std::chrono::milliseconds spent = -kTickTime;  // until the first tick
  while (!must_yield(spent)) {
    if (!Await(socket, kTickTime)) continue;
    char mark = 0;
    if (!Receive(socket, &mark, 1)) {
      if (spent.count() < 0) return Unavailable("the launcher of child processes has died");
      // Ticks are not exact, and the kernel may merge some.
      const bool is_late = 2 * spent > limits.processor_time;
      return is_late ? absl::DeadlineExceededError("the child process ran out of time") : Died();
    }
    if (mark == child_protocol::kAnswerFollows) return ReceiveAnswer(socket);
    spent += kTickTime;
  }
  return Cancelled("the answer is no longer wanted");
}

}  // namespace

ChildLauncher::~ChildLauncher() {
  if (launcher_socket_ >= 0) close(launcher_socket_);
}

absl::Status ChildLauncher::Start() {
  const Lock lock(mutex_);
  if (launcher_socket_ >= 0) {
    // A launcher never writes.
    if (!Await(launcher_socket_, {})) return absl::OkStatus();
    close(std::exchange(launcher_socket_, -1));
  }
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return CannotStartProcess(errno);
  }
  launcher_socket_ = ends[0];
  const absl::Cleanup closing = [&] { close(ends[1]); };
  return SpawnLauncher(subcommand_, ends[1]);
}

absl::StatusOr<std::string> ChildLauncher::Ask(std::string_view question,
                                               const TieredQueue::MustYield& must_yield) {
  absl::StatusOr<std::string> answer = AskOnce(question, must_yield);
  // The child may have been killed for no fault of the question's, or with its launcher.
  if (absl::IsUnavailable(answer.status())) {
    // A launcher that is dying closes its sockets one at a time.
    const Lock lock(mutex_);
    if (launcher_socket_ >= 0) Await(launcher_socket_, kLaunchersDeath);
  } else if (!absl::IsAborted(answer.status())) {
    return answer;
  }
  return AskOnce(question, must_yield);
}

absl::StatusOr<std::string> ChildLauncher::AskOnce(std::string_view question,
                                                   const TieredQueue::MustYield& must_yield) {
  RETURN_IF_ERROR(Start());
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return CannotStartProcess(errno);
  }
  const absl::Cleanup closing = [&] { close(ends[0]); };
  {
    const absl::Cleanup closing_childs = [&] { close(ends[1]); };
    const Lock lock(mutex_);
    RETURN_IF_ERROR(HandOver(ends[1], launcher_socket_));
  }
  const child_protocol::Question header{limits_, getpriority(PRIO_PROCESS, gettid()),
                                        static_cast<uint32_t>(question.size())};
  child_protocol::Send(ends[0], header, question);
  return AwaitAnswer(ends[0], limits_, must_yield);
}

}  // namespace conclave::grammar
