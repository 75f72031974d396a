#include "worker/layers/residual.h"

#include <array>
#include <vector>

#include "kernels/hyper_connection_row.h"
#include "model/common/size_limits.h"

namespace conclave::worker {

static_assert(model::kStreams.max <= kernels::kMaxStreams);

Junction::Junction(const std::string& place, const LayerParts& parts)
    : kind_(parts.model.StreamsOf(parts.layer >= parts.model.main_layers())),
      scale_(parts.model.residual_scale),
      input_norm_(parts.Norm(place + "_norm")),
      output_norm_(parts.Norm(place + "_output_norm")),
      residual_scale_(parts.Values(place + "_residual_scale")),
      connection_{.projection = parts.Values(place + "_mix"),
                  .bases = parts.Values(place + "_mix_bases"),
                  .scales = parts.Values(place + "_mix_scales"),
                  .streams = parts.model.streams.count,
                  .iterations = parts.model.streams.iterations,
                  .epsilon = parts.model.streams.epsilon,
                  .norm_epsilon = parts.model.norm_epsilon},
      streams_norm_(parts.Norm(place + "_streams_norm")),
      gate_down_(parts.Matrix(place + "_mix_down")),
      gate_up_(parts.Matrix(place + "_mix_up")),
      injection_(parts.Matrix(place + "_mix_back")) {}

absl::Status Junction::Queue(const PassContext& pass, const Sublayer& sublayer,
                             Residual residual) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::Device& device = pass.device;
  const bool has_streams = kind_ != model::StreamKind::kNone;
  const Rows returns = pass.Floats("how the output returns to the streams",
                                   kernels::ReturnsWidth(connection_.streams));
  const Rows in = pass.Activations("normed input", residual.rows.width);
  if (kind_ == model::StreamKind::kGated) {
    ReadGatedStreams(pass, residual.streams, returns, in);
  } else {
    if (has_streams) ReadStreams(pass, residual.streams, returns, residual.rows);
    device.RmsNorm(residual.rows, input_norm_, in);
  }

  const bool is_normed = output_norm_.weight != nullptr;
  const Rows result = is_normed ? pass.Floats("output before its norm", in.width) : residual.rows;
  Output out(device, result, scale_, /*holds_sum=*/!is_normed && !has_streams);
  RETURN_IF_ERROR(sublayer.Queue(pass, in, out));

  if (is_normed) device.AddRmsNorm(result, output_norm_, residual.rows);
  if (has_streams) device.latent().WriteStreams(residual.rows, returns, residual.streams);
  if (residual_scale_ != nullptr) {
    device.gates().MapValues(residual.rows,
                             {.kind = kernels::ValueMap::Kind::kTimes, .factor = residual_scale_});
  }
  return absl::OkStatus();
}

void Junction::QueueForHead(const PassContext& pass, Residual residual) const {
  switch (kind_) {
    case model::StreamKind::kNone:
      return;
    case model::StreamKind::kHyper:
      return ReadStreams(pass, residual.streams, {}, residual.rows);
    case model::StreamKind::kLagging:
    case model::StreamKind::kMeanAtHead:
      return pass.device.latent().SumStreams(residual.streams, pass.handover.stream_weights,
                                             residual.rows);
    case model::StreamKind::kGated:
      return ReadGatedStreams(pass, residual.streams, {}, residual.rows);
  }
}

void Junction::ReadStreams(const PassContext& pass, Rows streams, Rows returns, Rows out) const {
  kernels::HyperConnection connection = connection_;
  connection.lagging = pass.handover.stream_weights;
  pass.device.latent().ReadStreams(streams, connection, returns, out);
}

void Junction::ReadGatedStreams(const PassContext& pass, Rows streams, Rows returns,
                                Rows out) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::Device& device = pass.device;
  kernels::GatedStreams gated = {.normed = pass.Activations("normed streams", streams.width),
                                 .gates = pass.Activations("the streams' gates", streams.width)};
  device.gates().NormAndGate(
      streams, {.head_size = out.width, .norm = streams_norm_, .spans_row = true}, gated.normed);
  const float share = 1 / static_cast<float>(connection_.streams);
  const Rows low = pass.Activations("low-rank gates", gate_down_.format.rows);
  std::vector<kernels::Projection> projections = {{gate_down_, nullptr, low, share}};
  if (injection_.data != nullptr) {
    gated.injections = pass.Floats("the streams' injections", connection_.streams);
    projections.push_back({injection_, nullptr, gated.injections, share});
  }
  device.Project(gated.normed, projections);
  device.gates().MapValues(low, {kernels::ValueMap::Kind::kSilu});
  device.Project(low, std::array{Linear{gate_up_}.To(gated.gates)});
  device.gates().ReadGatedStreams(gated, returns, out);
}

}  // namespace conclave::worker
