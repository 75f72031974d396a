// Brings a checkpoint's weights to a device.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "kernels/device.h"
#include "worker/model/arena.h"
#include "worker/model/load_progress.h"

namespace conclave {

// Matrices are queued, so that they can be read ahead of packing. The rest is loaded at once.
class WeightLoader {
 public:
  using Use = std::function<absl::Status(const HostMatrix&)>;

  // The weights go into `memory`. All three must outlive the loader.
  WeightLoader(const Checkpoint& checkpoint, Device& device, Arena& memory)
      : checkpoint_(checkpoint),
        device_(device),
        memory_(memory),
        progress_("replicated weights", checkpoint.replicated_bytes()) {}

  const ModelDescription& model() const { return checkpoint_.model(); }
  Device& device() { return device_; }
  const LoadProgress& progress() const { return progress_; }

  // `target` is set by LoadQueued, and must not move until then.
  void Queue(WeightId id, Matrix& target);
  // For a matrix that is not packed as it is stored.
  void Queue(WeightId id, Use use);
  absl::Status LoadQueued();
  // Returns a table in device memory, as Device::ProjectGroups takes it.
  absl::StatusOr<const Matrix*> PackTable(std::span<const HostMatrix> matrices);

  // For the embedding and the head.
  absl::Status LoadVocabulary(WeightId id, Matrix& target);
  absl::StatusOr<Norm> LoadNorm(WeightId id);
  absl::StatusOr<const float*> LoadValues(WeightId id);
  absl::StatusOr<const int32_t*> LoadExpertNumbers(WeightId id);

 private:
  absl::StatusOr<Matrix> Pack(const HostMatrix& stored);
  absl::StatusOr<std::vector<float>> ReadVector(WeightId id);

  const Checkpoint& checkpoint_;
  Device& device_;
  Arena& memory_;
  LoadProgress progress_;
  std::vector<WeightId> ids_;
  std::vector<Use> uses_;
};

}  // namespace conclave
