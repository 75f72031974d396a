// How each kind of device spends its memory. No device is needed, so that `check` can apply the
// rules of a GPU where there is none.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>

#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"
#include "worker/exchange/expert_exchange.h"

namespace conclave::worker {

struct MemoryRules {
  // For the weights, the activations and the cache together.
  uint64_t budget_bytes = 0;
  // Of a GPU: what --gpu-memory-utilization is a share of, and the most that the budget could be
  // beside whatever else is using the card.
  uint64_t card_bytes = 0;
  uint64_t free_bytes = std::numeric_limits<uint64_t>::max();
  // How much of what the rest leaves goes to a cache whose size was not given.
  double cache_fraction = 1;
  // Of the rows between two operations, unless a sublayer asks for float32.
  Encoding activation_type = Encoding::kFloat32;
  int largest_group = std::numeric_limits<int>::max();
  std::function<int(int group_size)> default_step_tokens;
  // What the exchange of a group of several ranks takes.
  std::function<uint64_t(const ExchangeLimits&)> exchange_bytes;
};

// For one of `ranks_on_machine` that divide this machine's memory.
MemoryRules CpuMemoryRules(int ranks_on_machine);

// For a rank that has `card_bytes` of a GPU to itself. Refuses settings that no GPU can run.
absl::StatusOr<MemoryRules> GpuMemoryRules(uint64_t card_bytes,
                                           const control::EngineSettings& settings);

}  // namespace conclave::worker
