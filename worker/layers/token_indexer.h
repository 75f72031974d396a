// The indexer of sparse GQA and MLA.
#pragma once

#include <cstdint>

#include "worker/layers/sublayer.h"

namespace conclave::worker {

class TokenIndexer {
 public:
  // `rope` is its layer's, and turns the first channels of its heads.
  TokenIndexer(const model::TokenIndexerSpec& spec, int rope, const LayerParts& parts);

  // Stores the step's keys, and returns each row's choice: null in a dense layer. The queries are
  // projected from `query_inputs`.
  const int32_t* Select(const PassContext& pass, Rows in, Rows query_inputs) const;
  // Completes the geometry of its layer's attention.
  void AddShapes(kernels::LatentGeometry geometry, kernels::SelfCheckShapes& shapes) const;

 private:
  // Leaves the keys normed and rotated, unless they are pooled first.
  void ProjectKeys(const PassContext& pass, Rows in, Rows keys, Rows gates, Rows weights) const;

  const model::TokenIndexerSpec spec_;
  const int rope_;
  const Linear query_;
  const kernels::Norm query_norm_;
  const Linear key_;
  const kernels::HeadNorm key_norm_;  // a LayerNorm, unless the compressor norms instead
  const Linear weights_;
  const Linear gates_;
  kernels::Compressor compressor_;
};

}  // namespace conclave::worker
