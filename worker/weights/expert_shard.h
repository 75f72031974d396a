// The routed experts that this rank holds.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <absl/status/status.h>

#include "checkpoint/checkpoint.h"
#include "kernels/arena.h"
#include "kernels/device.h"
#include "worker/exchange/placement.h"
#include "worker/weights/expert_load.h"

namespace conclave::worker {

// In device memory, indexed by expert. The entries of other ranks' experts are empty.
struct ExpertTables {
  const kernels::GatedMatrix* w13 = nullptr;
  const kernels::Matrix* w2 = nullptr;
  kernels::HeldExperts held;
};

// Each expert is an allocation of its own behind the tables, so a new placement costs only the
// experts that moved.
class ExpertShard {
 public:
  using Clock = std::chrono::steady_clock;

  // Holds no expert yet. Both arguments must outlive the shard.
  ExpertShard(const checkpoint::Checkpoint& checkpoint, kernels::Device& device);

  // Makes the tables those of `rank`, reading the experts that it lacks. Those that it no longer
  // has are freed first if there is anything to read, and otherwise left for DoChores. It asks
  // `interrupted` between matrices, and returns kCancelled if so. After any error the tables are
  // unusable until a later call succeeds, but what was read is kept.
  absl::Status Hold(const Placement& placement, int rank, const std::function<bool()>& interrupted);

  // Has DoChores load what `rank` lacks of `coming`, so that a Hold of it will read nothing. What
  // an earlier call brought, and `coming` has no use for, is given up. It may be empty.
  void Expect(const Placement& coming, int rank);
  // Frees and loads, until `until`, an interruption, or a read that is slow. The tables stay as
  // they are, and the device is left idle. After an error nothing is expected.
  absl::Status DoChores(Clock::time_point until, const std::function<bool()>& interrupted);
  bool is_loading() const { return load_ != nullptr; }
  bool has_chores() const { return is_loading() || !surplus_.empty(); }

  const ExpertTables& tables(int layer) const { return layers_[layer].tables; }
  // What the experts in the tables take on the device.
  uint64_t bytes() const { return bytes_; }

 private:
  struct Slot {
    PackedExpert packed;  // with no memory if the expert is not held
    bool serves = false;
  };

  struct Layer {
    std::vector<Slot> slots;
    ExpertTables tables;
  };

  Slot& SlotOf(ExpertId id) { return layers_[id.layer].slots[id.expert]; }
  // Frees one expert, or else packs one matrix.
  absl::Status DoChore();
  absl::Status UploadTables();

  const checkpoint::Checkpoint& checkpoint_;
  kernels::Device& device_;
  std::vector<Layer> layers_;
  kernels::Arena table_memory_;
  uint64_t bytes_ = 0;
  std::vector<ExpertId> surplus_;     // held, but neither serving nor expected
  std::unique_ptr<ExpertLoad> load_;  // null if nothing is lacking
};

}  // namespace conclave::worker
