// A mixture of experts (MoE). The routed experts are spread over the ranks of a group, so every
// rank runs this in every step, even with no rows of its own.
#include <array>

#include "worker/layers/sublayer.h"

namespace conclave::worker {
namespace {

class Moe final : public Sublayer {
 public:
  Moe(const model::MoeSpec& spec, const LayerParts& parts)
      : spec_(spec),
        layer_(parts.layer),
        router_{parts.Matrix("router")},
        router_bias_(parts.Values("router_bias")),
        router_table_(parts.weights.TakeAs<int32_t>({"router_table", parts.layer})),
        shared_(spec.shared_width > 0 ? MakeSublayer(model::DenseMlpSpec{spec.shared_width}, parts)
                                      : nullptr),
        shared_gate_{parts.Matrix("shared_gate")},
        experts_(parts.experts) {}

  absl::Status Queue(const PassContext& pass, Rows in, Output& out) const override {
    const MoeCall call = {.device = pass.device,
                          .scratch = pass.scratch,
                          .layer = layer_,
                          .experts = spec_.experts,
                          .rows = in,
                          .routing = Route(pass, in),
                          .offsets = pass.expert_offsets[layer_]};
    RETURN_IF_ERROR(pass.exchange.Dispatch(call));
    // The shared experts run while the rows travel.
    if (shared_ != nullptr) {
      RETURN_IF_ERROR(spec_.gates_shared ? QueueGatedShared(pass, in, out)
                                         : shared_->Queue(pass, in, out));
    }
    while (true) {
      ASSIGN_OR_RETURN(const GroupedRows slice, pass.exchange.Receive(call));
      const kernels::ScratchStack::Scope scope(pass.scratch);
      RETURN_IF_ERROR(
          pass.exchange.Combine(call, RunOwnExperts(pass, slice), out.scale(), out.sums()));
      if (slice.is_last) return absl::OkStatus();
    }
  }

 private:
  kernels::Routing Route(const PassContext& pass, Rows in) const {
    const size_t assignments = static_cast<size_t>(pass.rows) * spec_.experts_per_token;
    const kernels::Routing routing = {
        .experts = pass.scratch.Take<int32_t>("chosen experts", assignments),
        .weights = pass.scratch.Take<float>("the chosen experts' weights", assignments),
        .per_row = spec_.experts_per_token,
        .live_rows = pass.live_rows,
        .table = router_table_,
        .tokens = pass.tokens};
    const Rows logits = pass.Floats("the router's logits", spec_.experts);
    pass.device.Project(in, std::array{router_.To(logits)});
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
    pass.device.ProjectGatedGroups(arrived.rows, experts_.w13, arrived.groups, hidden);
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
};

}  // namespace

std::unique_ptr<Sublayer> MakeSublayer(const model::MoeSpec& spec, const LayerParts& parts) {
  return std::make_unique<Moe>(spec, parts);
}

}  // namespace conclave::worker
