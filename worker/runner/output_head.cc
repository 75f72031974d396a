#include "worker/runner/output_head.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/status.h"
#include "conclave/control/control.pb.h"
#include "kernels/sampling_operations.h"

namespace conclave::worker {
namespace {

constexpr size_t kSliceRows = 64;
static_assert(kMostDsparkChains <= kSliceRows);

}  // namespace

absl::StatusOr<OutputHead> OutputHead::Allocate(const model::ModelDescription& model,
                                                kernels::Device& device, kernels::Arena arena) {
  OutputHead head(model, device, std::move(arena));
  ASSIGN_OR_RETURN(head.buffers_, TakeBuffers(model, head.memory_));
  return head;
}

size_t OutputHead::Bytes(const model::ModelDescription& model) {
  kernels::Arena counter = kernels::Arena::Counter();
  CONCLAVE_CHECK(TakeBuffers(model, counter).ok());
  return counter.bytes();
}

absl::StatusOr<OutputHead::Buffers> OutputHead::TakeBuffers(const model::ModelDescription& model,
                                                            kernels::Arena& memory) {
  const size_t rows = kSliceRows * std::max(model.dspark.block_rows, 1);
  Buffers buffers;
  ASSIGN_OR_RETURN(buffers.row_indices, memory.Take<int32_t>(kSliceRows));
  ASSIGN_OR_RETURN(buffers.gathered, memory.Take<float>(rows * model.hidden_size));
  ASSIGN_OR_RETURN(buffers.normed, memory.Take<float>(rows * model.hidden_size));
  ASSIGN_OR_RETURN(buffers.logits, memory.Take<float>(rows * model.vocabulary_size));
  ASSIGN_OR_RETURN(buffers.markov_rows, memory.Take<float>(kSliceRows * model.dspark.markov_rank));
  ASSIGN_OR_RETURN(buffers.targets, memory.Take<int32_t>(kSliceRows));
  ASSIGN_OR_RETURN(buffers.scores, memory.Take<kernels::TokenScore>(
                                       kSliceRows * (1 + control::LIMIT_TOP_LOGPROBS)));
  return buffers;
}

void OutputHead::Draw(const Source& source) {
  for (int first = 0; first < source.inputs.draws; first += kSliceRows) DrawSlice(source, first);
}

void OutputHead::DrawAndScore(const Source& source, int top,
                              std::vector<kernels::TokenScore>& scores) {
  scores.resize(static_cast<size_t>(source.inputs.draws) * (1 + top));
  for (int first = 0; first < source.inputs.draws; first += kSliceRows) {
    Score(DrawSlice(source, first), source.drawn + first, top, first, scores);
  }
}

void OutputHead::ScorePrompt(const Source& source, const Scoring& scoring,
                             std::vector<kernels::TokenScore>& scores) {
  const size_t rows = scoring.prompt_rows.size();
  scores.resize(rows * (1 + scoring.prompt_top));
  for (size_t first = 0; first < rows; first += kSliceRows) {
    const size_t count = std::min(kSliceRows, rows - first);
    kernels::Upload(device_, std::span(scoring.prompt_rows).subspan(first, count),
                    buffers_.row_indices);
    kernels::Upload(device_, std::span(scoring.prompt_targets).subspan(first, count),
                    buffers_.targets);
    const Rows logits = ComputeLogits(source, buffers_.row_indices, static_cast<int>(count));
    Score(logits, buffers_.targets, scoring.prompt_top, first, scores);
  }
}

Rows OutputHead::DrawSlice(const Source& source, int first) {
  const kernels::PassInputs& inputs = source.inputs;
  const Rows logits = source.block_row != kNoBlocks
                          ? BlockLogits(source)
                          : ComputeLogits(source, inputs.drawn_rows + first,
                                          std::min<int>(kSliceRows, inputs.draws - first));
  device_.sampling().Sample(logits, inputs.sampling + first, source.assumed, source.drawn + first);
  return logits;
}

Rows OutputHead::ComputeLogits(const Source& source, const int32_t* rows, int count) {
  device_.GatherRows(source.residual, rows, {buffers_.gathered, count, model_.hidden_size});
  return ProjectGathered(source, count);
}

Rows OutputHead::ProjectGathered(const Source& source, int count) {
  Rows in{buffers_.gathered, count, model_.hidden_size};
  if (const kernels::Norm norm = source.layers.FinalNorm(source.pass); norm.weight != nullptr) {
    const Rows normed{buffers_.normed, count, model_.hidden_size, source.activation_type};
    device_.RmsNorm(std::exchange(in, normed), norm, normed);
  }
  const Rows logits{buffers_.logits, count, model_.vocabulary_size};
  device_.Project(in,
                  std::array{kernels::Projection{
                      .weight = source.layers.head(), .out = logits, .scale = model_.logit_scale}});
  if (model_.logit_cap != 0) {
    device_.gates().MapValues(logits, {kernels::ValueMap::Kind::kSoftCap, model_.logit_cap});
  }
  return logits;
}

// The head is read once, for all the rows of all the blocks. Each pass then finds its rows
// together.
Rows OutputHead::BlockLogits(const Source& source) {
  const int blocks = source.inputs.draws;
  const int rows = model_.dspark.block_rows;
  const int64_t width = model_.hidden_size;
  if (source.block_row == 0) {
    device_.latent().CopyRuns({source.residual.data, width, rows * width},
                              {rows, blocks, model_.hidden_size},
                              {buffers_.gathered, blocks * width, width});
    ProjectGathered(source, rows * blocks);
  }
  const Rows logits =
      Rows{buffers_.logits, 0, model_.vocabulary_size}.slice(source.block_row * blocks, blocks);
  source.layers.markov_head().Add(
      device_, source.inputs.last_tokens,
      {buffers_.markov_rows, blocks, model_.dspark.markov_rank, source.activation_type}, logits);
  return logits;
}

void OutputHead::Score(Rows logits, const int32_t* tokens, int top, size_t first,
                       std::vector<kernels::TokenScore>& scores) {
  CONCLAVE_CHECK(top <= control::LIMIT_TOP_LOGPROBS);
  const size_t per_row = 1 + top;
  device_.sampling().Score(logits, tokens, top, buffers_.scores);
  kernels::Download(device_, buffers_.scores,
                    std::span(scores).subspan(first * per_row, logits.count * per_row));
}

}  // namespace conclave::worker
