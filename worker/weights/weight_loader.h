// Brings a checkpoint's weights to a device.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "kernels/arena.h"
#include "kernels/device.h"
#include "worker/weights/load_progress.h"

namespace conclave::worker {

// Matrices are queued, so that they can be read ahead of packing. The rest is loaded at once.
class WeightLoader {
 public:
  using Use = std::function<absl::Status(const HostMatrix&)>;

  // The weights go into `memory`. All three must outlive the loader.
  WeightLoader(const checkpoint::Checkpoint& checkpoint, kernels::Device& device,
               kernels::Arena& memory)
      : checkpoint_(checkpoint),
        device_(device),
        memory_(memory),
        progress_("replicated weights", checkpoint.replicated_bytes()) {}

  const model::ModelDescription& model() const { return checkpoint_.model(); }
  kernels::Device& device() { return device_; }
  const LoadProgress& progress() const { return progress_; }

  // `target` is set by LoadQueued, and must not move until then.
  void Queue(model::WeightId id, kernels::Matrix& target);
  // For a matrix that is not packed as it is stored.
  void Queue(model::WeightId id, Use use);
  absl::Status LoadQueued();
  // Returns a table in device memory, as Device::ProjectGroups takes it.
  absl::StatusOr<const kernels::Matrix*> PackTable(std::span<const HostMatrix> matrices);

  // For the embedding and the head.
  absl::Status LoadVocabulary(model::WeightId id, kernels::Matrix& target);
  absl::StatusOr<kernels::Norm> LoadNorm(model::WeightId id);
  absl::StatusOr<const float*> LoadValues(model::WeightId id);
  absl::StatusOr<const int32_t*> LoadExpertNumbers(model::WeightId id);

 private:
  absl::StatusOr<kernels::Matrix> Pack(const HostMatrix& stored);
  absl::StatusOr<std::vector<float>> ReadVector(model::WeightId id);

  const checkpoint::Checkpoint& checkpoint_;
  kernels::Device& device_;
  kernels::Arena& memory_;
  LoadProgress progress_;
  std::vector<model::WeightId> ids_;
  std::vector<Use> uses_;
};

}  // namespace conclave::worker
