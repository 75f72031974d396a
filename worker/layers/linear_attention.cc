// Linear attention: Gated DeltaNet and KDA.
#include <array>
#include <vector>

#include "model/common/size_limits.h"
#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

static_assert(model::kTaps.max <= kernels::kMaxTaps);

class LinearAttention final : public Sublayer {
 public:
  LinearAttention(const model::LinearAttentionSpec& spec, const LayerParts& parts)
      : spec_(spec),
        strengths_(parts.Projection("strengths")),
        decays_down_(parts.Projection("decays_down")),
        decays_(parts.Projection("decays")),
        gates_down_(parts.Projection("output_gates_down")),
        gates_(parts.Projection("output_gates")),
        output_norm_(parts.Norm("output_norm")),
        output_(parts.Projection("o")),
        rule_{.key_heads = spec.key_heads,
              .key_size = spec.key_size,
              .value_size = spec.value_size,
              .log_rates = parts.Values("log_rates"),
              .decay_biases = parts.Values("decay_biases"),
              .least_decay = spec.least_decay,
              .states = parts.Store("states"),
              .past = parts.Store("replay")} {
    for (const auto& [role, width] : spec.Convolved()) {
      convolved_.push_back({parts.Projection(role),
                            width,
                            {parts.Values(role + "_taps"), spec.taps, 1, parts.Store(role)}});
    }
  }

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    kernels::DeltaRule rule = rule_;
    const Rows gates = pass.Activations("output gates", spec_.values());
    rule.decays = pass.Floats("decays", spec_.decays());
    rule.strengths = pass.Floats("strengths", spec_.value_heads);
    std::vector<Rows> convolved;
    for (const Convolved& each : convolved_) {
      convolved.push_back(pass.Floats("convolved queries, keys or values", each.width));
    }
    ProjectInputs(pass, in, rule, gates, convolved);

    // One projection has all three, end to end.
    const int keys = convolved.size() == 1 ? spec_.keys() : 0;
    rule.queries = HeadsOf(convolved.front(), spec_.key_size);
    rule.keys = HeadsOf(convolved[convolved.size() / 2], spec_.key_size, keys);
    rule.values = HeadsOf(convolved.back(), spec_.value_size, 2 * keys);
    const Rows recalled = pass.Activations("recalled values", spec_.values());
    pass.device.recurrent().RunDeltaRule(rule, pass.batch, recalled);
    pass.device.gates().NormAndGate(recalled,
                                    {.head_size = spec_.value_size,
                                     .norm = output_norm_,
                                     .gates = gates,
                                     .function = spec_.output_gate},
                                    recalled);
    out.Add(recalled, output_);
    return absl::OkStatus();
  }

  void AddShapes(kernels::SelfCheckShapes& shapes) const override {
    shapes.has_gates = true;
    shapes.delta_rules.push_back({spec_.value_heads / spec_.key_heads, spec_.key_size,
                                  spec_.value_size, spec_.is_kda(), spec_.least_decay});
  }

 private:
  struct Convolved {
    Linear projection;
    int width = 0;
    kernels::Convolution convolution;
  };

  void ProjectInputs(const PassContext& pass, Rows in, const kernels::DeltaRule& rule, Rows gates,
                     const std::vector<Rows>& convolved) const {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    std::vector<kernels::Projection> projections;
    for (const Convolved& each : convolved_) {
      projections.push_back(each.projection.To(pass.Floats("inputs to convolve", each.width)));
    }
    projections.push_back(strengths_.To(rule.strengths));
    if (spec_.is_kda()) {
      const Rows low_decays = pass.Activations("low-rank decays", spec_.key_size);
      const Rows low_gates = pass.Activations("low-rank output gates", spec_.key_size);
      projections.insert(projections.end(),
                         {decays_down_.To(low_decays), gates_down_.To(low_gates)});
      pass.device.Project(in, projections);
      pass.device.Project(low_decays, std::array{decays_.To(rule.decays)});
      pass.device.Project(low_gates, std::array{gates_.To(gates)});
    } else {
      projections.insert(projections.end(), {decays_.To(rule.decays), gates_.To(gates)});
      pass.device.Project(in, projections);
    }
    for (size_t index = 0; index < convolved.size(); ++index) {
      pass.device.recurrent().Convolve(projections[index].out, pass.batch,
                                       convolved_[index].convolution, convolved[index]);
    }
  }

  const model::LinearAttentionSpec spec_;
  std::vector<Convolved> convolved_;
  const Linear strengths_;
  const Linear decays_down_;
  const Linear decays_;
  const Linear gates_down_;
  const Linear gates_;
  const kernels::Norm output_norm_;
  const Linear output_;
  const kernels::DeltaRule rule_;  // without a step's rows
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::LinearAttentionSpec& spec,
                                       const LayerParts& parts) {
  return std::make_unique<LinearAttention>(spec, parts);
}

}  // namespace conclave::worker
