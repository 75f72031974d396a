#include "worker/runner/runner.h"

#include <utility>

#include "base/status.h"

namespace conclave::worker {

Runner::Runner(const checkpoint::Checkpoint& checkpoint, Backend& backend, Pulse& pulse,
               CacheStorage cache, ReplicatedWeights weights)
    : device_(backend.device()),
      is_asynchronous_(backend.traits().asynchronous),
      pulse_(pulse),
      cache_(std::move(cache)),
      experts_(checkpoint, device_),
      layers_(checkpoint.model(), std::move(weights), cache_, &experts_) {}

absl::StatusOr<std::unique_ptr<Runner>> Runner::Load(const checkpoint::Checkpoint& checkpoint,
                                                     Backend& backend, Pulse& pulse,
                                                     const Sizes& sizes) {
  kernels::Device& device = backend.device();
  if (const Encoding type = sizes.workspace.activation_type; !device.TakesActivations(type)) {
    return Unimplemented("the {} kernels take no {} activations", device.kind(),
                         EncodingName(type));
  }
  kernels::SelfCheckShapes shapes = {.weight_encodings = checkpoint.matrix_encodings(),
                                     .cache_encoding = sizes.cache.encoding};
  LayerStack::ForDryRun(checkpoint).AddShapes(shapes);
  RETURN_IF_ERROR(backend.Verify(checkpoint, shapes));

  ASSIGN_OR_RETURN(CacheStorage cache,
                   CacheStorage::Allocate(sizes.cache, sizes.table_blocks, device));
  ASSIGN_OR_RETURN(ReplicatedWeights weights,
                   ReplicatedWeights::Load(checkpoint, sizes.cache.encoding, device));
  std::unique_ptr<Runner> runner(
      new Runner(checkpoint, backend, pulse, std::move(cache), std::move(weights)));
  const auto arena = [&] { return kernels::Arena(device, kernels::Device::Usage::kGrowing); };
  ASSIGN_OR_RETURN(runner->workspace_,
                   Workspace::Allocate(runner->layers_, sizes.workspace, arena()));
  ASSIGN_OR_RETURN(OutputHead head, OutputHead::Allocate(checkpoint.model(), device, arena()));
  runner->head_.emplace(std::move(head));
  runner->expert_offsets_.resize(runner->workspace_->expert_offset_count);
  return runner;
}

void Runner::BeginPass(const StepPlan& plan, std::span<const StepHeader> headers,
                       StepGraphs& graphs) {
  // A GPU is watched apart.
  if (is_asynchronous_) pulse_.Begin(Pace::kSlow);
  headers_.assign(headers.begin(), headers.end());
  if (plan.pass == Pass::kLaterDraft) {
    for (StepHeader& header : headers_) header.token_count = header.drafting;
  }
  shape_ = workspace_->Upload(plan, graphs.BeginStep(headers_), device_);
}

absl::Status Runner::QueueLayers(StepGraphs& graphs) {
  return graphs.Queue(shape_.pass, [this, &graphs] {
    return layers_.Queue(shape_, *workspace_, graphs.exchange(), device_,
                         [this] { pulse_.Beat(); });
  });
}

void Runner::QueueOutputs(const StepPlan& plan, StepResult& result) {
  head_->Run(plan, layers_, workspace_->ResidualOf(shape_.rows).rows, result);
  kernels::Download(device_, workspace_->expert_offsets.front(), std::span(expert_offsets_));
}

absl::Status Runner::RunPass(const StepPlan& plan, std::span<const StepHeader> headers,
                             StepGraphs& graphs, StepResult& result) {
  if (plan.pass == Pass::kModel) SetPageTables(plan);
  BeginPass(plan, headers, graphs);
  RETURN_IF_ERROR(QueueLayers(graphs));
  QueueOutputs(plan, result);
  return Wait();
}

std::span<const int32_t> Runner::ExpertOffsets(int layer) const {
  const model::MoeSpec* moe = layers_.model().layers[layer].moe();
  if (moe == nullptr) return {};
  const std::vector<int32_t*>& starts = workspace_->expert_offsets;
  return std::span(expert_offsets_).subspan(starts[layer] - starts.front(), moe->experts + 1);
}

}  // namespace conclave::worker
