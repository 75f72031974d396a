// The n-gram tables, which stay in host memory. The ranks of a machine hold one copy between them.
// A CPU maps the checkpoint's files. A GPU needs pinned pages, and not every driver pins a file's,
// so for it they are copied into shared memory.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "kernels/arena.h"
#include "kernels/recurrent_operations.h"

namespace conclave::worker {

class HostTables {
 public:
  // Of one layer, in the order of their rows. The list of parts goes into `memory`. The result is
  // valid while this object and `memory` last.
  absl::StatusOr<kernels::HostTable> Load(const checkpoint::Checkpoint& checkpoint,
                                          const std::vector<model::WeightId>& parts,
                                          kernels::Device& device, kernels::Arena& memory);

 private:
  // The device must let go first.
  struct Shared {
    checkpoint::MappedBytes host;
    kernels::DeviceMemory on_device;
  };

  absl::StatusOr<const std::byte*> Share(checkpoint::MappedBytes bytes, kernels::Device& device);

  std::vector<Shared> shared_;
};

// For a model with Engram: the id of each of its tokens, from the checkpoint's tokenizer.
absl::StatusOr<std::vector<int32_t>> ReadEngramIds(const checkpoint::Checkpoint& checkpoint);

}  // namespace conclave::worker
