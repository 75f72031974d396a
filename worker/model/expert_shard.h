// The routed experts that this rank holds.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include <absl/status/status.h>

#include "checkpoint/checkpoint.h"
#include "kernels/device.h"
#include "worker/exchange/placement.h"
#include "worker/model/arena.h"
#include "worker/model/matrix_reader.h"

namespace conclave {

// In device memory, indexed by expert. The entries of other ranks' experts are empty.
struct ExpertTables {
  const GatedMatrix* w13 = nullptr;
  const Matrix* w2 = nullptr;
  bool are_block_float8 = false;  // all the matrices that are held
};

// Each expert is an allocation of its own behind the tables, so a new placement costs only the
// experts that moved.
class ExpertShard {
 public:
  // Holds no expert yet. Both arguments must outlive the shard.
  ExpertShard(const Checkpoint& checkpoint, Device& device);

  // Frees the experts that `rank` no longer has, and reads those that it lacks. It asks
  // `interrupted` between experts, and returns kCancelled if so. After any error the tables are
  // unusable until a later call succeeds, but what was read is kept.
  absl::Status Hold(const Placement& placement, int rank, const std::function<bool()>& interrupted);

  const ExpertTables& tables(int layer) const { return layers_[layer].tables; }
  // What the held experts take on the device.
  uint64_t bytes() const { return bytes_; }

 private:
  struct Layer {
    std::vector<DeviceMemory> memory;  // null where the expert is not held
    std::vector<GatedMatrix> w13;
    std::vector<Matrix> w2;
    ExpertTables tables;

    bool HoldsOnlyBlockFloat8() const;
  };

  size_t ExpertBytes(int layer, int expert) const;
  absl::Status Load(int layer, int expert, MatrixReader& reader);
  void Drop(int layer, int expert);
  absl::Status UploadTables();

  const Checkpoint& checkpoint_;
  Device& device_;
  std::vector<Layer> layers_;
  Arena table_memory_;
  uint64_t bytes_ = 0;
};

}  // namespace conclave
