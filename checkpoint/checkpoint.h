// A model folder whose every needed tensor has been found and checked.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/matrix_format.h"
#include "checkpoint/files/open_file.h"
#include "model/model_description.h"

namespace conclave::checkpoint {

// The matrices of one kind that are stored in one way.
struct FormatUse {
  std::string kind;    // such as "attention" or "experts"
  std::string format;  // for people, such as "AutoAWQ GEMM, 4-bit, groups of 128"
  uint64_t matrices = 0;
  uint64_t bytes = 0;
};

// A matrix where it lies in its file: rows of plain floats or of FP8, with no padding.
struct MappedTable {
  MappedBytes values;
  MappedBytes scales;  // as HostMatrix has them
};

struct OpenOptions {
  // What --quantization says. A name that the tensors contradict gets a warning.
  std::string quantization;
  // The files hold true headers but no data, so nothing is concluded from a tensor's values.
  bool headers_only = false;
  // Include the model's drafter: its MTP block, or DSpark. If there is none, a notice says so.
  bool prediction_block = false;
  // What --hf-overrides says. See ReadModelSettings.
  std::string config_overrides;
};

// All methods are safe to call from several threads.
class Checkpoint {
 public:
  // Reads the configs and the tensor headers, and of the weights only a few samples. For a
  // checkpoint that cannot be loaded, the error is the whole diagnosis: a few lines, with like
  // faults counted together.
  static absl::StatusOr<std::unique_ptr<Checkpoint>> Open(const std::filesystem::path& folder,
                                                          const OpenOptions& options = {});

  // Reads config.json alone, and makes up weights that spread tokens over the experts.
  static absl::StatusOr<std::unique_ptr<Checkpoint>> OpenDummy(const std::filesystem::path& folder,
                                                               const OpenOptions& options = {});

  // Reads config.json alone, and estimates each weight's format from it. No matrix can be read.
  static absl::StatusOr<std::unique_ptr<Checkpoint>> OpenConfig(const std::filesystem::path& folder,
                                                                const OpenOptions& options = {});

  virtual ~Checkpoint() = default;

  virtual const model::ModelDescription& model() const = 0;
  // Those of config.json and of generation_config.json, in rising order.
  virtual std::vector<int32_t> end_tokens() const = 0;
  // One line each: where the config disagrees with the tensors, and which was believed.
  virtual const std::vector<std::string>& warnings() const = 0;
  // One line each: what was set aside or assumed.
  virtual const std::vector<std::string>& notices() const = 0;
  // Equal for two copies of a checkpoint, whatever their folders. It covers the description,
  // each weight's format, and a small sample of the weights' values.
  virtual std::string fingerprint() const = 0;

  // Whether model::kEmbedding serves as the head too. There is then no model::kHead.
  virtual bool ties_head() const = 0;
  // The stored size of the weights that every rank holds, and of all routed experts.
  virtual uint64_t replicated_bytes() const = 0;
  virtual uint64_t expert_bytes() const = 0;
  // Of the tables that stay in host memory, which those two leave out.
  virtual uint64_t host_table_bytes() const = 0;
  // Covers every matrix.
  virtual std::vector<FormatUse> formats() const = 0;
  // Each encoding that some matrix has, once.
  virtual std::vector<Encoding> matrix_encodings() const = 0;

  // For the rest, `id` must be a weight that model() calls for.
  // Reading may show that a permutation is not needed; nothing else in a format changes.
  virtual MatrixFormat Format(const model::WeightId& id) const = 0;
  // Reads no other expert's bytes, even out of a tensor that holds many.
  // `out` keeps its capacity, so that one buffer can serve a whole load.
  virtual absl::Status ReadMatrix(const model::WeightId& id, HostMatrix& out) const = 0;
  // The same for `count` rows from `first` on. The matrix must be of plain floats.
  virtual absl::Status ReadRows(const model::WeightId& id, int first, int count,
                                HostMatrix& out) const = 0;
  virtual absl::StatusOr<std::vector<float>> ReadVector(const model::WeightId& id) const = 0;
  // For model::TensorKind::kHostTable.
  virtual absl::StatusOr<MappedTable> MapTable(const model::WeightId& id) const = 0;
  // Empty if the weights are made up.
  virtual std::filesystem::path folder() const = 0;
  // The total over all reads so far.
  virtual uint64_t bytes_read() const = 0;
};

}  // namespace conclave::checkpoint
