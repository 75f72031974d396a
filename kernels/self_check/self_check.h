// The comparison with the CPU that a device must pass before it serves.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/status.h>

#include "base/encoding.h"
#include "kernels/device.h"

namespace conclave::kernels {

struct AttentionGeometry {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  int window = 0;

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

  bool operator==(const LatentGeometry&) const = default;
};

// What a model uses, as far as that selects kernels. Repeated entries are checked once.
struct SelfCheckShapes {
  std::vector<Encoding> weight_encodings;
  Encoding cache_encoding = Encoding::kBfloat16;
  std::vector<AttentionGeometry> attention;
  std::vector<LatentGeometry> latent_attention;
  int streams = 0;  // of its hyper-connections, if it has any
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
