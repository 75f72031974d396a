// Linear attention: Gated DeltaNet, and Kimi's delta attention (KDA). In place of a KV cache that
// grows, each head has a state of fixed size; kernels/recurrent_operations.h has the recurrence.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

struct LinearAttentionSpec {
  LinearKind kind = LinearKind::kDeltaNet;
  int key_heads = 0;
  int value_heads = 0;
  int key_size = 0;
  int value_size = 0;
  int taps = 0;           // of the convolution on the queries, keys and values
  float least_decay = 0;  // `gate_lower_bound`; 0 if a decay is a softplus
  GateFunction output_gate = GateFunction::kSilu;

  // KDA's decays are by key channel, and they and its output gates come through low-rank pairs.
  bool is_kda() const { return kind == LinearKind::kKda; }
  int keys() const { return key_heads * key_size; }
  int values() const { return value_heads * value_size; }
  int decays() const { return is_kda() ? value_heads * key_size : value_heads; }
  // The roles and widths of the projections that are convolved: one for all three, or one for each.
  std::vector<std::pair<std::string, int>> Convolved() const;

  // One for each of the model's own layers, and empty for one with attention.
  static std::vector<std::optional<LinearAttentionSpec>> Read(const Family& family,
                                                              const Config& config, int layers);
  void Declare(const ModelBasics& model, TensorList& list) const;
  std::vector<StoreSpec> Stores(Encoding encoding) const;
};

}  // namespace conclave::model
