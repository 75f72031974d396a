// A mixture of experts (MoE). The routed experts are spread over the ranks of a group, so every
// rank runs this in every step, even with no rows of its own.
#include <array>
#include <cmath>

#include <absl/functional/function_ref.h>

#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

class Moe final : public Sublayer {
 public:
  Moe(const model::MoeSpec& spec, const LayerParts& parts)
      : spec_(spec),
        layer_(parts.layer),
        router_{parts.Matrix("router"), parts.Values("router_logit_bias")},
        router_bias_(parts.Values("router_bias")),
        router_table_(parts.Values<int32_t>("router_table")),
        shared_(spec.shared_width > 0 ? MakeSublayer(model::DenseMlpSpec{spec.shared_width}, parts)
                                      : nullptr),
        shared_gate_{parts.Matrix("shared_gate")},
        experts_(parts.experts),
        gate_and_up_biases_(parts.Values("gate_and_up_biases")),
        down_biases_(parts.Values("down_biases")),
        expert_scales_(parts.Values("expert_scales")),
        branch_norms_{parts.Norm("router_norm"), parts.Norm("experts_norm"),
                      parts.Norm("shared_output_norm"), parts.Norm("experts_output_norm")} {}

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    if (spec_.is_beside_dense) return QueueBesideDense(pass, in, out);
    return QueueExperts(pass, in, Route(pass, in, 1), out, [&] {
      if (shared_ == nullptr) return absl::OkStatus();
      return spec_.gates_shared ? QueueGatedShared(pass, in, out) : shared_->Queue(pass, in, out);
    });
  }

 private:
  struct BranchNorms {
    kernels::Norm router;
    kernels::Norm experts;
    kernels::Norm shared_output;
    kernels::Norm experts_output;
  };

  // The shared experts run while the rows travel.
  absl::Status QueueExperts(const PassContext& pass, Rows in, kernels::Routing routing, Output& out,
                            absl::FunctionRef<absl::Status()> queue_shared) const {
    const MoeCall call = {.device = pass.device,
                          .scratch = pass.scratch,
                          .layer = layer_,
                          .experts = spec_.experts,
                          .rows = in,
                          .routing = routing,
                          .offsets = pass.expert_offsets[layer_]};
    RETURN_IF_ERROR(pass.exchange.Dispatch(call));
    RETURN_IF_ERROR(queue_shared());
    const Rows sums = out.sums();
    while (true) {
      ASSIGN_OR_RETURN(const GroupedRows slice, pass.exchange.Receive(call));
      const kernels::ScratchStack::Scope scope(pass.scratch);
      RETURN_IF_ERROR(pass.exchange.Combine(call, RunOwnExperts(pass, slice), out.scale(), sums));
      if (slice.is_last) return absl::OkStatus();
    }
  }

  absl::Status QueueBesideDense(const PassContext& pass, Rows in, Output& out) const {
    kernels::Device& device = pass.device;
    const Rows normed = pass.Activations("the input of the router or the experts", in.width);
    device.RmsNorm(pass.residual, branch_norms_.router, normed);
    const kernels::Routing routing =
        Route(pass, normed, 1 / std::sqrt(static_cast<float>(in.width)));
    device.RmsNorm(pass.residual, branch_norms_.experts, normed);

    const Rows dense = pass.Floats("the dense MLP's output", in.width);
    const Rows routed = pass.Floats("the experts' sum", in.width);
    Output dense_output(device, dense, 1, /*holds_sum=*/false);
    Output routed_output(device, routed, 1, /*holds_sum=*/false);
    RETURN_IF_ERROR(QueueExperts(pass, normed, routing, routed_output,
                                 [&] { return shared_->Queue(pass, in, dense_output); }));
    device.AddRmsNorm(dense, branch_norms_.shared_output, out.sums());
    device.AddRmsNorm(routed, branch_norms_.experts_output, out.sums());
    return absl::OkStatus();
  }

  kernels::Routing Route(const PassContext& pass, Rows in, float logit_scale) const {
    const size_t assignments = static_cast<size_t>(pass.rows) * spec_.experts_per_token;
    const kernels::Routing routing = {
        .experts = pass.scratch.Take<int32_t>("chosen experts", assignments),
        .weights = pass.scratch.Take<float>("the chosen experts' weights", assignments),
        .per_row = spec_.experts_per_token,
        .live_rows = pass.live_rows,
        .table = router_table_,
        .tokens = pass.tokens,
        .expert_scales = expert_scales_};
    const Rows logits = pass.Floats("the router's logits", spec_.experts);
    pass.device.Project(
        in, std::array{kernels::Projection{router_.weight, router_.bias, logits, logit_scale}});
    pass.device.Route(logits, spec_.routing, router_bias_, routing);
    return routing;
  }

  // Adds sigmoid(gate x) * shared(x). That is what a router with one expert does, so the routing
  // operations serve. Padding comes last and gets no slot, so each other row is its own slot.
  absl::Status QueueGatedShared(const PassContext& pass, Rows in, Output& out) const {
    kernels::ScratchStack& scratch = pass.scratch;
    const kernels::ScratchStack::Scope scope(scratch);
    const Rows outputs = pass.Activations("the shared expert's outputs", in.width);
    Output ungated(pass.device, outputs, /*scale=*/1, /*holds_sum=*/false);
    RETURN_IF_ERROR(shared_->Queue(pass, in, ungated));

    const Rows logits = pass.Floats("the shared expert's logits", 1);
    const kernels::Routing routing = {
        .experts = scratch.Take<int32_t>("choices of the shared expert", pass.rows),
        .weights = scratch.Take<float>("the shared expert's weights", pass.rows),
        .per_row = 1,
        .live_rows = pass.live_rows};
    const kernels::ExpertGroups group = {
        .experts = 1,
        .offsets = scratch.Take<int32_t>("the shared expert's offsets", 2),
        .source_rows = scratch.Take<int32_t>("the shared expert's rows", pass.rows),
        .slots = scratch.Take<int32_t>("the shared expert's slots", pass.rows)};
    pass.device.Project(in, std::array{shared_gate_.To(logits)});
    pass.device.Route(logits, {.score = ExpertScore::kSigmoid}, /*bias=*/nullptr, routing);
    pass.device.GroupByExpert(routing.experts, pass.rows, routing.per_row, group);
    pass.device.CombineExperts(outputs, group.slots, routing, out.scale(), out.sums());
    return absl::OkStatus();
  }

  Rows RunOwnExperts(const PassContext& pass, GroupedRows arrived) const {
    const Rows hidden =
        pass.scratch.Activations("the experts' hidden rows", arrived.max_slots, spec_.width);
    const Rows outputs =
        pass.scratch.Activations("the experts' outputs", arrived.max_slots, arrived.rows.width);
    arrived.groups.held = experts_.held;
    arrived.groups.biases = gate_and_up_biases_;
    pass.device.ProjectGatedGroups(arrived.rows, experts_.w13, arrived.groups, hidden);
    arrived.groups.biases = down_biases_;
    pass.device.ProjectGroups(hidden, experts_.w2, arrived.groups, outputs);
    return outputs;
  }

  const model::MoeSpec spec_;
  const int layer_;
  const Linear router_;
  const float* const router_bias_;
  const int32_t* const router_table_;
  const std::unique_ptr<const Sublayer> shared_;  // null if there are none
  const Linear shared_gate_;
  const ExpertTables& experts_;
  const float* const gate_and_up_biases_;
  const float* const down_biases_;
  const float* const expert_scales_;
  const BranchNorms branch_norms_;
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::MoeSpec& spec, const LayerParts& parts) {
  return std::make_unique<Moe>(spec, parts);
}

}  // namespace conclave::worker
