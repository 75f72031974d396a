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
    const model::LayerSpec& spec = model.layers[layer];
    if (spec.ngrams) made.ngrams.emplace(*spec.ngrams, parts);
    made.sublayers.push_back({{model::kAttentionPlace, parts}, std::visit(make, spec.attention)});
    made.sublayers.push_back({{model::kMlpPlace, parts}, std::visit(make, spec.mlp)});
  }
  if (model.has_prediction_block()) {
    const LayerParts first = PartsOf(model.main_layers(), cache, nullptr);
    const LayerParts last = PartsOf(static_cast<int>(layers_.size()) - 1, cache, nullptr);
    if (model.has_dspark()) dspark_context_.emplace(first);
    if (model.has_mtp_block()) mtp_input_.emplace(embedding_, first);
    drafter_ending_.emplace(model::kFinalPlace, last);
    markov_head_ = {last.Matrix("markov_embedding"), last.Matrix("markov_head")};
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
  shapes.has_gates = model_.logit_cap != 0 || model_.scales_layers ||
                     model_.streams.kind == model::StreamKind::kGated;
  for (const Layer& layer : layers_) {
    if (layer.ngrams) layer.ngrams->AddShapes(shapes);
    for (const JoinedSublayer& each : layer.sublayers) each.sublayer->AddShapes(shapes);
  }
}

absl::Status LayerStack::Queue(PassShape shape, Workspace& space, ExpertExchange& exchange,
                               kernels::Device& device, absl::FunctionRef<void()> on_layer) const {
  const kernels::ScratchStack::Scope scope(space.scratch);
  std::vector<Rows> rotary_factors;
  const PassContext pass = BeginPass(shape, space, exchange, device, rotary_factors);
  return shape.pass == Pass::kModel ? QueueModel(shape, space, pass, on_layer)
                                    : QueueDrafter(shape.pass, space, pass);
}

PassContext LayerStack::BeginPass(PassShape shape, Workspace& space, ExpertExchange& exchange,
                                  kernels::Device& device,
                                  std::vector<Rows>& rotary_factors) const {
  kernels::ScratchStack& scratch = space.scratch;
  for (int index = 0; const model::RopeSpec& rope : model_.ropes) {
    const int width = 2 * static_cast<int>(rope.inverse_frequencies.size());
    rotary_factors.push_back(scratch.Floats("rotary factors", shape.rows, width));
    device.RotaryFactors(space.positions, weights_.inverse_frequencies(index++), rope.scale,
                         rotary_factors.back());
  }
  const size_t rows = shape.rows;
  Handover handover = {
      .entries = scratch.Take<int32_t>("chosen entries", rows * model_.shared_choices.entries),
      .candidate_blocks =
          scratch.Take<int32_t>("candidate blocks", rows * model_.shared_choices.candidate_blocks)};
  if (model_.streams.kind == model::StreamKind::kLagging) {
    handover.stream_weights =
        scratch.Take<float>("the streams' weights", rows * model_.streams.count);
  }
  return {.device = device,
          .scratch = scratch,
          .exchange = exchange,
          .rows = shape.rows,
          .batch = {space.sequences, shape.sequences, kernels::NewBatchStamp()},
          .chunks = shape.chunks,
          .tokens = space.tokens,
          .live_rows = space.live_rows,
          .rotary_factors = rotary_factors,
          .expert_offsets = space.expert_offsets,
          .residual = space.ResidualOf(shape.rows).rows,
          .handover = handover};
}

absl::Status LayerStack::QueueModel(PassShape shape, Workspace& space, PassContext pass,
                                    absl::FunctionRef<void()> on_layer) const {
  const int layers = model_.main_layers();
  Residual residual = space.ResidualOf(pass.rows);
  embedding_.Queue(pass, residual);
  const Rows means = dspark_context_ ? dspark_context_->TakeMeans(pass) : Rows{};
  for (int layer = 0; layer < layers; ++layer) {
    if (layer == model_.late_layers.first && shape.late) {
      if (shape.late->headers.empty()) {
        space.ClearExpertOffsets(layer, pass.device);
        return absl::OkStatus();
      }
      pass.exchange.BeginStep(shape.late->headers);
      residual = space.ResidualOf(shape.late->rows);
      pass.rows = shape.late->rows;
      pass.batch = {space.sequences, shape.late->sequences, kernels::NewBatchStamp()};
      pass.chunks = {};
      pass.residual = residual.rows;
    }
    if (layers_[layer].ngrams) layers_[layer].ngrams->Queue(pass, residual.streams);
    if (dspark_context_) dspark_context_->Tap(pass, layer, residual, means);
    RETURN_IF_ERROR(QueueSublayers(layers_[layer], pass, residual));
    pass.device.EndLayer();
    on_layer();
  }
  if (dspark_context_) {
    dspark_context_->Tap(pass, layers, residual, means);
    const Rows context = dspark_context_->Project(pass, means);
    for (const Layer& stage : std::span(layers_).subspan(layers)) {
      stage.sublayers.front().sublayer->StoreContext(pass, context);
    }
  }
  ending_.QueueForHead(pass, residual);
  return absl::OkStatus();
}

absl::Status LayerStack::QueueDrafter(Pass kind, const Workspace& space,
                                      const PassContext& pass) const {
  const Residual residual = space.ResidualOf(pass.rows);
  if (mtp_input_) {
    const Pass before = kind == Pass::kFirstDraft ? Pass::kModel : Pass::kFirstDraft;
    mtp_input_->Queue(pass, space.state_rows, FinalNorm(before), residual);
  } else {
    embedding_.Queue(pass, residual);
  }
  for (const Layer& layer : std::span(layers_).subspan(model_.main_layers())) {
    RETURN_IF_ERROR(QueueSublayers(layer, pass, residual));
  }
  drafter_ending_->QueueForHead(pass, residual);
  return absl::OkStatus();
}

absl::Status LayerStack::QueueSublayers(const Layer& layer, const PassContext& pass,
                                        Residual residual) {
  for (const auto& [junction, sublayer] : layer.sublayers) {
    RETURN_IF_ERROR(junction.Queue(pass, *sublayer, residual));
  }
  return absl::OkStatus();
}

}  // namespace conclave::worker
