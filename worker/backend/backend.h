// All that a worker does differently on a CPU and on a GPU, beyond the operations of Device.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "conclave/control/control.pb.h"
#include "kernels/device.h"
#include "kernels/device_watch.h"
#include "kernels/self_check/self_check.h"
#include "worker/backend/memory_rules.h"
#include "worker/exchange/expert_exchange.h"

namespace conclave::worker {

class Backend {
 public:
  struct Traits {
    MemoryRules memory;
    // Steps of up to this many rows are recorded and replayed; 0 if none are.
    int max_recorded_rows = 0;
    // How many rows of drafts a step can take while it still mostly waits for its weights.
    int spare_rows = 0;
    // Whether operations are queued, and the host then waits for them.
    bool asynchronous = false;
  };

  virtual ~Backend() = default;

  virtual kernels::Device& device() = 0;
  virtual const Traits& traits() const = 0;

  // Checks that the device computes this model correctly, before any weight is read.
  virtual absl::Status Verify(const checkpoint::Checkpoint& checkpoint,
                              const kernels::SelfCheckShapes& shapes) = 0;

  // For a group of several ranks.
  virtual absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchange(
      const ExchangeSetup& setup) = 0;

  // Runs `work` between steps. It waits for no other rank, so neither the end of the epoch nor the
  // exchange's deadline cuts short what it queues. It must leave the device idle.
  virtual absl::Status WithoutPeers(const std::function<absl::Status()>& work) { return work(); }

  // Returns a function that queues what `queue_work` would. See Traits::max_recorded_rows.
  virtual absl::StatusOr<std::function<void()>> Record(
      const std::function<absl::Status()>& queue_work) = 0;
};

// This process's place on its machine.
struct LocalRank {
  int index = 0;
  int count = 1;
  int threads = 0;  // 0 divides the cores among the ranks
};

// Turns "auto" into "cuda", or into "cpu" on a machine with no NVIDIA GPU. One that cannot be used
// is an error, which gives the remedy.
absl::StatusOr<std::string> ResolveDevice(const std::string& requested);

absl::StatusOr<std::unique_ptr<Backend>> MakeCpuBackend(const LocalRank& local,
                                                        const control::EngineSettings& settings);

// Ranks take the machine's GPUs in turn. Those that share a card divide its memory. `watch` must
// outlive the back end.
absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(const LocalRank& local,
                                                         const control::EngineSettings& settings,
                                                         const checkpoint::Checkpoint& checkpoint,
                                                         kernels::DeviceWatch& watch);
// That function runs the program again to try GPU libraries, so main must call this first. It does
// not return in such a run.
void TryLibraryIfAsked(int argc, char** argv);
// Changes the environment, so call it before starting threads.
void PrepareForCuda(const LocalRank& local);

}  // namespace conclave::worker
