#include "worker/layers/dspark.h"

#include <algorithm>
#include <array>

namespace conclave::worker {

DsparkContext::DsparkContext(const LayerParts& parts)
    : taps_(parts.model.dspark.taps),
      input_(parts.Projection("dspark_input")),
      norm_(parts.Norm("dspark_input_norm")) {}

Rows DsparkContext::TakeMeans(const PassContext& pass) const {
  return pass.Activations("the streams that DSpark reads", input_.weight.format.columns);
}

void DsparkContext::Tap(const PassContext& pass, int layer, Residual residual, Rows means) const {
  const auto tap = std::ranges::find(taps_, layer);
  if (tap == taps_.end()) return;
  const int width = residual.rows.width;
  pass.device.latent().SumStreams(residual.streams, nullptr, residual.rows);
  pass.device.latent().CopyRuns(HeadsOf(residual.rows, 0), {pass.rows, 1, width},
                                HeadsOf(means, 0, static_cast<int>(tap - taps_.begin()) * width));
}

Rows DsparkContext::Project(const PassContext& pass, Rows means) const {
  const Rows projected = pass.Floats("DSpark's context before its norm", pass.residual.width);
  const Rows context = pass.Activations("DSpark's context", projected.width);
  pass.device.Project(means.slice(0, pass.rows), std::array{input_.To(projected)});
  pass.device.RmsNorm(projected, norm_, context);
  return context;
}

void MarkovHead::Add(kernels::Device& device, const int32_t* last_tokens, Rows embedded,
                     Rows logits) const {
  device.Embed(embedding, last_tokens, 1, embedded);
  device.Project(
      embedded, std::array{kernels::Projection{.weight = head, .out = logits, .accumulate = true}});
}

}  // namespace conclave::worker
