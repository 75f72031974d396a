// Grouped-query attention (GQA), of which multi-head attention is the case with a KV head for each.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"
#include "model/sublayers/token_indexer.h"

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
  bool has_sinks = false;     // a logit for each head, which has no value
  bool is_gated = false;      // the sigmoid of a projection of the input multiplies each output
  bool norms_values = false;  // without a weight
  // The values are the keys before their norm's weight and RoPE, and have no projection. A cached
  // row then has a value and only the `turned_pairs` of the key that RoPE changes.
  bool values_are_keys = false;
  int turned_pairs = 0;
  TokenIndexerSpec indexer;

  // Whether each KV head caches rows as MLA does, for the kernels that select or take wide heads.
  // A row is a value and then some of a key.
  bool has_latent_rows() const { return values_are_keys || indexer.is_sparse(); }
  int latent_row_size() const {
    return head_size + (values_are_keys ? 2 * turned_pairs : head_size);
  }

  // One for each layer. It adds their ropes to `model`, and sets its context.
  static std::vector<GqaSpec> Read(const Family& family, const Config& config, int layers,
                                   ModelBasics& model);
  void Declare(const ModelBasics& model, TensorList& list) const;
  std::vector<StoreSpec> Stores(Encoding encoding) const;
};

}  // namespace conclave::model
