// How large a rank's lower tiers are, and what ties their pages to this checkpoint and build.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "conclave/control/control.pb.h"
#include "kernels/device.h"
#include "worker/cache/cache_layout.h"
#include "worker/tiers/cache_tiers.h"

namespace conclave::worker {

// The ranks of a machine that share their tiers.
struct Neighbours {
  std::string cluster;  // any name that no other cluster on the machine has
  int ranks = 1;
};

struct TierSetup {
  const control::EngineSettings& settings;
  const checkpoint::Checkpoint& checkpoint;
  const CacheLayout& layout;
  const kernels::Device& device;
  Neighbours neighbours;
  uint64_t rank_host_bytes = 0;  // what each rank's own weights and cache take of the host's memory
};

// The settings must have `offloading`. A host tier that the machine has no room for is made
// smaller, with a warning.
absl::StatusOr<std::unique_ptr<CacheTiers>> OpenTiers(const TierSetup& setup);

}  // namespace conclave::worker
