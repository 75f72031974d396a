// A gated MLP (SwiGLU or GeGLU) that every token passes through.
#pragma once

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"
#include "model/common/size_limits.h"

namespace conclave::model {

struct DenseMlpSpec {
  int width = 0;

  static DenseMlpSpec Read(const Family& family, const Config& config) {
    return {config.Integer("intermediate_size", kWidths, family.defaults.dense_width)};
  }
  void Declare(const ModelBasics& model, TensorList& list) const {
    list.mlps.push_back({.width = width, .names = model.names.dense_mlp, .part = "mlp"});
  }
};

}  // namespace conclave::model
