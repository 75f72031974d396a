// Starts worker processes, and starts them again when they exit.
#pragma once

#include <condition_variable>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "cli/flags/worker_flags.h"
#include "cli/process/vitals_board.h"

namespace conclave::cli {

inline constexpr int kSecondsUntilFrozen = 20;

struct WorkerExit {
  int index = 0;
  // Empty if a signal ended the worker.
  std::optional<int> status;
  // Such as "(pid 7) was killed by signal 9 (Killed)".
  std::string description;
};

// No worker outlives the supervisor, even if its process is killed. Thread-safe.
class Supervisor {
 public:
  // Says whether to start the worker again. It is called on a thread of the supervisor's.
  using ExitHandler = std::function<bool(const WorkerExit&)>;

  // Starts a worker for each place on `board`, which must outlive the supervisor. With `pin_ranks`,
  // each asks for the rank of its index.
  Supervisor(const WorkerFlags& flags, const std::string& token, VitalsBoard& board, bool pin_ranks,
             ExitHandler on_exit);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  // Stops, and waits for the workers to be gone.
  ~Supervisor();

  // Kills the process if it is one of the workers, which counts as an exit. It spares one that has
  // shown since the previous call that it is on its way back to the coordinator.
  void KillLost(int pid);
  // Call it once a second. Kills the workers that have shown no life for kSecondsUntilFrozen.
  void KillFrozen();
  // Asks every worker to drain, and starts no more.
  void Drain();
  bool has_workers() const;
  // Kills every worker for good. They hold nothing that needs saving.
  void Stop();

 private:
  void StopWith(int signal);
  void Keep(int index, const std::vector<std::string>& arguments);
  // Empty if the supervisor is stopping.
  std::optional<WorkerExit> RunOnce(int index, const std::vector<std::string>& arguments);

  const ExitHandler on_exit_;
  VitalsBoard& board_;
  const std::vector<std::string> environment_;
  mutable Mutex mutex_;
  std::condition_variable stopped_;
  std::vector<int> pids_
      ABSL_GUARDED_BY(mutex_);  // 0 where none runs; a listed process has not been reaped
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> keepers_;
};

// For a supervised worker: has the kernel kill this process when the supervisor's ends.
void DieWithSupervisor(int supervisor_pid);

}  // namespace conclave::cli
