// What fills the residual before the first layer of a pass.
#pragma once

#include <cstdint>

#include "worker/layers/residual.h"

namespace conclave::worker {

class Embedding {
 public:
  explicit Embedding(const LayerParts& parts)
      : table_(parts.Matrix(model::kEmbedding)),
        scale_(parts.model.embedding_scale),
        first_stream_weights_(parts.Values("first_stream_weights")) {}

  const kernels::Matrix& table() const { return table_; }

  void LookUp(const PassContext& pass, Rows out) const {
    pass.device.Embed(table_, pass.tokens, scale_, out);
  }
  void Queue(const PassContext& pass, Residual residual) const;

 private:
  kernels::Matrix table_;
  float scale_;
  const float* first_stream_weights_;  // null unless the streams lag
};

// An MTP block's: it joins each token with the state that the pass before left in the residual.
class MtpInput {
 public:
  MtpInput(const Embedding& embedding, const LayerParts& parts);

  // Row i takes the state of row state_rows[i]. `final_norm` is the one that followed that pass.
  void Queue(const PassContext& pass, const int32_t* state_rows, kernels::Norm final_norm,
             Residual residual) const;

 private:
  // The two forms of model::PredictionBlock.
  void Concatenate(const PassContext& pass, const int32_t* state_rows, kernels::Norm final_norm,
                   Rows residual) const;
  void SumInStreams(const PassContext& pass, const int32_t* state_rows, Residual residual) const;

  Embedding embedding_;
  model::PredictionBlock form_;
  bool norms_all_streams_;
  kernels::Norm token_norm_;
  kernels::Norm state_norm_;
  Linear input_;  // or else the next two
  Linear token_input_;
  Linear state_input_;
};

}  // namespace conclave::worker
