// What a model computes, as data. A family fills this in from config.json, and the worker runs it
// without knowing the family.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "model/common/model_basics.h"
#include "model/sublayers/compressed_attention.h"
#include "model/sublayers/dense_mlp.h"
#include "model/sublayers/gqa.h"
#include "model/sublayers/linear_attention.h"
#include "model/sublayers/mla.h"
#include "model/sublayers/moe.h"
#include "model/sublayers/ngram_embedding.h"

namespace conclave::model {

// Each kind of sublayer has a file here and one in worker/layers, under the same name.
using AttentionSpec = std::variant<GqaSpec, MlaSpec, CompressedAttentionSpec, LinearAttentionSpec>;
using MlpSpec = std::variant<DenseMlpSpec, MoeSpec>;

struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;
  std::optional<NgramEmbeddingSpec> ngrams;  // is added to the streams before both

  // Null for a dense layer.
  const MoeSpec* moe() const { return std::get_if<MoeSpec>(&mlp); }
  std::vector<StoreSpec> Stores(Encoding encoding) const {
    std::vector<StoreSpec> stores =
        std::visit([&](const auto& spec) { return spec.Stores(encoding); }, attention);
    if (ngrams) ngrams->AddStores(stores);
    return stores;
  }
};

struct ModelDescription : ModelBasics {
  std::vector<LayerSpec> layers;

  // All but a drafter's.
  int main_layers() const { return static_cast<int>(layers.size()) - draft_layers(); }
};

}  // namespace conclave::model
