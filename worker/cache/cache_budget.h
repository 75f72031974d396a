// How large a rank's KV cache should be.
#pragma once

#include <cstdint>

#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"

namespace conclave::worker {

struct RankMemory {
  uint64_t share_bytes = 0;   // what this rank may use in all
  uint64_t weight_bytes = 0;  // with the activations
  uint64_t bytes_per_token = 0;
  // What a step's page tables take for each block of the longest sequence.
  uint64_t table_bytes_per_block = 0;
  double cache_fraction = 0.5;
};

// The longest that a sequence may be, given enough cache.
int64_t ContextLimit(const control::EngineSettings& settings, int model_max_positions);

// The cache's size in tokens, a multiple of the block size. Unless the settings give one, it takes
// its fraction of what the weights and the page tables leave, but no more than the longest
// sequences could fill. It is kResourceExhausted if the weights do not fit, or if a sequence of the
// settings' max_model_len would not.
absl::StatusOr<int64_t> ChooseCacheTokens(const control::EngineSettings& settings,
                                          int model_max_positions, const RankMemory& memory);

}  // namespace conclave::worker
