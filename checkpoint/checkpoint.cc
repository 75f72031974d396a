#include "checkpoint/checkpoint.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <system_error>
#include <utility>

#include "base/findings.h"
#include "base/narrow_float.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/end_tokens.h"
#include "checkpoint/files/config_file.h"
#include "checkpoint/files/tensor_store.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/format_summary.h"
#include "checkpoint/labels/label_check.h"
#include "checkpoint/manifest/manifest.h"
#include "checkpoint/manifest/prediction_block.h"
#include "checkpoint/weight_samples.h"
#include "model/describe.h"
#include "model/family_choice.h"

namespace conclave::checkpoint {
namespace {

std::vector<float> Widen(const HostMatrix& row) {
  std::vector<float> values(row.format.columns);
  if (row.format.encoding == Encoding::kFloat32) {
    std::memcpy(values.data(), row.values.data(), row.values.size());
    return values;
  }
  const auto widen = row.format.encoding == Encoding::kFloat16 ? Float16ToFloat : Bfloat16ToFloat;
  for (size_t i = 0; i < values.size(); ++i) {
    uint16_t bits = 0;
    std::memcpy(&bits, &row.values[i * sizeof(bits)], sizeof(bits));
    values[i] = widen(bits);
  }
  return values;
}

void CheckTypeLabel(const model::Config& config, Encoding stored, Findings& findings) {
  const std::optional<std::string> label = model::TypeLabel(config);
  if (label && *label != EncodingName(stored) && !IsQuantized(stored)) {
    findings.AddWarning(
        "dtype",
        fmt::format(
            "the embedding is stored as {}, though config.json says {}; the tensors are believed",
            EncodingName(stored), Printable(*label, 40)));
  }
}

// The trial's findings are dropped, so it reads the config anew.
bool TensorsFit(const model::Family& family, const std::filesystem::path& folder,
                std::string_view overrides, const TensorStore& store) {
  Findings findings;
  const absl::StatusOr<model::Config> config = ReadModelConfig(folder, overrides, findings);
  if (!config.ok()) return false;
  const model::ModelDescription model = model::DescribeModel(family, *config);
  const FormatHints hints =
      MakeHints(ReadQuantizationLabels(folder, overrides, findings), nullptr, findings);
  if (findings.has_faults()) return false;
  BuildManifest(family, *config, model, store.tensors(), hints, findings);
  return !findings.has_faults();
}

// Where the labels name two families, the tensors choose. Null after reporting a fault.
const model::Family* ChooseFamily(const std::filesystem::path& folder, std::string_view overrides,
                                  const model::Config& config, const TensorStore& store) {
  const std::vector<const model::Family*> families = model::LabelledFamilies(config);
  if (families.empty()) return nullptr;
  const model::Family* chosen = families.front();
  if (families.size() > 1 && TensorsFit(*families.back(), folder, overrides, store)) {
    if (TensorsFit(*chosen, folder, overrides, store)) {
      config.Reject("model_type", fmt::format("that of {}, as in architectures (the tensors would "
                                              "suit either family)",
                                              chosen->name));
      return nullptr;
    }
    chosen = families.back();
  }
  return model::AcceptLabels(*chosen, config) ? chosen : nullptr;
}

class FolderCheckpoint final : public Checkpoint {
 public:
  FolderCheckpoint(const std::filesystem::path& folder, Findings& findings)
      : store_(folder, findings) {}

  absl::Status Load(const std::filesystem::path& folder, const model::Config& config,
                    const OpenOptions& options, Findings& findings) {
    const model::Family* family = ChooseFamily(folder, options.config_overrides, config, store_);
    if (family == nullptr) return findings.Verdict();
    model_ = model::DescribeModel(
        *family, config,
        options.prediction_block ? FindPredictionBlock(*family, config, &store_.tensors(), findings)
                                 : model::PredictionBlock::kNone);
    end_tokens_ = ReadEndTokens(folder, config, model_.vocabulary_size, findings);
    const QuantizationLabels labels =
        ReadQuantizationLabels(folder, options.config_overrides, findings);
    // After a fault in the files or the config, the manifest would only list its consequences.
    RETURN_IF_ERROR(findings.Verdict());

    const FormatHints hints = MakeHints(labels, options.headers_only ? nullptr : &store_, findings);
    manifest_ = BuildManifest(*family, config, model_, store_.tensors(), hints, findings);
    RETURN_IF_ERROR(findings.Verdict());

    const Encoding stored = Format({model::kEmbedding}).encoding;
    // Only a model that was released in float16 is known to stay within its range.
    model_.narrow_type = stored == Encoding::kFloat16 ? Encoding::kFloat16 : Encoding::kBfloat16;
    CheckTypeLabel(config.TextModel(), stored, findings);
    const model::ModelTensors tensors(model_, ties_head());
    CheckLabels(labels, options.quantization, manifest_, tensors, findings);
    warnings_ = findings.Warnings();
    notices_ = findings.Notices();
    for (const auto& [id, matrix] : manifest_) {
      const bool stays = tensors.Find(id).kind == model::TensorKind::kHostTable;
      uint64_t& held = id.expert == model::WeightId::kNone ? replicated_bytes_ : expert_bytes_;
      (stays ? host_table_bytes_ : held) += matrix->format().bytes();
    }
    return findings.Verdict();
  }

  const model::ModelDescription& model() const override { return model_; }
  std::vector<int32_t> end_tokens() const override { return end_tokens_; }
  const std::vector<std::string>& warnings() const override { return warnings_; }
  const std::vector<std::string>& notices() const override { return notices_; }
  std::string fingerprint() const override {
    return Fingerprint(model_, manifest_, samples_.Take(manifest_, store_));
  }
  bool ties_head() const override { return !manifest_.contains({model::kHead}); }
  uint64_t replicated_bytes() const override { return replicated_bytes_; }
  uint64_t expert_bytes() const override { return expert_bytes_; }
  uint64_t host_table_bytes() const override { return host_table_bytes_; }
  std::filesystem::path folder() const override { return store_.folder(); }
  uint64_t bytes_read() const override { return store_.bytes_read(); }

  std::vector<FormatUse> formats() const override {
    return SummarizeFormats(manifest_, model::ModelTensors(model_, ties_head()));
  }

  std::vector<Encoding> matrix_encodings() const override {
    std::set<Encoding> encodings;
    const model::ModelTensors tensors(model_, ties_head());
    for (const auto& [id, matrix] : manifest_) {
      if (tensors.Find(id).kind == model::TensorKind::kMatrix)
        encodings.insert(matrix->format().encoding);
    }
    return {encodings.begin(), encodings.end()};
  }

  MatrixFormat Format(const model::WeightId& id) const override { return Find(id).format(); }

  absl::Status ReadMatrix(const model::WeightId& id, HostMatrix& out) const override {
    RETURN_IF_ERROR(Find(id).Read(store_, out));
    return samples_.Verify(id, store_);
  }

  absl::Status ReadRows(const model::WeightId& id, int first, int count,
                        HostMatrix& out) const override {
    return ReadFloatRows(Find(id), store_, first, count, out);
  }

  absl::StatusOr<std::vector<float>> ReadVector(const model::WeightId& id) const override {
    HostMatrix row;
    RETURN_IF_ERROR(ReadMatrix(id, row));
    CONCLAVE_CHECK(row.format.rows == 1);
    return Widen(row);
  }

  absl::StatusOr<MappedTable> MapTable(const model::WeightId& id) const override {
    const std::vector<const Tensor*> tensors = Find(id).tensors();
    MappedTable table;
    ASSIGN_OR_RETURN(table.values, store_.Map(*tensors.front()));
    if (tensors.size() > 1) {
      ASSIGN_OR_RETURN(table.scales, store_.Map(*tensors.back()));
    }
    RETURN_IF_ERROR(samples_.Verify(id, store_));
    return table;
  }

 private:
  const StoredMatrix& Find(const model::WeightId& id) const {
    const auto entry = manifest_.find(id);
    CONCLAVE_CHECK(entry != manifest_.end());
    return *entry->second;
  }

  TensorStore store_;
  model::ModelDescription model_;
  std::vector<int32_t> end_tokens_;
  Manifest manifest_;
  mutable WeightSamples samples_;
  std::vector<std::string> warnings_;
  std::vector<std::string> notices_;
  uint64_t replicated_bytes_ = 0;
  uint64_t expert_bytes_ = 0;
  uint64_t host_table_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::Open(const std::filesystem::path& folder,
                                                             const OpenOptions& options) {
  std::error_code error;
  // Weights are read long after this, perhaps from another working directory.
  const std::filesystem::path absolute = std::filesystem::absolute(folder, error);
  if (!std::filesystem::is_directory(absolute, error)) {
    return NotFound("expected a model's folder at {}, found none", Printable(folder.string()));
  }

  Findings findings;
  const absl::StatusOr<model::Config> config =
      ReadModelConfig(absolute, options.config_overrides, findings);
  if (absl::IsNotFound(config.status())) {
    if (std::filesystem::exists(absolute / "adapter_config.json", error)) {
      return NotFound("expected a model in {}, found only an adapter. Merge it into its base model",
                      Printable(folder.string()));
    }
    return NotFound("expected a config.json in {}, found none. Name the folder that holds it",
                    Printable(folder.string()));
  }
  if (!config.ok()) {
    findings.AddFault("config", fmt::format("{}. Correct the file, or download it again",
                                            Message(config.status())));
    return findings.Verdict();
  }
  auto checkpoint = std::make_unique<FolderCheckpoint>(absolute, findings);
  RETURN_IF_ERROR(checkpoint->Load(absolute, *config, options, findings));
  return checkpoint;
}

}  // namespace conclave::checkpoint
