#include "worker/runner/forward_pass.h"

#include <algorithm>
#include <array>
#include <vector>

#include "base/status.h"
#include "worker/runner/latent_attention.h"
#include "worker/runner/pass_input.h"

namespace conclave::worker {
namespace {

class ForwardPass {
 public:
  ForwardPass(StepShape shape, const ResidentModel& model, const Workspace& space,
              ExpertExchange& exchange, kernels::Device& device)
      : model_(model),
        description_(model.description),
        space_(space),
        exchange_(exchange),
        device_(device),
        batch_{space.sequences, shape.sequences},
        residual_{space.residual, shape.rows, description_.hidden_size},
        normed_(RowsIn(space.normed, description_.hidden_size)),
        stream_count_(description_.streams.count),
        streams_(RowsIn(space.streams, stream_count_ * description_.hidden_size)),
        stream_returns_(RowsIn(space.stream_returns, stream_count_ * (1 + stream_count_))) {}

  absl::Status Run(Pass pass, Pulse& pulse) {
    QueuePassInput(pass, residual_.count, description_, model_.weights, space_, device_);
    for (int rope = 0; rope < std::ssize(description_.ropes); ++rope) {
      device_.RotaryFactors(batch_, model_.weights.inverse_frequencies[rope],
                            description_.ropes[rope].scale, RotaryFactorsOf(rope));
    }
    if (pass == Pass::kModel) {
      for (int layer = 0; layer < description_.main_layers(); ++layer) {
        RETURN_IF_ERROR(AddLayer(layer));
        device_.EndLayer();
        pulse.Beat();
      }
    } else {
      RETURN_IF_ERROR(AddLayer(description_.main_layers()));
    }
    if (has_streams()) {
      device_.latent().ReadStreams(streams_, model_.weights.EndingOf(pass).connection, {},
                                   residual_);
    }
    return absl::OkStatus();
  }

 private:
  kernels::Rows RowsIn(float* buffer, int width) const { return {buffer, residual_.count, width}; }

  kernels::Rows RotaryFactorsOf(int rope) const {
    const int pairs = static_cast<int>(description_.ropes[rope].inverse_frequencies.size());
    return RowsIn(space_.rotary_factors[rope], 2 * pairs);
  }

  bool has_streams() const { return stream_count_ > 0; }

  // Leaves the sublayer's input in normed_.
  void BeginSublayer(const kernels::HyperConnection& connection, kernels::Norm norm) {
    if (has_streams())
      device_.latent().ReadStreams(streams_, connection, stream_returns_, residual_);
    device_.RmsNorm(residual_, norm, normed_);
  }

  void EndSublayer() {
    if (has_streams()) device_.latent().WriteStreams(residual_, stream_returns_, streams_);
  }

  absl::Status AddLayer(int layer) {
    const model::LayerSpec& spec = description_.layers[layer];
    const auto& [attention, mlp] = model_.weights.layers[layer];
    BeginSublayer(attention.connection, attention.input_norm);
    AddToResidual(spec.attention.latent ? AttendToLatents(layer) : AttendToHeads(layer),
                  attention.output, attention.output_norm);
    EndSublayer();

    BeginSublayer(mlp.connection, mlp.input_norm);
    if (const model::MoeSpec* moe = spec.moe()) {
      RETURN_IF_ERROR(AddExperts(layer, *moe, mlp));
    } else {
      AddDenseMlp(mlp);
    }
    EndSublayer();
    return absl::OkStatus();
  }

  // Overwrites normed_ if the norm has a weight. With streams, it replaces what was read of them.
  void AddToResidual(kernels::Rows in, const Linear& linear, kernels::Norm output_norm) {
    const bool is_normed = output_norm.weight != nullptr;
    device_.Project(in,
                    std::array{kernels::Projection{.weight = linear.weight,
                                                   .bias = linear.bias,
                                                   .out = is_normed ? normed_ : residual_,
                                                   .scale = description_.residual_scale,
                                                   .accumulate = !is_normed && !has_streams()}});
    if (is_normed) device_.AddRmsNorm(normed_, output_norm, residual_);
  }

  kernels::Rows AttendToLatents(int layer) {
    const model::AttentionSpec& spec = description_.layers[layer].attention;
    return QueueLatentAttention(
        {.spec = spec,
         .weights = model_.weights.layers[layer].attention.latent,
         .caches = model_.cache.latent(layer),
         .inverse_frequencies = model_.weights.inverse_frequencies[spec.rope],
         .rotary_factors = RotaryFactorsOf(spec.rope),
         .pairing = description_.ropes[spec.rope].pairing},
        normed_, batch_, space_, device_);
  }

  kernels::Rows AttendToHeads(int layer) {
    const model::AttentionSpec& spec = description_.layers[layer].attention;
    const AttentionWeights& weights = model_.weights.layers[layer].attention;
    const kernels::PagedCache& cache = model_.cache.grouped(layer);
    const kernels::Rows queries = RowsIn(space_.queries, spec.heads * spec.head_size);
    const kernels::Rows keys = RowsIn(space_.keys, spec.kv_heads * spec.head_size);
    const kernels::Rows values = RowsIn(space_.values, keys.width);
    const kernels::Rows attended = RowsIn(space_.attended, queries.width);

    device_.Project(
        normed_, std::array{kernels::Projection{weights.query.weight, weights.query.bias, queries},
                            kernels::Projection{weights.key.weight, weights.key.bias, keys},
                            kernels::Projection{weights.value.weight, weights.value.bias, values}});
    const kernels::Rows factors = RotaryFactorsOf(spec.rope);
    const RotaryPairing pairing = description_.ropes[spec.rope].pairing;
    device_.NormAndRotate(queries, spec.head_size, weights.query_norm, factors, pairing);
    device_.NormAndRotate(keys, spec.head_size, weights.key_norm, factors, pairing);
    device_.StoreKeysAndValues(keys, values, batch_, cache);
    device_.Attend(queries, batch_, cache, {spec.score_scale, spec.window}, attended);
    return attended;
  }

  void AddDenseMlp(const MlpWeights& weights) {
    const kernels::Rows hidden = RowsIn(space_.mlp_hidden, weights.w13.gate.format.rows);
    device_.ProjectGated(normed_, weights.w13, hidden);
    AddToResidual(hidden, {weights.w2}, weights.output_norm);
  }

  absl::Status AddExperts(int layer, const model::MoeSpec& spec, const MlpWeights& weights) {
    const kernels::Rows logits = RowsIn(space_.router_logits, spec.experts);
    kernels::Routing routing = space_.routing;
    routing.per_row = spec.experts_per_token;
    routing.live_rows = space_.live_rows;
    routing.table = weights.router_table;
    routing.tokens = space_.tokens;
    device_.Project(normed_,
                    std::array{kernels::Projection{.weight = weights.router, .out = logits}});
    device_.Route(logits, spec.routing, weights.router_bias, routing);

    RETURN_IF_ERROR(exchange_.BeginDispatch(
        layer, {normed_, routing.experts, routing.per_row, routing.weights}));
    // The shared experts run while the rows travel.
    if (spec.shared_width > 0) AddDenseMlp(weights);
    ASSIGN_OR_RETURN(const RoutedRows arrived, exchange_.FinishDispatch());
    RETURN_IF_ERROR(exchange_.BeginCombine(RunOwnExperts(layer, spec, arrived)));
    ASSIGN_OR_RETURN(const ExpertOutputs outputs, exchange_.FinishCombine());

    if (outputs.weights != nullptr) routing.weights = outputs.weights;
    device_.CombineExperts(outputs.rows, outputs.slots, routing, description_.residual_scale,
                           residual_);
    return absl::OkStatus();
  }

  ExpertOutputs RunOwnExperts(int layer, const model::MoeSpec& spec, const RoutedRows& arrived) {
    const ExpertTables& tables = model_.experts.tables(layer);
    const int max_slots = arrived.rows.count * arrived.per_row;
    const kernels::Rows hidden{space_.mlp_hidden, max_slots, spec.width};
    const kernels::Rows outputs{space_.expert_outputs, max_slots, description_.hidden_size};
    kernels::ExpertGroups groups = space_.groups;
    groups.experts = spec.experts;
    groups.offsets += layer * space_.offsets_per_layer;
    groups.are_block_float8 = tables.are_block_float8;
    groups.absent_assignments = arrived.absent_rows * arrived.per_row;

    device_.GroupByExpert(arrived.experts, arrived.rows.count, arrived.per_row, groups);
    device_.ProjectGatedGroups(arrived.rows, tables.w13, groups, hidden);
    device_.ProjectGroups(hidden, tables.w2, groups, outputs);
    return {outputs, groups.slots};
  }

  const ResidentModel& model_;
  const model::ModelDescription& description_;
  const Workspace& space_;
  ExpertExchange& exchange_;
  kernels::Device& device_;
  const kernels::SequenceBatch batch_;
  const kernels::Rows residual_;
  const kernels::Rows normed_;
  const int stream_count_;
  const kernels::Rows streams_;
  const kernels::Rows stream_returns_;
};

template <typename Value>
std::span<const Value> Padded(const std::vector<Value>& values, int size, Value padding,
                              std::vector<Value>& room) {
  room = values;
  room.resize(size, padding);
  return room;
}

}  // namespace

StepShape RowUploader::Upload(const StepPlan& plan, int padded_rows, const Workspace& space,
                              kernels::Device& device) {
  using conclave::kernels::Upload;
  const auto rows = static_cast<int32_t>(plan.tokens.size());
  const StepShape shape{plan.pass, std::max(rows, padded_rows),
                        std::max(static_cast<int>(plan.sequences.size()), padded_rows)};
  Upload(device, Padded(plan.tokens, shape.rows, 0, padded_indices_), space.tokens);
  Upload(device, Padded(plan.sequences, shape.sequences, {.first_row = rows}, padded_sequences_),
         space.sequences);
  Upload(device, std::span(&rows, 1), space.live_rows);
  if (plan.pass != Pass::kModel) {
    Upload(device, Padded(plan.state_rows, shape.rows, 0, padded_indices_), space.state_rows);
  }
  return shape;
}

absl::Status QueueLayers(StepShape shape, const ResidentModel& model, const Workspace& space,
                         ExpertExchange& exchange, kernels::Device& device, Pulse& pulse) {
  return ForwardPass(shape, model, space, exchange, device).Run(shape.pass, pulse);
}

}  // namespace conclave::worker
