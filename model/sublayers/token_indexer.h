// The indexer of sparse attention (DSA). It ranks the earlier tokens, or pools of them, by small
// keys of its own, and GQA or MLA then attends only to the best.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

struct TokenIndexerSpec {
  // Of the LayerNorm on the keys.
  static constexpr float kNormEpsilon = 1e-6F;

  IndexerKind kind = IndexerKind::kNone;  // without one, attention is dense
  int heads = 0;
  int head_size = 0;
  int pool = 1;  // tokens to a key, a power of two. Those of an unfinished pool are always seen
  int chosen_pools = 0;
  RotaryPairing pairing = RotaryPairing::kHalves;  // of a key's first channels
  bool reuses_choice = false;  // that of the latest layer with an indexer of its own

  bool is_sparse() const { return kind != IndexerKind::kNone; }
  bool chooses() const { return is_sparse() && !reuses_choice; }

  // One for each layer. It makes room in `model` for their choices.
  static std::vector<TokenIndexerSpec> Read(const Family& family, const Config& config, int layers,
                                            int rotary_size, ModelBasics& model);
  // The queries are projected from `query_inputs` channels.
  void Declare(const ModelBasics& model, int query_inputs, TensorList& list) const;
  void AddStores(Encoding encoding, std::vector<StoreSpec>& stores) const;
};

}  // namespace conclave::model
