// Multi-head latent attention (MLA), as in DeepSeek V2 and V3. A position caches one row, which all
// heads share: a latent, in which each head's key and value are linear, and then the rotary
// channels that end every head's key.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"
#include "model/sublayers/token_indexer.h"

namespace conclave::model {

struct MlaSpec {
  int heads = 0;
  int query_rank = 0;   // `q_lora_rank`, of the bottleneck before the queries; 0 if there is none
  int latent_size = 0;  // `kv_lora_rank`
  int rotary_size = 0;  // `qk_rope_head_dim`
  int key_size = 0;     // `qk_nope_head_dim`
  int value_size = 0;   // `v_head_dim`
  float score_scale = 1;
  int rope = 0;  // an index into ModelBasics::ropes, or kNoRope
  // Of the norms within. It is usually as in DeepSeek's code, whatever rms_norm_eps says.
  float norm_epsilon = 1e-6F;
  TokenIndexerSpec indexer;

  int row_size() const { return latent_size + rotary_size; }
  int query_size() const { return key_size + rotary_size; }

  // One for each layer. It adds their ropes to `model`, and sets its context.
  static std::vector<MlaSpec> Read(const Family& family, const Config& config, int layers,
                                   ModelBasics& model);
  void Declare(const ModelBasics& model, TensorList& list) const;
  std::vector<StoreSpec> Stores(Encoding encoding) const;
};

}  // namespace conclave::model
