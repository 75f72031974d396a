#include "worker/model/expert_shard.h"

#include <array>
#include <utility>

#include "base/status.h"
#include "kernels/block_float8.h"

namespace conclave {
namespace {

constexpr std::array kExpertRoles = {Role::kGate, Role::kUp, Role::kDown};

}  // namespace

ExpertShard::ExpertShard(const Checkpoint& checkpoint, Device& device)
    : checkpoint_(checkpoint),
      device_(device),
      table_memory_(device, Device::Usage::kFilledAtOnce) {
  for (const LayerSpec& spec : checkpoint.model().layers) {
    const size_t experts = spec.moe() != nullptr ? spec.moe()->experts : 0;
    layers_.push_back({std::vector<DeviceMemory>(experts), std::vector<GatedMatrix>(experts),
                       std::vector<Matrix>(experts)});
  }
}

absl::Status ExpertShard::Hold(const Placement& placement, int rank,
                               const std::function<bool()>& interrupted) {
  std::vector<std::pair<int, int>> lacking;
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    for (int expert = 0; expert < std::ssize(layers_[layer].memory); ++expert) {
      const bool held = layers_[layer].memory[expert] != nullptr;
      const bool owned = placement[layer][expert] == rank;
      if (held && !owned) Drop(layer, expert);
      if (owned && !held) lacking.emplace_back(layer, expert);
    }
  }
  std::vector<WeightId> ids;
  for (const auto& [layer, expert] : lacking) {
    for (const Role role : kExpertRoles) ids.push_back({role, layer, expert});
  }
  MatrixReader reader(checkpoint_, ids);
  for (const auto& [layer, expert] : lacking) {
    if (interrupted()) return Cancelled("the epoch ended");
    RETURN_IF_ERROR(Load(layer, expert, reader));
  }
  return UploadTables();
}

size_t ExpertShard::ExpertBytes(int layer, int expert) const {
  size_t bytes = 0;
  for (const Role role : kExpertRoles) {
    bytes += device_.PackedBytes(checkpoint_.Format({role, layer, expert}));
  }
  return bytes;
}

absl::Status ExpertShard::Load(int layer, int expert, MatrixReader& reader) {
  ASSIGN_OR_RETURN(DeviceMemory memory,
                   device_.Allocate(ExpertBytes(layer, expert), Device::Usage::kFilledAtOnce));
  Layer& held = layers_[layer];
  std::byte* next = memory.get();
  for (Matrix* matrix : {&held.w13[expert].gate, &held.w13[expert].up, &held.w2[expert]}) {
    ASSIGN_OR_RETURN(const HostMatrix* const stored, reader.Next());
    *matrix = device_.PackMatrix(*stored, next);
    next += device_.PackedBytes(stored->format);
  }
  held.w13[expert].activation = checkpoint_.model().activation;
  held.w13[expert].limit = checkpoint_.model().gate_limit;
  held.memory[expert] = std::move(memory);
  bytes_ += ExpertBytes(layer, expert);
  return absl::OkStatus();
}

void ExpertShard::Drop(int layer, int expert) {
  bytes_ -= ExpertBytes(layer, expert);
  layers_[layer].memory[expert].reset();
  layers_[layer].w13[expert] = {};
  layers_[layer].w2[expert] = {};
}

bool ExpertShard::Layer::HoldsOnlyBlockFloat8() const {
  for (size_t expert = 0; expert < memory.size(); ++expert) {
    if (memory[expert] == nullptr) continue;
    for (const Matrix* matrix : {&w13[expert].gate, &w13[expert].up, &w2[expert]}) {
      if (!IsBlockFloat8(matrix->format)) return false;
    }
  }
  return true;
}

absl::Status ExpertShard::UploadTables() {
  table_memory_ = Arena(device_, Device::Usage::kFilledAtOnce);
  for (Layer& layer : layers_) {
    ASSIGN_OR_RETURN(layer.tables.w13, table_memory_.Copy(layer.w13));
    ASSIGN_OR_RETURN(layer.tables.w2, table_memory_.Copy(layer.w2));
    layer.tables.are_block_float8 = layer.HoldsOnlyBlockFloat8();
  }
  return device_.Synchronize();
}

}  // namespace conclave
