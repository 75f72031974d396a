// Checkpoints that a test edits in memory and then writes.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "tests/temporary_folder.h"

namespace conclave::checkpoint {

struct DraftTensor {
  std::string type;
  std::vector<uint64_t> shape;
  std::string bytes;
};

using DraftTensors = std::map<std::string, DraftTensor>;

// Bytes that depend on `seed`.
DraftTensor RandomTensor(std::string_view seed, const std::vector<uint64_t>& shape,
                         const std::string& type = "BF16");

// The length prefix, `header` and `data`.
std::string SafetensorsFile(std::string_view header, std::string_view data);
// The data starts at an odd offset.
std::string SafetensorsFile(const DraftTensors& tensors);

// A Qwen3-MoE of two layers and five experts.
class DraftCheckpoint {
 public:
  static constexpr int kLayers = 2;
  static constexpr int kExperts = 5;

  explicit DraftCheckpoint(uint64_t hidden = 12, uint64_t width = 7,
                           const std::string& type = "BF16");

  // Replaces the config's keys by those of a JSON object.
  void Configure(std::string_view json);
  void RemoveSetting(const std::string& key) { settings_.erase(key); }
  // Replaces the experts by gate_up_proj and down_proj.
  void FuseExperts(bool transposed);

  // One shard is model.safetensors. More have an index.
  void Write(int shards = 1) const;
  // Opens what has been written.
  absl::StatusOr<std::unique_ptr<Checkpoint>> Open() const;
  absl::StatusOr<std::unique_ptr<Checkpoint>> WriteAndOpen() const;

  DraftTensors tensors;
  TemporaryFolder folder;

 private:
  std::map<std::string, std::string> settings_;  // the values are JSON
};

inline std::string_view BytesOf(const HostMatrix& matrix) {
  return {reinterpret_cast<const char*>(matrix.values.data()), matrix.values.size()};
}

// "model.layers.1.mlp.experts.4.up_proj.weight"
std::string ExpertTensorName(int layer, int expert, std::string_view projection);

}  // namespace conclave::checkpoint
