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

// The norms and the connection to the streams around one sublayer, or before the head.
class Junction {
 public:
  // `place` is one of those in model/model_tensors.h.
  Junction(const std::string& place, const LayerParts& parts);

  // It has no weight if the connection norms instead.
  const kernels::Norm& input_norm() const { return input_norm_; }

  // residual += sublayer(norm(residual)).
  absl::Status Queue(const PassContext& pass, const Sublayer& sublayer, Residual residual) const;
  // Leaves the head's input in residual.rows, before its norm.
  void QueueForHead(const PassContext& pass, Residual residual) const;

 private:
  // Leaves what is read of them in `out`.
  void ReadStreams(const PassContext& pass, Rows streams, Rows returns, Rows out) const;
  void ReadGatedStreams(const PassContext& pass, Rows streams, Rows returns, Rows out) const;

  model::StreamKind kind_;
  float scale_;
  kernels::Norm input_norm_;
  kernels::Norm output_norm_;  // without a weight if there is none
  const float* residual_scale_;
  kernels::HyperConnection connection_;
  // Of gated streams.
  kernels::Norm streams_norm_;
  kernels::Matrix gate_down_;
  kernels::Matrix gate_up_;
  kernels::Matrix injection_;
};

}  // namespace conclave::worker
