// `worker`, alone or as the supervisor of a machine's ranks.

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include <spdlog/spdlog.h>

#include "base/mutex.h"
#include "base/status.h"
#include "cli/commands/commands.h"
#include "cli/flags/credentials.h"
#include "cli/process/probe_server.h"
#include "cli/process/supervisor.h"
#include "worker/worker.h"

namespace conclave::cli {
namespace {

using std::chrono::steady_clock;

// Takes SIGINT and SIGTERM away from every thread that starts after it.
class Signals {
 public:
  // Only ends a wait.
  static constexpr int kWake = SIGUSR1;

  Signals() {
    sigemptyset(&set_);
    for (const int signal : {SIGINT, SIGTERM, kWake}) sigaddset(&set_, signal);
    pthread_sigmask(SIG_BLOCK, &set_, nullptr);
  }

  // Returns SIGINT, SIGTERM, or 0 if neither came within a second.
  int Await() const {
    const timespec second{.tv_sec = 1};
    const int signal = sigtimedwait(&set_, nullptr, &second);
    return signal == SIGINT || signal == SIGTERM ? signal : 0;
  }

  static void Wake() { kill(getpid(), kWake); }

 private:
  sigset_t set_{};
};

// Runs until a signal, or until a worker that has never loaded gives up, which means that a restart
// would fail in the same way.
absl::Status SuperviseLocalRanks(const WorkerFlags& flags, const std::string& token,
                                 VitalsBoard& board, const Signals& signals) {
  Mutex mutex;  // guards `failure`
  absl::Status failure;
  Supervisor supervisor(flags, token, board, /*pin_ranks=*/false, [&](const WorkerExit& exit) {
    if (exit.status.value_or(0) == 0 || board.workers()[exit.index].has_loaded) {
      spdlog::warn("worker {} {}; starting it again", exit.index, exit.description);
      return true;
    }
    const Lock lock(mutex);
    failure.Update(FailedPrecondition("worker {} {}", exit.index, exit.description));
    Signals::Wake();
    return false;
  });
  for (bool draining = false; !draining || supervisor.has_workers();) {
    const int signal = signals.Await();
    if (signal == SIGINT || (signal == SIGTERM && std::exchange(draining, true))) break;
    signal == SIGTERM ? supervisor.Drain() : supervisor.KillFrozen();
    const Lock lock(mutex);
    RETURN_IF_ERROR(failure);
  }
  return absl::OkStatus();
}

// A worker holds nothing that needs saving, so where it cannot be asked to stop, the process exits.
void ObeySignals(const std::stop_token& stop, const Signals& signals, bool supervised,
                 worker::Worker& worker, worker::Vitals& vitals) {
  constexpr std::chrono::seconds kGrace{2};
  std::optional<steady_clock::time_point> deadline;
  while (!stop.stop_requested()) {
    vitals.silent_seconds = 0;
    const int signal = signals.Await();
    // A service manager may signal both the supervisor, which passes it on, and its workers.
    const bool repeated = signal == SIGTERM && deadline && !supervised;
    if (signal == SIGINT || repeated || (deadline && steady_clock::now() > *deadline))
      std::_Exit(0);
    if (signal != SIGTERM || deadline) continue;
    const std::chrono::milliseconds patience = worker.Drain();
    if (patience.count() == 0) std::_Exit(0);
    spdlog::info("draining");
    deadline = steady_clock::now() + patience + kGrace;
  }
}

absl::Status RunOneRank(worker::WorkerOptions options, bool supervised, worker::Vitals& vitals,
                        const Signals& signals) {
  worker::Worker worker(std::move(options), vitals);
  std::jthread obeyer(ObeySignals, std::cref(signals), supervised, std::ref(worker),
                      std::ref(vitals));
  absl::Status outcome = worker.Run();
  obeyer.request_stop();
  Signals::Wake();
  return outcome;
}

}  // namespace

absl::Status RunWorkerCommand(const WorkerFlags& flags) {
  const bool supervised = flags.supervisor_pid.has_value();
  if (supervised) DieWithSupervisor(*flags.supervisor_pid);
  ASSIGN_OR_RETURN(ControlCredentials credentials, ReadCredentials(flags.security));
  const Signals signals;
  const worker::LocalRank local = {.index = flags.local_index,
                                   .count = std::max(flags.ranks_on_machine, flags.local_index + 1),
                                   .threads = flags.device.threads};
  std::string device;
  if (flags.local_ranks == 0) {
    ASSIGN_OR_RETURN(device, worker::ResolveDevice(flags.device.device));
    if (device == "cuda") worker::PrepareForCuda(local);
  }

  ASSIGN_OR_RETURN(const std::unique_ptr<VitalsBoard> board,
                   supervised ? VitalsBoard::Inherit(local.count)
                              : VitalsBoard::Create(std::max(1, flags.local_ranks)));
  std::unique_ptr<ProbeServer> probes;
  if (flags.health_port) {
    ASSIGN_OR_RETURN(probes,
                     ProbeServer::Start({flags.health_host, *flags.health_port}, board->workers()));
  }
  if (flags.local_ranks > 0) return SuperviseLocalRanks(flags, credentials.token, *board, signals);
  return RunOneRank({.coordinator = flags.coordinator,
                     .credentials = std::move(credentials),
                     .advertise_address = flags.advertise_address,
                     .model = flags.model,
                     .preferred_rank = flags.preferred_rank,
                     .device = device,
                     .local = local},
                    supervised, board->workers()[supervised ? local.index : 0], signals);
}

}  // namespace conclave::cli
