#include "worker/weights/expert_shard.h"

#include <utility>

#include "base/status.h"

namespace conclave::worker {

ExpertShard::ExpertShard(const checkpoint::Checkpoint& checkpoint, kernels::Device& device)
    : checkpoint_(checkpoint),
      device_(device),
      table_memory_(device, kernels::Device::Usage::kFilledAtOnce) {
  for (const model::LayerSpec& spec : checkpoint.model().layers) {
    layers_.push_back({std::vector<Slot>(spec.moe() != nullptr ? spec.moe()->experts : 0)});
  }
}

absl::Status ExpertShard::Hold(const Placement& placement, int rank,
                               const std::function<bool()>& interrupted) {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    for (int expert = 0; expert < std::ssize(layers_[layer].slots); ++expert) {
      layers_[layer].slots[expert].serves = placement[layer][expert] == rank;
    }
  }
  Expect(placement, rank);
  while (load_ != nullptr) {
    const absl::Status status = interrupted() ? Cancelled("the epoch ended") : DoChore();
    if (status.ok()) continue;
    load_.reset();
    return status;
  }
  return UploadTables();
}

void ExpertShard::Expect(const Placement& coming, int rank) {
  load_.reset();
  surplus_.clear();
  std::vector<ExpertId> lacking;
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    for (int expert = 0; expert < std::ssize(layers_[layer].slots); ++expert) {
      const Slot& slot = layers_[layer].slots[expert];
      const bool held = slot.packed.memory != nullptr;
      const bool wanted = !coming.empty() && coming[layer][expert] == rank;
      if (held && !wanted && !slot.serves) surplus_.push_back({layer, expert});
      if (wanted && !held) lacking.push_back({layer, expert});
    }
  }
  if (!lacking.empty()) load_ = std::make_unique<ExpertLoad>(checkpoint_, device_, lacking);
}

absl::Status ExpertShard::DoChores(Clock::time_point until,
                                   const std::function<bool()>& interrupted) {
  // Readers that are still at work lose nothing by a step. Those that have had to stop are limited
  // by the packing, so they are worth waiting for.
  const bool waits = load_ != nullptr && load_->reader().IsFull();
  const auto can_go_on = [&] {
    return !surplus_.empty() ||
           (load_ != nullptr && load_->reader().AwaitNext(waits ? until : Clock::time_point()));
  };
  absl::Status status;
  for (bool over = false; status.ok() && can_go_on() && !over;) {
    status = DoChore();
    over = Clock::now() >= until || interrupted();
  }
  status.Update(device_.Synchronize());
  if (!status.ok()) Expect({}, 0);
  return status;
}

absl::Status ExpertShard::DoChore() {
  // Freeing comes first, since there need not be room for both.
  if (!surplus_.empty()) {
    SlotOf(surplus_.back()).packed = {};
    surplus_.pop_back();
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(std::optional<PackedExpert> expert, load_->PackNext());
  if (load_->done()) load_.reset();
  if (!expert) return absl::OkStatus();
  Slot& slot = SlotOf(expert->id);
  slot.packed = *std::move(expert);
  return absl::OkStatus();
}

absl::Status ExpertShard::UploadTables() {
  table_memory_ = kernels::Arena(device_, kernels::Device::Usage::kFilledAtOnce);
  bytes_ = 0;
  for (Layer& layer : layers_) {
    std::vector<kernels::GatedMatrix> w13(layer.slots.size());
    std::vector<kernels::Matrix> w2(layer.slots.size());
    layer.tables.held = {};
    for (size_t expert = 0; expert < layer.slots.size(); ++expert) {
      const auto& [packed, serves] = layer.slots[expert];
      if (!serves) continue;
      w13[expert] = packed.w13;
      w2[expert] = packed.w2;
      layer.tables.held.Add(packed.w13.gate.format, packed.w13.up.format, packed.w2.format);
      bytes_ += packed.bytes;
    }
    ASSIGN_OR_RETURN(layer.tables.w13, table_memory_.Copy(w13));
    ASSIGN_OR_RETURN(layer.tables.w2, table_memory_.Copy(w2));
  }
  return device_.Synchronize();
}

}  // namespace conclave::worker
