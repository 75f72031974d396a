#include "cli/process/supervisor.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstring>
#include <utility>

#include <spdlog/spdlog.h>

#include "base/spawn.h"
#include "base/status.h"
#include "cli/flags/credentials.h"

namespace conclave::cli {
namespace {

constexpr std::chrono::milliseconds kFirstRestartDelay{100};
constexpr std::chrono::milliseconds kLongestRestartDelay{10000};

std::vector<std::string> ArgumentsFor(const WorkerFlags& flags, int index, int count,
                                      bool pin_rank) {
  std::vector<std::string> arguments = {"worker"};
  const auto add = [&](std::string_view name, const auto& value) {
    arguments.push_back(fmt::format("--{}={}", name, value));
  };
  add("coordinator", flags.coordinator);
  for (const auto& [name, value] : {std::pair("advertise-address", flags.advertise_address),
                                    {"model", flags.model},
                                    {"control-tls-cert", flags.security.tls_certificate},
                                    {"control-tls-key", flags.security.tls_key},
                                    {"control-tls-ca", flags.security.tls_authorities},
                                    {"control-tls-server-name", flags.security.tls_server_name}}) {
    if (!value.empty()) add(name, value);
  }
  add("log-format", flags.log_format);
  add("device", flags.device.device);
  if (flags.device.threads > 0) add("threads", flags.device.threads);
  if (pin_rank) add("preferred-rank", index);
  add("local-index", index);
  add("ranks-on-machine", count);
  add("supervisor-pid", getpid());
  return arguments;
}

std::vector<std::string> EnvironmentWith(const std::string& token) {
  std::vector<std::string> environment =
      EnvironmentWhere([](std::string_view name) { return name != kTokenVariable; });
  if (!token.empty()) environment.push_back(fmt::format("{}={}", kTokenVariable, token));
  return environment;
}

WorkerExit Describe(int index, const siginfo_t& info) {
  if (info.si_code == CLD_EXITED) {
    return {index, info.si_status,
            fmt::format("(pid {}) exited with status {}", info.si_pid, info.si_status)};
  }
  return {index, std::nullopt,
          fmt::format("(pid {}) was killed by signal {} ({})", info.si_pid, info.si_status,
                      strsignal(info.si_status))};
}

}  // namespace

Supervisor::Supervisor(const WorkerFlags& flags, const std::string& token, VitalsBoard& board,
                       bool pin_ranks, ExitHandler on_exit)
    : on_exit_(std::move(on_exit)),
      board_(board),
      environment_(EnvironmentWith(token)),
      pids_(board.workers().size()) {
  const int count = static_cast<int>(pids_.size());
  // Whoever started this process may have ignored it, and then no exit could be waited for.
  std::signal(SIGCHLD, SIG_DFL);
  for (int index = 0; index < count; ++index) {
    keepers_.emplace_back(&Supervisor::Keep, this, index,
                          ArgumentsFor(flags, index, count, pin_ranks));
  }
}

Supervisor::~Supervisor() { Stop(); }

void Supervisor::KillLost(int pid) {
  const Lock lock(mutex_);
  const auto found = std::ranges::find(pids_, pid);
  if (pid <= 0 || found == pids_.end()) return;
  if (!board_.workers()[found - pids_.begin()].delayed.exchange(false)) kill(pid, SIGKILL);
}

void Supervisor::KillFrozen() {
  const Lock lock(mutex_);
  for (size_t index = 0; index < pids_.size(); ++index) {
    if (pids_[index] == 0 || ++board_.workers()[index].silent_seconds != kSecondsUntilFrozen) {
      continue;
    }
    spdlog::warn("worker {} (pid {}) is frozen; killing it", index, pids_[index]);
    kill(pids_[index], SIGKILL);
  }
}

void Supervisor::Drain() { StopWith(SIGTERM); }

bool Supervisor::has_workers() const {
  const Lock lock(mutex_);
  return std::ranges::max(pids_) > 0;
}

void Supervisor::Stop() { StopWith(SIGKILL); }

void Supervisor::StopWith(int signal) {
  const Lock lock(mutex_);
  stopping_ = true;
  stopped_.notify_all();
  for (const int pid : pids_) {
    if (pid > 0) kill(pid, signal);
  }
}

void Supervisor::Keep(int index, const std::vector<std::string>& arguments) {
  std::chrono::milliseconds delay = kFirstRestartDelay;
  while (true) {
    const auto start = std::chrono::steady_clock::now();
    const std::optional<WorkerExit> exit = RunOnce(index, arguments);
    if (!exit || !on_exit_(*exit)) return;
    if (std::chrono::steady_clock::now() - start > kLongestRestartDelay) delay = kFirstRestartDelay;

    Lock lock(mutex_);
    stopped_.wait_for(lock, delay,
                      [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_; });
    delay = std::min(2 * delay, kLongestRestartDelay);
  }
}

std::optional<WorkerExit> Supervisor::RunOnce(int index,
                                              const std::vector<std::string>& arguments) {
  Lock lock(mutex_);
  if (stopping_) return std::nullopt;
  worker::Vitals& vitals = board_.workers()[index];
  vitals.draining = false;
  vitals.delayed = false;
  // Unless it is detached, a Ctrl-C looks like a crash.
  const absl::StatusOr<int> pid = SpawnSelf({.arguments = arguments,
                                             .environment = environment_,
                                             .descriptor = board_.descriptor(),
                                             .inherited_as = VitalsBoard::kInheritedDescriptor,
                                             .is_detached = true});
  if (!pid.ok()) return WorkerExit{index, 1, fmt::format("failed: {}", Message(pid.status()))};
  pids_[index] = *pid;
  lock.unlock();

  // It is reaped only once it is off the list, so that a kill cannot hit a recycled id.
  siginfo_t info{};
  while (waitid(P_PID, *pid, &info, WEXITED | WNOWAIT) != 0 && errno == EINTR) {
  }
  lock.lock();
  pids_[index] = 0;
  vitals.stage = worker::Vitals::Stage::kJoining;
  vitals.silent_seconds = 0;
  waitpid(*pid, nullptr, 0);
  if (stopping_) return std::nullopt;
  return Describe(index, info);
}

void DieWithSupervisor(int supervisor_pid) {
  // Having been started as /proc/self/exe, it would be listed as "exe".
  prctl(PR_SET_NAME, "conclave");
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != supervisor_pid) raise(SIGKILL);
}

}  // namespace conclave::cli
