#include "worker/weights/weight_loader.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "worker/weights/matrix_reader.h"

namespace conclave::worker {

void WeightLoader::Queue(model::WeightId id, kernels::Matrix& target) {
  Queue(id, [this, &target](const HostMatrix& stored) -> absl::Status {
    ASSIGN_OR_RETURN(target, Pack(stored));
    return absl::OkStatus();
  });
}

void WeightLoader::Queue(model::WeightId id, Use use) {
  ids_.push_back(id);
  uses_.push_back(std::move(use));
}

absl::Status WeightLoader::LoadQueued() {
  MatrixReader reader(checkpoint_, std::exchange(ids_, {}));
  for (const Use& use : std::exchange(uses_, {})) {
    ASSIGN_OR_RETURN(const HostMatrix* const stored, reader.Next());
    RETURN_IF_ERROR(use(*stored));
    progress_.Add(stored->format.bytes());
  }
  return absl::OkStatus();
}

absl::StatusOr<const kernels::Matrix*> WeightLoader::PackTable(
    std::span<const HostMatrix> matrices) {
  std::vector<kernels::Matrix> table;
  for (const HostMatrix& matrix : matrices) {
    ASSIGN_OR_RETURN(table.emplace_back(), Pack(matrix));
  }
  return memory_.Copy(table);
}

// These matrices are by far the largest, and a buffer for all of one would cost more time than
// reading it. Packed ones cannot be divided, so they are loaded alone, before memory fills.
absl::Status WeightLoader::LoadVocabulary(model::WeightId id, kernels::Matrix& target) {
  constexpr int kBandRows = 512;
  const MatrixFormat format = checkpoint_.Format(id);
  if (format.is_quantized()) {
    Queue(id, target);
    return LoadQueued();
  }
  ASSIGN_OR_RETURN(std::byte * next, memory_.Take<std::byte>(device_.PackedBytes(format)));
  target = {format, next};
  const int bands = DivideRoundingUp(format.rows, kBandRows);
  MatrixReader reader(bands, [&](size_t band, HostMatrix& out) {
    const int first = static_cast<int>(band) * kBandRows;
    return checkpoint_.ReadRows(id, first, std::min(kBandRows, format.rows - first), out);
  });
  for (int band = 0; band < bands; ++band) {
    ASSIGN_OR_RETURN(const HostMatrix* const rows, reader.Next());
    device_.PackMatrix(*rows, next);
    next += device_.PackedBytes(rows->format);
    progress_.Add(rows->format.bytes());
  }
  return absl::OkStatus();
}

absl::StatusOr<kernels::Norm> WeightLoader::LoadNorm(model::WeightId id) {
  ASSIGN_OR_RETURN(std::vector<float> values, ReadVector(id));
  for (float& value : values) value += model().norm_offset;
  ASSIGN_OR_RETURN(const float* const weight, memory_.Copy(values));
  return kernels::Norm{weight, model().norm_epsilon};
}

absl::StatusOr<const float*> WeightLoader::LoadValues(model::WeightId id) {
  ASSIGN_OR_RETURN(const std::vector<float> values, ReadVector(id));
  return memory_.Copy(values);
}

absl::StatusOr<const int32_t*> WeightLoader::LoadExpertNumbers(model::WeightId id) {
  ASSIGN_OR_RETURN(const std::vector<float> values, ReadVector(id));
  return memory_.Copy(std::vector<int32_t>(values.begin(), values.end()));
}

absl::StatusOr<kernels::Matrix> WeightLoader::Pack(const HostMatrix& stored) {
  ASSIGN_OR_RETURN(std::byte* const packed,
                   memory_.Take<std::byte>(device_.PackedBytes(stored.format)));
  return device_.PackMatrix(stored, packed);
}

absl::StatusOr<std::vector<float>> WeightLoader::ReadVector(model::WeightId id) {
  progress_.Add(checkpoint_.Format(id).bytes());
  return checkpoint_.ReadVector(id);
}

}  // namespace conclave::worker
