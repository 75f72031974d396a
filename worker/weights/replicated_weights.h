// The weights that every rank holds: all but the routed experts.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "kernels/arena.h"
#include "kernels/device.h"
#include "worker/weights/host_tables.h"

namespace conclave::worker {

// It loads what the model declares, and knows no sublayer. Each sublayer then takes its own.
class ReplicatedWeights {
 public:
  // A matrix that is cut and transposed cannot stay quantized. It is decoded: to float32 if
  // `cache_encoding` is, and else to bfloat16.
  static absl::StatusOr<ReplicatedWeights> Load(const checkpoint::Checkpoint& checkpoint,
                                                Encoding cache_encoding, kernels::Device& device);
  // Has the same weights, at DryAddress().
  static ReplicatedWeights ForDryRun(const checkpoint::Checkpoint& checkpoint);
  // How much that decoding adds to the checkpoint's own size.
  static uint64_t BytesAddedByDecoding(const checkpoint::Checkpoint& checkpoint,
                                       Encoding cache_encoding);

  // All three give null for a weight that the model does not declare.
  kernels::Matrix TakeMatrix(const model::WeightId& id);
  // Of a cut: a table in device memory, as Device::ProjectGroups takes it.
  const kernels::Matrix* TakeTable(const model::WeightId& id) {
    return TakeAs<kernels::Matrix>(id);
  }
  // Floats; int32_t for TensorKind::kExpertNumbers and int64_t for kIntegers; a constant as it is.
  template <typename Value>
  const Value* TakeAs(const model::WeightId& id) {
    return reinterpret_cast<const Value*>(TakeMatrix(id).data);
  }
  // All the TensorKind::kHostTable of a layer, as one.
  kernels::HostTable HostTableOf(int layer) const { return host_tables_.at(layer); }
  const float* inverse_frequencies(int rope) const {
    return rope == model::kNoRope ? nullptr : inverse_frequencies_[rope];
  }

  // Aborts if a weight was never taken, since its sublayer would compute as if it were not there.
  void CheckAllTaken() const;

 private:
  class Loader;

  struct Weight {
    kernels::Matrix matrix;  // only a matrix has a format
    bool is_taken = false;
  };

  explicit ReplicatedWeights(kernels::Arena memory) : memory_(std::move(memory)) {}

  kernels::Arena memory_;
  std::map<model::WeightId, Weight> weights_;
  HostTables mappings_;
  std::map<int, kernels::HostTable> host_tables_;
  std::vector<const float*> inverse_frequencies_;
};

}  // namespace conclave::worker
