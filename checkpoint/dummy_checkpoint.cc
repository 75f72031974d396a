// A checkpoint with a config's shapes and no files: with made-up weights, for measuring speed and
// memory, or with only their sizes, for planning.

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <map>
#include <utility>

#include "base/findings.h"
#include "base/status.h"
#include "base/word_list.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/dummy_matrices.h"
#include "checkpoint/files/config_file.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/format_estimate.h"
#include "checkpoint/manifest/prediction_block.h"
#include "model/describe.h"
#include "model/families.h"
#include "model/model_tensors.h"

namespace conclave::checkpoint {
namespace {

struct Outline {
  const model::Family* family = nullptr;
  model::ModelDescription model;
  bool ties_head = false;
  QuantizationLabels labels;
  Encoding float_type = Encoding::kBfloat16;  // as the config says
  std::vector<std::string> warnings;
  std::vector<std::string> notices;
};

absl::StatusOr<Outline> ReadOutline(const std::filesystem::path& folder,
                                    const OpenOptions& options) {
  Findings findings;
  ASSIGN_OR_RETURN(const model::Config config,
                   ReadModelConfig(folder, options.config_overrides, findings));
  Outline outline = {.family = model::FindFamily(config)};
  if (outline.family == nullptr) return findings.Verdict();
  const model::Family& family = *outline.family;
  outline.model = model::DescribeModel(family, config,
                                       options.prediction_block
                                           ? FindPredictionBlock(family, config, nullptr, findings)
                                           : model::PredictionBlock::kNone);
  outline.ties_head = model::MayTieHead(family, config);
  outline.labels = ReadQuantizationLabels(folder, options.config_overrides, findings);
  const std::optional<Encoding> type =
      FindEncoding(model::TypeLabel(config.TextModel()).value_or(""));
  if (type && !IsQuantized(*type)) outline.float_type = *type;
  RETURN_IF_ERROR(findings.Verdict());
  outline.warnings = findings.Warnings();
  outline.notices = findings.Notices();
  return outline;
}

// Gains are 1, and the rest 0. The taps of a convolution add up to about 1.
float DummyValue(std::string_view role, model::TensorKind kind, float norm_offset) {
  if (kind == model::TensorKind::kNorm) return 1 - norm_offset;
  if (kind == model::TensorKind::kTaps) return 0.25F;
  // Twice over, these bits make a multiplier of 57 bits.
  if (kind == model::TensorKind::kIntegers) return std::bit_cast<float>(0x0111A2B3U);
  return IsListed(role, "output_norm, router_norm, expert_scales, mlp_residual_scale") ? 1 : 0;
}

enum class Values : uint8_t { kRandom, kNone };
using FormatRule = std::function<MatrixFormat(const model::ModelTensors::Entry& matrix)>;

class DummyCheckpoint final : public Checkpoint {
 public:
  // `format_of` is used only here.
  DummyCheckpoint(const Outline& outline, const FormatRule& format_of, Values values)
      : model_(outline.model),
        ties_head_(outline.ties_head),
        values_(values),
        warnings_(outline.warnings),
        notices_(outline.notices) {
    const model::ModelTensors tensors(model_, ties_head_);
    for (const model::ModelTensors::Entry& entry : tensors.entries()) Add(entry, format_of);
  }

  void AddNotice(std::string notice) { notices_.push_back(std::move(notice)); }

  const model::ModelDescription& model() const override { return model_; }
  std::vector<int32_t> end_tokens() const override { return {}; }
  const std::vector<std::string>& warnings() const override { return warnings_; }
  const std::vector<std::string>& notices() const override { return notices_; }
  std::string fingerprint() const override {
    return Fingerprint(model_, {}, fmt::format("{} {}", replicated_bytes_, expert_bytes_));
  }
  bool ties_head() const override { return ties_head_; }
  uint64_t replicated_bytes() const override { return replicated_bytes_; }
  uint64_t expert_bytes() const override { return expert_bytes_; }
  uint64_t host_table_bytes() const override { return host_table_bytes_; }
  std::filesystem::path folder() const override { return {}; }
  uint64_t bytes_read() const override { return 0; }

  std::vector<FormatUse> formats() const override {
    std::vector<FormatUse> uses;
    for (const auto& [encoding, use] : formats_) uses.push_back(use);
    return uses;
  }

  std::vector<Encoding> matrix_encodings() const override {
    std::vector<Encoding> encodings;
    for (const auto& [encoding, use] : formats_) encodings.push_back(encoding);
    return encodings;
  }

  MatrixFormat Format(const model::WeightId& id) const override { return Find(id).format; }

  absl::Status ReadMatrix(const model::WeightId& id, HostMatrix& out) const override {
    return ReadRows(id, 0, Format(id).rows, out);
  }

  absl::Status ReadRows(const model::WeightId& id, int first, int count,
                        HostMatrix& out) const override {
    if (values_ == Values::kNone) return FailedPrecondition("a config alone has no weights");
    out.format = Format(id);
    out.format.rows = count;
    matrices_.Fill(id, first, out);
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<float>> ReadVector(const model::WeightId& id) const override {
    const auto& [kind, format, required] = Find(id);
    std::vector<float> values(format.columns, DummyValue(id.role, kind, model_.norm_offset));
    if (!required.empty()) std::memcpy(values.data(), required.data(), format.bytes());
    if (kind == model::TensorKind::kExpertNumbers) {
      const int experts = model_.layers[id.layer].moe()->experts;
      for (int at = 0; at < format.columns; ++at) values[at] = static_cast<float>(at % experts);
    }
    return values;
  }

  absl::StatusOr<MappedTable> MapTable(const model::WeightId& id) const override {
    if (values_ == Values::kNone) return FailedPrecondition("a config alone has no weights");
    return DummyTable(Format(id));
  }

 private:
  struct Weight {
    model::TensorKind kind;
    MatrixFormat format;
    std::vector<int64_t> required;
  };

  // Expert 0 stands for all of its layer's.
  const Weight& Find(const model::WeightId& id) const {
    return weights_.at({id.role, id.layer, std::min(id.expert, 0)});
  }

  void Add(const model::ModelTensors::Entry& entry, const FormatRule& format_of) {
    const auto& [id, spec, copies] = entry;
    if (!spec.is_matrix()) {
      const int words = spec.kind == model::TensorKind::kIntegers ? 2 : std::max(spec.rows, 1);
      weights_[id] = {spec.kind, {Encoding::kFloat32, 1, words * spec.columns}, spec.required};
      replicated_bytes_ += Format(id).bytes();
      return;
    }
    MatrixFormat format = format_of(entry);
    if (spec.kind == model::TensorKind::kHostTable) {
      // Each row has scales of its own.
      format.group.rows = std::min(format.group.rows, 1);
      if (format.is_quantized()) format.group.scale_type = ScaleType::kExponent;
      host_table_bytes_ += format.bytes();
      if (values_ == Values::kRandom) format.rows = std::min(format.rows, kDummyTableRows);
    } else {
      if (values_ == Values::kRandom) matrices_.Prepare(id.role, format);
      (entry.is_routed() ? expert_bytes_ : replicated_bytes_) += format.bytes() * copies;
    }
    weights_[id] = {spec.kind, format};
    FormatUse& use = formats_[format.encoding];
    use = {.kind = "any",
           .format = fmt::format("{}, {}", EncodingName(format.encoding),
                                 values_ == Values::kRandom ? "random" : "estimated"),
           .matrices = use.matrices + copies,
           .bytes = use.bytes + format.bytes() * copies};
  }

  model::ModelDescription model_;
  bool ties_head_;
  Values values_;
  std::vector<std::string> warnings_;
  std::vector<std::string> notices_;
  std::map<model::WeightId, Weight> weights_;
  std::map<Encoding, FormatUse> formats_;
  DummyMatrices matrices_;
  uint64_t replicated_bytes_ = 0;
  uint64_t expert_bytes_ = 0;
  uint64_t host_table_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::OpenDummy(
    const std::filesystem::path& folder, const OpenOptions& options) {
  ASSIGN_OR_RETURN(const Outline outline, ReadOutline(folder, options));
  auto checkpoint = std::make_unique<DummyCheckpoint>(
      outline, std::bind_front(DummyFormat, std::cref(outline.labels)), Values::kRandom);
  checkpoint->AddNotice("the weights are random, so the output means nothing");
  if (!outline.labels.file.empty() && checkpoint->formats().size() == 1) {
    checkpoint->AddNotice(fmt::format(
        "they are bfloat16, since the quantization in {} has no dummy form", outline.labels.file));
  }
  return checkpoint;
}

absl::StatusOr<std::unique_ptr<Checkpoint>> Checkpoint::OpenConfig(
    const std::filesystem::path& folder, const OpenOptions& options) {
  ASSIGN_OR_RETURN(Outline outline, ReadOutline(folder, options));
  if (outline.float_type == Encoding::kFloat16) outline.model.narrow_type = Encoding::kFloat16;
  const FormatEstimate estimate(outline.labels, outline.float_type);
  auto checkpoint = std::make_unique<DummyCheckpoint>(
      outline, std::bind_front(&FormatEstimate::Of, &estimate), Values::kNone);
  checkpoint->AddNotice(
      "the sizes are estimated from config.json alone; no weight, tokenizer or chat flag was "
      "checked");
  if (!estimate.understands_labels()) {
    checkpoint->AddNotice(
        fmt::format("they are those of floats, since {} does not give the width "
                    "of its quantization",
                    outline.labels.file));
  }
  return checkpoint;
}

}  // namespace conclave::checkpoint
