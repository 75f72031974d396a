#include "worker/layers/residual.h"

#include "model/common/size_limits.h"

namespace conclave::worker {

static_assert(model::kStreams.max <= kernels::kMaxStreams);

Junction::Junction(const std::string& place, const LayerParts& parts)
    : scale_(parts.model.residual_scale),
      input_norm_(parts.Norm(place + "_norm")),
      output_norm_(parts.Norm(place + "_output_norm")),
      connection_{.projection = parts.Values(place + "_mix"),
                  .bases = parts.Values(place + "_mix_bases"),
                  .scales = parts.Values(place + "_mix_scales"),
                  .streams = parts.model.streams.count,
                  .iterations = parts.model.streams.iterations,
                  .epsilon = parts.model.streams.epsilon,
                  .norm_epsilon = parts.model.norm_epsilon} {}

absl::Status Junction::Queue(const PassContext& pass, const Sublayer& sublayer,
                             Residual residual) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::Device& device = pass.device;
  const int streams = connection_.streams;
  const Rows returns =
      pass.Floats("how the output returns to the streams", streams * (1 + streams));
  if (residual.has_streams())
    device.latent().ReadStreams(residual.streams, connection_, returns, residual.rows);
  const Rows in = pass.Activations("normed input", residual.rows.width);
  device.RmsNorm(residual.rows, input_norm_, in);

  const bool is_normed = output_norm_.weight != nullptr;
  const Rows result = is_normed ? pass.Floats("output before its norm", in.width) : residual.rows;
  Output out(device, result, scale_, /*holds_sum=*/!is_normed && !residual.has_streams());
  RETURN_IF_ERROR(sublayer.Queue(pass, in, out));

  if (is_normed) device.AddRmsNorm(result, output_norm_, residual.rows);
  if (residual.has_streams())
    device.latent().WriteStreams(residual.rows, returns, residual.streams);
  return absl::OkStatus();
}

void Junction::QueueForHead(const PassContext& pass, Residual residual) const {
  if (!residual.has_streams()) return;
  pass.device.latent().ReadStreams(residual.streams, connection_, {}, residual.rows);
}

}  // namespace conclave::worker
