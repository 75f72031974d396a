// The comparison with the CPU that a device must pass before it serves.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/status.h>

#include "base/encoding.h"
#include "base/matrix_format.h"
#include "kernels/device.h"

namespace conclave::kernels {

struct AttentionGeometry {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;
  bool has_sinks = false;

  bool operator==(const AttentionGeometry&) const = default;
};

// A layer that uses kernels/latent_operations.h.
struct LatentGeometry {
  int heads = 0;
  int width = 0;  // of a cached row
  int rotary_size = 0;
  int value_width = 0;
  int window = 0;
  bool has_sinks = false;
  int ratio = 0;  // tokens to a compressed entry; 0 if there are none
  int runs_per_entry = 1;
  int index_heads = 0;  // 0 if entries are not selected
  int index_width = 0;
  int chosen_entries = 0;
  int pool = 0;  // unless it is 0, the selection is among the recent rows, in pools of so many
  int candidate_rows = 0;       // in a block of a two-level search; 0 if there is none
  bool is_microscaled = false;  // whether FP8 stands for DeepSeek V4.1's formats
  bool has_own_rows = false;

  bool operator==(const LatentGeometry&) const = default;
};

// A layer that uses the delta rule.
struct DeltaGeometry {
  int heads_per_key = 0;
  int key_size = 0;
  int value_size = 0;
  bool decays_by_channel = false;
  float least_decay = 0;

  bool operator==(const DeltaGeometry&) const = default;
};

// What a model uses, as far as that selects kernels. Repeated entries are checked once.
struct SelfCheckShapes {
  std::vector<Encoding> weight_encodings;
  Encoding cache_encoding = Encoding::kBfloat16;
  std::vector<AttentionGeometry> attention;
  std::vector<LatentGeometry> latent_attention;
  int streams = 0;  // of its hyper-connections, if it has any
  std::vector<DeltaGeometry> delta_rules;
  std::vector<MatrixFormat> ngram_tables;
  bool has_gates = false;  // whether it uses kernels/gate_operations.h
};

// Runs every operation on small inputs, on `device` and on the CPU, at sizes that reach each of the
// kernels behind it. The error names the first whose results differ by more than rounding explains.
absl::Status CompareWithCpu(Device& device, const SelfCheckShapes& shapes);

// The same for the shapes' attention alone, and with no advice.
absl::Status CompareAttentionWithCpu(Device& device, const SelfCheckShapes& shapes);

enum class MultiplyKind : uint8_t { kDense, kGrouped };

// The same for multiplies of many rows by FP8 weights in blocks of 128 x 128. Their activations
// lose nothing in FP8, given a scale for each 128 columns.
absl::Status CompareFloat8WithCpu(Device& device, MultiplyKind kind);

}  // namespace conclave::kernels
