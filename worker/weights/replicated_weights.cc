#include "worker/weights/replicated_weights.h"

#include <algorithm>
#include <span>

#include "base/status.h"
#include "checkpoint/formats/row_choice.h"
#include "model/model_tensors.h"
#include "worker/weights/load_progress.h"
#include "worker/weights/matrix_cuts.h"
#include "worker/weights/matrix_reader.h"

namespace conclave::worker {
namespace {

using Declared = model::ModelTensors::Entry;

Encoding TransposedEncoding(const MatrixFormat& stored, Encoding cache_encoding) {
  if (!stored.is_quantized()) return stored.encoding;
  return cache_encoding == Encoding::kFloat32 ? Encoding::kFloat32 : Encoding::kBfloat16;
}

std::vector<Declared> ReplicatedTensors(const checkpoint::Checkpoint& checkpoint) {
  std::vector<Declared> tensors =
      model::ModelTensors(checkpoint.model(), checkpoint.ties_head()).entries();
  std::erase_if(tensors, [](const Declared& tensor) { return tensor.is_routed(); });
  return tensors;
}

// Those that follow from the settings, and from the tokenizer.
std::vector<model::WeightId> DerivedWeights(const model::ModelTensors& tensors,
                                            const model::ModelDescription& model) {
  std::vector<model::WeightId> ids;
  for (const auto& [id, bytes] : tensors.constants()) ids.push_back(id);
  if (model.engram_ids > 0) ids.push_back({model::kEngramIds});
  return ids;
}

std::vector<float> ByTap(const std::vector<float>& by_channel, size_t taps) {
  const size_t channels = by_channel.size() / taps;
  std::vector<float> by_tap(by_channel.size());
  for (size_t index = 0; index < by_tap.size(); ++index) {
    by_tap[index] = by_channel[index % channels * taps + index / channels];
  }
  return by_tap;
}

}  // namespace

class ReplicatedWeights::Loader {
 public:
  Loader(const checkpoint::Checkpoint& checkpoint, Encoding cache_encoding, kernels::Device& device,
         ReplicatedWeights& out)
      : checkpoint_(checkpoint),
        cache_encoding_(cache_encoding),
        device_(device),
        out_(out),
        memory_(out.memory_),
        weights_(out.weights_),
        progress_("replicated weights", checkpoint.replicated_bytes()) {}

  absl::Status Run() {
    RETURN_IF_ERROR(LoadDerived());
    std::vector<Declared> matrices;
    std::map<int, std::vector<model::WeightId>> host_tables;
    for (const Declared& tensor : ReplicatedTensors(checkpoint_)) {
      if (tensor.spec.kind == model::TensorKind::kHostTable) {
        host_tables[tensor.id.layer].push_back(tensor.id);
      } else if (tensor.spec.kind != model::TensorKind::kMatrix) {
        RETURN_IF_ERROR(LoadVector(tensor));
      } else if (tensor.id.role == model::kEmbedding || tensor.id.role == model::kHead) {
        RETURN_IF_ERROR(LoadVocabulary(tensor));
      } else {
        matrices.push_back(tensor);
      }
    }
    RETURN_IF_ERROR(LoadMatrices(matrices));
    progress_.Finish();
    for (const auto& [layer, parts] : host_tables) {
      ASSIGN_OR_RETURN(out_.host_tables_[layer],
                       out_.mappings_.Load(checkpoint_, parts, device_, memory_));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status LoadDerived() {
    const model::ModelTensors tensors(checkpoint_.model(), checkpoint_.ties_head());
    for (const auto& [id, bytes] : tensors.constants()) RETURN_IF_ERROR(Keep(id, bytes));
    if (checkpoint_.model().engram_ids == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(const std::vector<int32_t> ids, ReadEngramIds(checkpoint_));
    return Keep({model::kEngramIds}, ids);
  }

  absl::Status LoadVector(const Declared& tensor) {
    progress_.Add(checkpoint_.Format(tensor.id).bytes());
    ASSIGN_OR_RETURN(std::vector<float> values, checkpoint_.ReadVector(tensor.id));
    if (tensor.spec.kind == model::TensorKind::kExpertNumbers) {
      return Keep(tensor.id, std::vector<int32_t>(values.begin(), values.end()));
    }
    if (tensor.spec.kind == model::TensorKind::kNorm) {
      for (float& value : values) value += checkpoint_.model().norm_offset;
    }
    if (tensor.spec.kind == model::TensorKind::kTaps) values = ByTap(values, tensor.spec.columns);
    if (const std::vector<int64_t>& required = tensor.spec.required;
        !required.empty() &&
        !std::ranges::equal(std::as_bytes(std::span(required)), std::as_bytes(std::span(values)))) {
      return DataLoss(
          "{} in layer {}: expected the values that config.json gives, found others. Check that it "
          "belongs to these weights",
          tensor.spec.names.front(), tensor.id.layer);
    }
    return Keep(tensor.id, values);
  }

  // These matrices are by far the largest, and a buffer for all of one would cost more time than
  // reading it. Packed ones cannot be divided, so they are loaded alone, before memory fills.
  absl::Status LoadVocabulary(const Declared& tensor) {
    constexpr int kBandRows = 512;
    const MatrixFormat format = checkpoint_.Format(tensor.id);
    if (format.is_quantized()) return LoadMatrices({tensor});
    ASSIGN_OR_RETURN(std::byte * next, memory_.Take<std::byte>(device_.PackedBytes(format)));
    weights_[tensor.id].matrix = {format, next};
    const int bands = DivideRoundingUp(format.rows, kBandRows);
    MatrixReader reader(bands, [&](size_t band, HostMatrix& out) {
      const int first = static_cast<int>(band) * kBandRows;
      return checkpoint_.ReadRows(tensor.id, first, std::min(kBandRows, format.rows - first), out);
    });
    for (int band = 0; band < bands; ++band) {
      ASSIGN_OR_RETURN(const HostMatrix* const rows, reader.Next());
      device_.PackMatrix(*rows, next);
      next += device_.PackedBytes(rows->format);
      progress_.Add(rows->format.bytes());
    }
    return absl::OkStatus();
  }

  // They are read ahead of their packing.
  absl::Status LoadMatrices(const std::vector<Declared>& matrices) {
    MatrixReader reader(matrices.size(), [&](size_t index, HostMatrix& out) {
      return checkpoint_.ReadMatrix(matrices[index].id, out);
    });
    for (const Declared& matrix : matrices) {
      ASSIGN_OR_RETURN(const HostMatrix* const stored, reader.Next());
      if (matrix.spec.cuts.empty()) {
        ASSIGN_OR_RETURN(weights_[matrix.id].matrix, Pack(*stored));
      }
      for (const model::Cut& cut : matrix.spec.cuts) {
        RETURN_IF_ERROR(LoadCut(*stored, cut, matrix.id.layer));
      }
      progress_.Add(stored->format.bytes());
    }
    return absl::OkStatus();
  }

  absl::Status LoadCut(const HostMatrix& stored, const model::Cut& cut, int layer) {
    if (!cut.joined.empty()) {
      HostMatrix rows;
      checkpoint::ChooseRows(stored, cut.joined, rows);
      const model::WeightId id = {cut.role, layer};
      ASSIGN_OR_RETURN(weights_[id].matrix, Pack(rows));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(
        const std::vector<HostMatrix> pieces,
        cut.transposed
            ? CutAndTransposeRows(stored, cut.runs,
                                  TransposedEncoding(stored.format, cache_encoding_), device_)
            : CutRows(stored, cut.runs));
    std::vector<kernels::Matrix> table;
    for (const HostMatrix& piece : pieces) {
      ASSIGN_OR_RETURN(table.emplace_back(), Pack(piece));
    }
    return Keep({cut.role, layer}, table);
  }

  absl::StatusOr<kernels::Matrix> Pack(const HostMatrix& stored) {
    ASSIGN_OR_RETURN(std::byte* const packed,
                     memory_.Take<std::byte>(device_.PackedBytes(stored.format)));
    return device_.PackMatrix(stored, packed);
  }

  template <typename Value>
  absl::Status Keep(const model::WeightId& id, const std::vector<Value>& values) {
    ASSIGN_OR_RETURN(const Value* const copy, memory_.Copy(values));
    weights_[id].matrix.data = reinterpret_cast<const std::byte*>(copy);
    return absl::OkStatus();
  }

  const checkpoint::Checkpoint& checkpoint_;
  const Encoding cache_encoding_;
  kernels::Device& device_;
  ReplicatedWeights& out_;
  kernels::Arena& memory_;
  std::map<model::WeightId, Weight>& weights_;
  LoadProgress progress_;
};

absl::StatusOr<ReplicatedWeights> ReplicatedWeights::Load(const checkpoint::Checkpoint& checkpoint,
                                                          Encoding cache_encoding,
                                                          kernels::Device& device) {
  ReplicatedWeights weights(kernels::Arena(device, kernels::Device::Usage::kFilledAtOnce));
  RETURN_IF_ERROR(Loader(checkpoint, cache_encoding, device, weights).Run());
  for (const model::RopeSpec& rope : checkpoint.model().ropes) {
    ASSIGN_OR_RETURN(weights.inverse_frequencies_.emplace_back(),
                     weights.memory_.Copy(rope.inverse_frequencies));
  }
  return weights;
}

ReplicatedWeights ReplicatedWeights::ForDryRun(const checkpoint::Checkpoint& checkpoint) {
  ReplicatedWeights weights(kernels::Arena::Counter());
  for (const auto& [id, spec, copies] : ReplicatedTensors(checkpoint)) {
    const MatrixFormat format = checkpoint.Format(id);
    if (spec.kind == model::TensorKind::kHostTable) {
      weights.host_tables_.try_emplace(id.layer, kernels::HostTable{.format = format});
    } else if (spec.cuts.empty()) {
      weights.weights_[id].matrix = {format, kernels::DryAddress()};
    }
    for (const model::Cut& cut : spec.cuts) {
      weights.weights_[{cut.role, id.layer}].matrix = {checkpoint::FormatOfRows(format, cut.joined),
                                                       kernels::DryAddress()};
    }
  }
  const model::ModelTensors tensors(checkpoint.model(), checkpoint.ties_head());
  for (const model::WeightId& id : DerivedWeights(tensors, checkpoint.model())) {
    weights.weights_[id].matrix.data = kernels::DryAddress();
  }
  weights.inverse_frequencies_.assign(checkpoint.model().ropes.size(),
                                      reinterpret_cast<const float*>(kernels::DryAddress()));
  return weights;
}

uint64_t ReplicatedWeights::BytesAddedByDecoding(const checkpoint::Checkpoint& checkpoint,
                                                 Encoding cache_encoding) {
  uint64_t added = 0;
  for (const Declared& tensor : ReplicatedTensors(checkpoint)) {
    for (const model::Cut& cut : tensor.spec.cuts) {
      if (!cut.transposed) continue;
      MatrixFormat stored = checkpoint.Format(tensor.id);
      stored.rows = cut.runs.count * cut.runs.length;
      const MatrixFormat decoded = {TransposedEncoding(stored, cache_encoding), stored.rows,
                                    stored.columns};
      if (decoded.bytes() > stored.bytes()) added += decoded.bytes() - stored.bytes();
    }
  }
  return added;
}

kernels::Matrix ReplicatedWeights::TakeMatrix(const model::WeightId& id) {
  const auto weight = weights_.find(id);
  if (weight == weights_.end()) return {};
  weight->second.is_taken = true;
  return weight->second.matrix;
}

void ReplicatedWeights::CheckAllTaken() const {
  for (const auto& [id, weight] : weights_) {
    if (weight.is_taken) continue;
    FailCheck(fmt::format("layer {} takes its weight {}", id.layer, id.role).c_str(), __FILE__,
              __LINE__);
  }
}

}  // namespace conclave::worker
