#include "worker/layers/pass_input.h"

#include <array>

namespace conclave::worker {
namespace {

void CopyToStreams(const PassContext& pass, Residual residual) {
  const auto [rows, streams] = residual;
  pass.device.latent().CopyRuns({rows.data, rows.width, 0, rows.type},
                                {pass.rows, streams.width / rows.width, rows.width},
                                {streams.data, streams.width, rows.width, streams.type});
}

}  // namespace

void Embedding::Queue(const PassContext& pass, Residual residual) const {
  LookUp(pass, residual.rows);
  if (residual.has_streams()) CopyToStreams(pass, residual);
  if (first_stream_weights_ == nullptr) return;
  const int streams = residual.streams.width / residual.rows.width;
  pass.device.latent().CopyRuns({const_cast<float*>(first_stream_weights_)},
                                {pass.rows, 1, streams}, {pass.handover.stream_weights, streams});
}

MtpInput::MtpInput(const Embedding& embedding, const LayerParts& parts)
    : embedding_(embedding),
      form_(parts.model.prediction_block),
      norms_all_streams_(parts.model.streams.kind == model::StreamKind::kGated),
      token_norm_(parts.Norm("mtp_token_norm")),
      state_norm_(parts.Norm("mtp_state_norm")),
      input_(parts.Projection("mtp_input")),
      token_input_(parts.Projection("mtp_token_input")),
      state_input_(parts.Projection("mtp_state_input")) {}

void MtpInput::Queue(const PassContext& pass, const int32_t* state_rows, kernels::Norm final_norm,
                     Residual residual) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  if (form_ == model::PredictionBlock::kSummedInStreams)
    return SumInStreams(pass, state_rows, residual);
  Concatenate(pass, state_rows, final_norm, residual.rows);
}

void MtpInput::Concatenate(const PassContext& pass, const int32_t* state_rows,
                           kernels::Norm final_norm, Rows residual) const {
  kernels::Device& device = pass.device;
  const int width = residual.width;
  const Rows joined = pass.Activations("tokens beside their states", 2 * width);
  const Rows normed = pass.Activations("a normed half", width);
  const auto join = [&](Rows half, kernels::Norm norm, int first_channel) {
    device.RmsNorm(half, norm, normed);
    device.latent().CopyRuns({normed.data, width, 0, normed.type}, {pass.rows, 1, width},
                             {joined.at(first_channel), joined.width, 0, joined.type});
  };

  // A state is taken as the head saw it.
  const Rows gathered = pass.Floats("gathered states", width);
  const Rows states = pass.Activations("states", width);
  device.GatherRows(residual, state_rows, gathered);
  device.RmsNorm(gathered, final_norm, states);
  join(states, state_norm_, width);
  embedding_.LookUp(pass, residual);
  join(residual, token_norm_, 0);
  device.Project(joined, std::array{input_.To(residual)});
}

// Each stream is projected as a row of its own, and in DeepSeek V4 also normed as one.
void MtpInput::SumInStreams(const PassContext& pass, const int32_t* state_rows,
                            Residual residual) const {
  kernels::Device& device = pass.device;
  const int width = residual.rows.width;
  const Rows gathered = pass.Floats("gathered states", residual.streams.width);
  const Rows states = pass.Activations("normed states", gathered.width).reshaped(width);
  device.GatherRows(residual.streams, state_rows, gathered);
  const int normed = norms_all_streams_ ? gathered.width : width;
  device.RmsNorm(gathered.reshaped(normed), state_norm_, states.reshaped(normed));

  const Rows tokens = pass.Activations("normed tokens", width);
  embedding_.LookUp(pass, residual.rows);
  device.RmsNorm(residual.rows, token_norm_, tokens);
  device.Project(tokens, std::array{token_input_.To(residual.rows)});
  CopyToStreams(pass, residual);
  Output(device, residual.streams.reshaped(width), 1, /*holds_sum=*/true).Add(states, state_input_);
}

}  // namespace conclave::worker
