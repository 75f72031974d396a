// Grouped-query attention (GQA), of which multi-head attention is the case with a KV head for each.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

struct GqaSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float score_scale = 1;
  int window = 0;  // how many positions a token sees, itself included; 0 means all
  int rope = 0;    // an index into ModelBasics::ropes
  QkNorm qk_norm = QkNorm::kNone;
  bool has_biases = false;  // on the queries, keys and values
  bool has_output_bias = false;

  // One for each layer. It adds their ropes to `model`, and sets its context.
  static std::vector<GqaSpec> Read(const Family& family, const Config& config, int layers,
                                   ModelBasics& model);
  void Declare(const ModelBasics& model, TensorList& list) const;
  std::vector<StoreSpec> Stores(Encoding encoding) const;
};

}  // namespace conclave::model
