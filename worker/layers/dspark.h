// What DSpark has besides its stages, which are layers like any other.
#pragma once

#include <vector>

#include "worker/layers/residual.h"

namespace conclave::worker {

// Gathers the model's streams at some layers into the context that the stages cache.
class DsparkContext {
 public:
  explicit DsparkContext(const LayerParts& parts);

  // Scratch for the means of the streams at all the taps.
  Rows TakeMeans(const PassContext& pass) const;
  // Does nothing unless the input of this layer is tapped. It overwrites residual.rows.
  void Tap(const PassContext& pass, int layer, Residual residual, Rows means) const;
  // The result is scratch.
  Rows Project(const PassContext& pass, Rows means) const;

 private:
  std::vector<int> taps_;
  Linear input_;
  kernels::Norm norm_;
};

// Adds to a row's logits according to the token before it.
struct MarkovHead {
  kernels::Matrix embedding;
  kernels::Matrix head;

  // `embedded` is room for a row of the embedding for each of the logits.
  void Add(kernels::Device& device, const int32_t* last_tokens, Rows embedded, Rows logits) const;
};

}  // namespace conclave::worker
