// Brings experts to a device one matrix at a time, so that steps can be taken in between.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "kernels/device.h"
#include "worker/weights/load_progress.h"
#include "worker/weights/matrix_reader.h"

namespace conclave::worker {

struct ExpertId {
  int layer = 0;
  int expert = 0;
};

// One allocation, and the matrices in it.
struct PackedExpert {
  ExpertId id;
  kernels::DeviceMemory memory;
  size_t bytes = 0;
  kernels::GatedMatrix w13;
  kernels::Matrix w2;
};

class ExpertLoad {
 public:
  // Begins to read ahead. `checkpoint` and `device` must outlive the load.
  ExpertLoad(const checkpoint::Checkpoint& checkpoint, kernels::Device& device,
             const std::vector<ExpertId>& experts);

  bool done() const { return packed_ == matrices_.size(); }
  // For asking whether PackNext would wait.
  MatrixReader& reader() { return reader_; }
  // Packs one matrix, and gives the expert that this completes. After an error the load is spent.
  absl::StatusOr<std::optional<PackedExpert>> PackNext();

 private:
  absl::Status BeginExpert(ExpertId id);

  const checkpoint::Checkpoint& checkpoint_;
  kernels::Device& device_;
  const std::vector<model::WeightId> matrices_;
  size_t packed_ = 0;
  PackedExpert expert_;
  std::byte* next_ = nullptr;  // in its memory
  LoadProgress progress_;
  MatrixReader reader_;
};

}  // namespace conclave::worker
