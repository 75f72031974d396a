#include "worker/runner/layer_stack.h"

#include <span>
#include <utility>
#include <variant>

#include "base/status.h"
#include "model/model_tensors.h"

namespace conclave::worker {

LayerStack::LayerStack(const model::ModelDescription& model, ReplicatedWeights weights,
                       const CacheStorage& cache, const ExpertShard* experts)
    : model_(model),
      weights_(std::move(weights)),
      embedding_(PartsOf(model::WeightId::kNone, cache, nullptr)),
      ending_(model::kFinalPlace, PartsOf(model::WeightId::kNone, cache, nullptr)),
      head_(weights_.TakeMatrix({model::kHead})) {
  if (head_.data == nullptr) head_ = embedding_.table();
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const LayerParts parts = PartsOf(layer, cache, experts);
    const auto make = [&](const auto& spec) { return MakeSublayer(spec, parts); };
    Layer& made = layers_.emplace_back();
    made.push_back(
        {{model::kAttentionPlace, parts}, std::visit(make, model.layers[layer].attention)});
    made.push_back({{model::kMlpPlace, parts}, std::visit(make, model.layers[layer].mlp)});
    if (layer < model.main_layers()) continue;
    mtp_input_.emplace(embedding_, parts);
    mtp_ending_.emplace(model::kFinalPlace, parts);
  }
  weights_.CheckAllTaken();
}

LayerStack LayerStack::ForDryRun(const checkpoint::Checkpoint& checkpoint) {
  return {checkpoint.model(), ReplicatedWeights::ForDryRun(checkpoint), CacheStorage::ForDryRun(),
          nullptr};
}

LayerParts LayerStack::PartsOf(int layer, const CacheStorage& cache, const ExpertShard* experts) {
  static constexpr ExpertTables kNoExperts;
  return {model_, layer, weights_, cache, experts != nullptr ? experts->tables(layer) : kNoExperts};
}

void LayerStack::AddShapes(kernels::SelfCheckShapes& shapes) const {
  shapes.streams = model_.streams.count;
  for (const Layer& layer : layers_) {
    for (const JoinedSublayer& each : layer) each.sublayer->AddShapes(shapes);
  }
}

absl::Status LayerStack::Queue(PassShape shape, Workspace& space, ExpertExchange& exchange,
                               kernels::Device& device, absl::FunctionRef<void()> on_layer) const {
  const kernels::ScratchStack::Scope scope(space.scratch);
  std::vector<Rows> rotary_factors;
  for (int index = 0; const model::RopeSpec& rope : model_.ropes) {
    const int width = 2 * static_cast<int>(rope.inverse_frequencies.size());
    rotary_factors.push_back(space.scratch.Floats("rotary factors", shape.rows, width));
    device.RotaryFactors(space.positions, weights_.inverse_frequencies(index++), rope.scale,
                         rotary_factors.back());
  }
  const PassContext pass = {.device = device,
                            .scratch = space.scratch,
                            .exchange = exchange,
                            .rows = shape.rows,
                            .batch = {space.sequences, shape.sequences, kernels::NewBatchStamp()},
                            .chunks = shape.chunks,
                            .tokens = space.tokens,
                            .live_rows = space.live_rows,
                            .rotary_factors = rotary_factors,
                            .expert_offsets = space.expert_offsets};
  const Residual residual = space.ResidualOf(shape.rows);

  const bool drafts = shape.pass != Pass::kModel;
  if (drafts) {
    const Pass before = shape.pass == Pass::kFirstDraft ? Pass::kModel : Pass::kFirstDraft;
    mtp_input_->Queue(pass, space.state_rows, FinalNorm(before), residual);
  } else {
    embedding_.Queue(pass, residual);
  }
  const std::span all(layers_);
  for (const Layer& layer : drafts ? all.last(1) : all.first(model_.main_layers())) {
    for (const auto& [junction, sublayer] : layer) {
      RETURN_IF_ERROR(junction.Queue(pass, *sublayer, residual));
    }
    if (drafts) continue;
    device.EndLayer();
    on_layer();
  }
  Ending(shape.pass).QueueForHead(pass, residual);
  return absl::OkStatus();
}

}  // namespace conclave::worker
