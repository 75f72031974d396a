// The residual, and how a sublayer is joined to it.
#pragma once

#include <string>

#include "worker/layers/sublayer.h"

namespace conclave::worker {

// It is float32 on every device, since each layer adds to it.
struct Residual {
  Rows rows;
  // With hyper-connections the residual is these streams, end to end in each row. `rows` then holds
  // what a sublayer or the head reads of them, and what the sublayer gives back.
  Rows streams;

  bool has_streams() const { return streams.width > 0; }
};

// The norms and the hyper-connection around one sublayer, or before the head.
class Junction {
 public:
  // `place` is one of those in model/model_tensors.h.
  Junction(const std::string& place, const LayerParts& parts);

  const kernels::Norm& input_norm() const { return input_norm_; }

  // residual += sublayer(norm(residual)).
  absl::Status Queue(const PassContext& pass, const Sublayer& sublayer, Residual residual) const;
  // Leaves the head's input in residual.rows, before its norm.
  void QueueForHead(const PassContext& pass, Residual residual) const;

 private:
  float scale_;
  kernels::Norm input_norm_;
  kernels::Norm output_norm_;  // without a weight if there is none
  kernels::HyperConnection connection_;
};

}  // namespace conclave::worker
