// A gated MLP (SwiGLU or GeGLU): a dense layer's, or an MoE layer's shared experts.
#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

class DenseMlp final : public Sublayer {
 public:
  DenseMlp(const model::DenseMlpSpec& spec, const LayerParts& parts)
      : width_(spec.width),
        gate_and_up_{parts.Matrix(model::kGate), parts.Matrix(model::kUp), parts.model.activation,
                     parts.model.gate_limit},
        down_{parts.Matrix(model::kDown)} {}

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    const Rows hidden = pass.Activations("the MLP's hidden rows", width_);
    pass.device.ProjectGated(in, gate_and_up_, hidden);
    out.Add(hidden, down_);
    return absl::OkStatus();
  }

 private:
  const int width_;
  const kernels::GatedMatrix gate_and_up_;
  const Linear down_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::DenseMlpSpec& spec, const LayerParts& parts) {
  return std::make_unique<DenseMlp>(spec, parts);
}

}  // namespace conclave::worker
