// ChildLauncher, as the launcher and its children run it.

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <fstream>
#include <optional>

#include "base/spawn.h"
#include "base/status.h"
#include "grammar/child_process.h"
#include "grammar/child_protocol.h"

namespace conclave::grammar {
namespace {

using child_protocol::Send;

// For a child that waits for ever, and so never uses up its processor time.
constexpr unsigned kLongestLifeSeconds = 120;
// The launcher's to its parent, and each child's to its asker.
constexpr int kSocket = STDIN_FILENO;

size_t MappedBytes() {
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * getpagesize();
}

void Lower(int resource, rlim_t value) {
  rlimit limit{};
  getrlimit(resource, &limit);
  limit.rlim_cur = limit.rlim_max = std::min(value, limit.rlim_max);
  setrlimit(resource, &limit);
}

void Confine(const child_protocol::Question& question) {
  const size_t mapped = MappedBytes();
  prctl(PR_SET_DUMPABLE, 0);
  if (mapped > 0) Lower(RLIMIT_AS, mapped + question.limits.added_memory_bytes);
  Lower(RLIMIT_CPU, question.limits.processor_time.count());
  setpriority(PRIO_PROCESS, 0, question.niceness);
}

// It also finds out that the asker has left, wherever the work is.
void Tick(int /*signal*/) {
  const int earlier_error = errno;
  if (send(kSocket, &child_protocol::kTick, 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 &&
      errno != EAGAIN) {
    _exit(1);
  }
  errno = earlier_error;
}

void SendAnswer(int socket, const absl::StatusOr<std::string>& result) {
  const std::string_view text = result.ok() ? *result : Message(result.status());
  Send(socket, child_protocol::kAnswerFollows);
  Send(socket, child_protocol::Answer{result.status().code(), static_cast<uint32_t>(text.size())},
       text);
}

// An exception must not carry the child back into the launcher's loop.
[[noreturn]] void BeChild(int socket, const ChildLauncher::Work& work) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kLongestLifeSeconds);
  dup2(socket, kSocket);
  close(socket);
  child_protocol::Question question{};
  if (!child_protocol::Receive(kSocket, &question, sizeof question)) _exit(1);
  std::string text(question.bytes, '\0');
  if (!child_protocol::Receive(kSocket, text.data(), text.size())) _exit(1);
  Confine(question);

  Send(kSocket, child_protocol::kTick);
  std::signal(SIGPROF, Tick);
  const timeval period{0, std::chrono::microseconds(child_protocol::kTickTime).count()};
  const itimerval ticking{period, period};
  setitimer(ITIMER_PROF, &ticking, nullptr);
  const absl::StatusOr<std::string> result = work(text);
  std::signal(SIGPROF, SIG_IGN);
  SendAnswer(kSocket, result);
  _exit(0);
}

// Nothing, once the parent has gone.
std::optional<int> NextSocket() {
  while (true) {
    child_protocol::Handover handover;
    const ssize_t count = recvmsg(kSocket, &handover.message, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return std::nullopt;
    const cmsghdr* rights = count > 0 ? CMSG_FIRSTHDR(&handover.message) : nullptr;
    if (rights == nullptr) continue;
    int socket = -1;
    std::memcpy(&socket, CMSG_DATA(rights), sizeof socket);
    return socket;
  }
}

}  // namespace

void ChildLauncher::Serve(const Work& work) {
  // Having been started as /proc/self/exe, it would be listed as "exe".
  prctl(PR_SET_NAME, "conclave-helper");
  // To operators and their scripts, the children of a server are its workers.
  if (fork() != 0) _exit(0);
  std::signal(SIGCHLD, SIG_IGN);
  while (const std::optional<int> socket = NextSocket()) {
    const pid_t child = fork();
    if (child == 0) BeChild(*socket, work);
    if (child < 0) {
      SendAnswer(*socket, CannotStartProcess(errno));
    }
    close(*socket);
  }
  _exit(0);
}

}  // namespace conclave::grammar
