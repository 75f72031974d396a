#include "cli/console/stray_output.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <thread>
#include <utility>

namespace conclave::cli {
namespace {

// So that workers can go on logging while the process that started them is held up.
constexpr int kPipeBytes = 1 << 20;
constexpr size_t kLongestLine = 1 << 20;
constexpr int kFlushMilliseconds = 1000;

// A signal handler reads these, so they are plain and need no lock.
struct Diversion {
  int read_end = -1;
  int write_end = -1;
  std::atomic<bool> busy = false;  // its thread holds bytes that have left the pipe
};
std::array<Diversion, 2> diversions;
size_t diversion_count = 0;
pid_t owner = 0;

void PassLines(Diversion& diversion, const std::function<void(std::string_view)>& on_line) {
  std::string line;
  std::array<char, 4096> room;
  for (pollfd input{.fd = diversion.read_end, .events = POLLIN};; diversion.busy = false) {
    if (poll(&input, 1, -1) < 0) continue;
    diversion.busy = true;
    const ssize_t size = read(diversion.read_end, room.data(), room.size());
    if (size == 0 || (size < 0 && errno != EINTR)) return;
    for (const char byte : std::span(room).first(size < 0 ? 0 : size)) {
      const bool ends = byte == '\n' || byte == '\r';
      if (!ends) line += byte;
      if (!line.empty() && (ends || line.size() >= kLongestLine)) on_line(std::exchange(line, {}));
    }
  }
}

void Flush(const Diversion& diversion) {
  // Ends a line that was left open.
  pollfd output{.fd = diversion.write_end, .events = POLLOUT};
  if (poll(&output, 1, 0) > 0 && write(diversion.write_end, "\n", 1) < 0) return;
  for (int waited = 0; waited < kFlushMilliseconds; ++waited) {
    int unread = 0;
    if (ioctl(diversion.read_end, FIONREAD, &unread) != 0) return;
    if (unread == 0 && !diversion.busy) return;
    poll(nullptr, 0, 1);
  }
}

// Safe in a signal handler.
void FlushPipes() {
  if (getpid() != owner) return;  // a fork has no threads to wait for
  for (const Diversion& diversion : std::span(diversions).first(diversion_count)) Flush(diversion);
}

void FlushAtTheEnd() {
  owner = getpid();
  std::atexit(FlushDivertedOutput);
  struct sigaction action{};
  action.sa_flags = static_cast<int>(SA_RESETHAND);
  action.sa_handler = [](int signal) {
    FlushPipes();
    raise(signal);
  };
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}) {
    // A sanitizer keeps its own handlers.
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    if (before.sa_handler == SIG_DFL) sigaction(signal, &action, nullptr);
  }
}

}  // namespace

void DivertOutput(int descriptor, std::function<void(std::string_view)> on_line) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return;
  fcntl(ends[0], F_SETPIPE_SZ, kPipeBytes);
  Diversion& diversion = diversions.at(diversion_count);
  diversion.read_end = ends[0];
  diversion.write_end = ends[1];

  // The thread must take none of the signals that the program later blocks and waits for.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(PassLines, std::ref(diversion), std::move(on_line)).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);

  dup2(ends[1], descriptor);
  if (diversion_count++ == 0) FlushAtTheEnd();
}

void FlushDivertedOutput() {
  std::fflush(stdout);
  FlushPipes();
}

}  // namespace conclave::cli
