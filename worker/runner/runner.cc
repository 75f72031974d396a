#include "worker/runner/runner.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "kernels/sampling_operations.h"

namespace conclave::worker {

Runner::Runner(const checkpoint::Checkpoint& checkpoint, Backend& backend, Pulse& pulse,
               CacheStorage cache, SlotStorage slots, ReplicatedWeights weights)
    : device_(backend.device()),
      pulse_(pulse),
      cache_(std::move(cache)),
      slots_(std::move(slots)),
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
  ASSIGN_OR_RETURN(SlotStorage slots,
                   SlotStorage::Allocate(sizes.slots, checkpoint.model().vocabulary_size, device));
  slots.slots.table_blocks = static_cast<int>(sizes.table_blocks / sizes.slots);
  ASSIGN_OR_RETURN(ReplicatedWeights weights,
                   ReplicatedWeights::Load(checkpoint, sizes.cache.encoding, device));
  std::unique_ptr<Runner> runner(new Runner(checkpoint, backend, pulse, std::move(cache),
                                            std::move(slots), std::move(weights)));
  const auto arena = [&] { return kernels::Arena(device, kernels::Device::Usage::kGrowing); };
  ASSIGN_OR_RETURN(runner->workspace_,
                   Workspace::Allocate(runner->layers_, sizes.workspace, arena()));
  ASSIGN_OR_RETURN(OutputHead head, OutputHead::Allocate(checkpoint.model(), device, arena()));
  runner->head_.emplace(std::move(head));
  runner->sender_.emplace(device, runner->cache_, runner->slots_, runner->workspace_->plan);
  return runner;
}

absl::Status Runner::QueueStep(const StepPlan& plan, int depth, std::span<const StepHeader> headers,
                               StepGraphs& graphs, std::vector<PassResult>& passes) {
  passes.resize(BeginStep(plan, depth, headers));
  RETURN_IF_ERROR(QueuePass(kernels::kModelPass, plan.scoring, graphs, passes.front()));
  for (int number = kernels::kFirstDraftPass; number < std::ssize(passes); ++number) {
    RETURN_IF_ERROR(QueuePass(number, {}, graphs, passes[number]));
  }
  return absl::OkStatus();
}

// The block's passes depend on nothing that the model draws, so the step's headers tell every rank
// what to expect of the others. An MTP block's first runs even at depth 0.
int Runner::BeginStep(const StepPlan& plan, int depth, std::span<const StepHeader> headers) {
  headers_.assign(headers.begin(), headers.end());
  step_ = sender_->Send(plan);
  chunks_.clear();
  // Only a sequence that resumes has a position which the host does not know.
  static_assert(kernels::kSlotTokens < kernels::kLeastChunkRows);
  for (const kernels::PlannedSequence& each : plan.sequences) {
    if (each.row_count < kernels::kLeastChunkRows) continue;
    chunks_.push_back({each.first_row, each.row_count, each.first_position,
                       each.slot * step_.slots.table_blocks});
  }
  if (depth == 0) step_.chains = 0;
  const model::ModelDescription& model = layers_.model();
  step_.block_rows = model.dspark.block_rows;
  step_.noise_token = model.dspark.noise_token;
  PlanLateLayers(plan);
  if (!model.has_prediction_block()) return 1;
  CONCLAVE_CHECK(depth <= kernels::kMostSlotDrafts);
  return 1 + std::max(depth, model.has_mtp_block() ? 1 : 0);
}

void Runner::PlanLateLayers(const StepPlan& plan) {
  late_.reset();
  if (std::ranges::none_of(headers_, &StepHeader::shallow_count)) return;
  late_headers_ = headers_;
  for (StepHeader& header : late_headers_) header.token_count -= header.shallow_count;
  if (std::ranges::none_of(late_headers_, &StepHeader::token_count)) late_headers_.clear();
  late_ = {step_.rows - plan.shallow_rows, step_.sequence_count - plan.shallow_sequences,
           late_headers_};
}

PassShape Runner::ShapePass(Pass pass, StepGraphs& graphs) {
  PassShape shape{pass, step_.rows, step_.sequence_count};
  const bool has_blocks = pass != Pass::kModel && step_.block_rows > 0;
  if (has_blocks && pass == Pass::kLaterDraft) return {pass};
  if (has_blocks || pass == Pass::kLaterDraft) {
    const int rows_of_a_chain = has_blocks ? step_.block_rows : 1;
    for (StepHeader& header : headers_) header.token_count = header.drafting * rows_of_a_chain;
    shape.rows = step_.chains * rows_of_a_chain;
    shape.sequences = step_.chains;
  }
  if (const int padded = graphs.BeginStep(headers_); padded > 0) {
    shape.rows = shape.sequences = padded;
  } else if (pass == Pass::kModel) {
    shape.chunks = chunks_;
    shape.late = late_;
  }
  return shape;
}

absl::Status Runner::QueuePass(int number, const Scoring& scoring, StepGraphs& graphs,
                               PassResult& result) {
  const Pass pass = KindOfPass(number);
  const PassShape shape = ShapePass(pass, graphs);
  const bool has_blocks = pass != Pass::kModel && step_.block_rows > 0;
  const int draws = pass == Pass::kModel ? step_.draws : step_.chains;
  int padded_draws = scoring.drawn_top == Scoring::kUnscored ? graphs.PadDraws(draws) : 0;
  if (has_blocks)
    padded_draws = std::min(padded_draws, workspace_->residual.rows.count / step_.block_rows);

  Workspace& space = *workspace_;
  const OutputHead::Source source{
      .pass = pass,
      .layers = layers_,
      .residual = space.residual.rows,
      .activation_type = space.scratch.activation_type(),
      .inputs = space.InputsOf(shape, std::max(draws, padded_draws)),
      .assumed = pass == Pass::kModel ? space.tokens : step_.slots.tokens,
      .drawn = space.drawn,
      .block_row = has_blocks ? number - kernels::kFirstDraftPass : OutputHead::kNoBlocks};
  device_.sampling().BeginPass(step_, number, space.drawn, source.inputs);
  if (const auto [first, end] = LayersOf(pass); first < end) {
    RETURN_IF_ERROR(graphs.Queue(pass, [this, shape, &graphs] {
      return layers_.Queue(shape, *workspace_, graphs.exchange(), device_,
                           [this] { pulse_.Beat(); });
    }));
  }
  if (padded_draws > 0) {
    // An MTP block's later passes are all alike.
    const int kind = has_blocks ? number : static_cast<int>(pass);
    RETURN_IF_ERROR(graphs.QueueHead(kind, padded_draws, [this, source] { head_->Draw(source); }));
  } else if (scoring.drawn_top == Scoring::kUnscored) {
    head_->Draw(source);
  } else {
    head_->DrawAndScore(source, scoring.drawn_top, result.sampled_scores);
  }
  device_.sampling().EndPass(step_, number, space.drawn, source.inputs);
  head_->ScorePrompt(source, scoring, result.prompt_scores);

  result.sampled_tokens.resize(draws);
  kernels::Download(device_, space.drawn, std::span(result.sampled_tokens));
  DownloadExpertOffsets(pass, result.expert_offsets);
  return absl::OkStatus();
}

std::pair<int, int> Runner::LayersOf(Pass pass) const {
  const model::ModelDescription& model = layers_.model();
  if (pass == Pass::kModel) return {0, model.main_layers()};
  if (pass == Pass::kLaterDraft && model.has_dspark()) return {0, 0};
  return {model.main_layers(), static_cast<int>(model.layers.size())};
}

void Runner::DownloadExpertOffsets(Pass pass, std::vector<int32_t>& offsets) {
  const auto [first, end] = LayersOf(pass);
  const std::vector<int32_t*>& starts = workspace_->expert_offsets;
  const int32_t* last =
      end < std::ssize(starts) ? starts[end] : starts.front() + workspace_->expert_offset_count;
  offsets.resize(last - starts[first]);
  kernels::Download(device_, starts[first], std::span(offsets));
}

void Runner::ForEachExpertLayer(
    std::span<const PassResult> passes,
    absl::FunctionRef<void(int, std::span<const int32_t>)> visit) const {
  const std::vector<int32_t*>& starts = workspace_->expert_offsets;
  for (int number = 0; number < std::ssize(passes); ++number) {
    const std::span<const int32_t> offsets = passes[number].expert_offsets;
    const auto [first, end] = LayersOf(KindOfPass(number));
    for (int layer = first; layer < end; ++layer) {
      const model::MoeSpec* moe = layers_.model().layers[layer].moe();
      if (moe == nullptr) continue;
      visit(layer, offsets.subspan(starts[layer] - starts[first], moe->experts + 1));
    }
  }
}

}  // namespace conclave::worker
