// What a model computes, as data. A family fills this in from config.json, and the worker runs it
// without knowing the family.
#pragma once

#include <variant>
#include <vector>

#include "model/common/model_basics.h"
#include "model/sublayers/compressed_attention.h"
#include "model/sublayers/dense_mlp.h"
#include "model/sublayers/gqa.h"
#include "model/sublayers/mla.h"
#include "model/sublayers/moe.h"

namespace conclave::model {

// Each kind of sublayer has a file here and one in worker/layers, under the same name.
using AttentionSpec = std::variant<GqaSpec, MlaSpec, CompressedAttentionSpec>;
using MlpSpec = std::variant<DenseMlpSpec, MoeSpec>;

struct LayerSpec {
  AttentionSpec attention;
  MlpSpec mlp;

  // Null for a dense layer.
  const MoeSpec* moe() const { return std::get_if<MoeSpec>(&mlp); }
  std::vector<StoreSpec> Stores(Encoding encoding) const {
    return std::visit([&](const auto& spec) { return spec.Stores(encoding); }, attention);
  }
};

struct ModelDescription : ModelBasics {
  std::vector<LayerSpec> layers;

  // All but an MTP block.
  int main_layers() const {
    return static_cast<int>(layers.size()) - (has_prediction_block() ? 1 : 0);
  }
};

}  // namespace conclave::model
