// Adds the embeddings of hashed n-grams to the residual streams.
#pragma once

#include "worker/layers/sublayer.h"

namespace conclave::worker {

class NgramEmbedding {
 public:
  NgramEmbedding(const model::NgramEmbeddingSpec& spec, const LayerParts& parts);

  void Queue(const PassContext& pass, Rows streams) const;
  void AddShapes(kernels::SelfCheckShapes& shapes) const;

 private:
  kernels::NgramLookup lookup_;  // without a step's tokens
  Linear keys_;
  Linear value_;
  kernels::NgramGate gate_;  // likewise
  kernels::Norm norm_;       // before the convolution
  kernels::Convolution convolution_;
};

}  // namespace conclave::worker
