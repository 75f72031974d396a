#include "worker/runner/output_head.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "conclave/control/control.pb.h"

namespace conclave::worker {
namespace {

constexpr size_t kSliceRows = 64;

size_t MaskWords(const model::ModelDescription& model) {
  return DivideRoundingUp(model.vocabulary_size, 32);
}

template <typename Values>
auto SliceFrom(size_t first, Values& values) {
  return std::span(values).subspan(first, std::min(kSliceRows, values.size() - first));
}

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
  Buffers buffers;
  ASSIGN_OR_RETURN(buffers.row_indices, memory.Take<int32_t>(kSliceRows));
  ASSIGN_OR_RETURN(buffers.gathered, memory.Take<float>(kSliceRows * model.hidden_size));
  ASSIGN_OR_RETURN(buffers.normed, memory.Take<float>(kSliceRows * model.hidden_size));
  ASSIGN_OR_RETURN(buffers.logits, memory.Take<float>(kSliceRows * model.vocabulary_size));
  ASSIGN_OR_RETURN(buffers.sampling, memory.Take<kernels::SamplingRow>(kSliceRows));
  ASSIGN_OR_RETURN(buffers.edits,
                   memory.Take<kernels::LogitEdit>(kSliceRows * model.vocabulary_size));
  ASSIGN_OR_RETURN(buffers.masks, memory.Take<uint32_t>(kSliceRows * MaskWords(model)));
  ASSIGN_OR_RETURN(buffers.tokens, memory.Take<int32_t>(kSliceRows));
  ASSIGN_OR_RETURN(buffers.scores, memory.Take<kernels::TokenScore>(
                                       kSliceRows * (1 + control::LIMIT_TOP_LOGPROBS)));
  return buffers;
}

void OutputHead::Run(const StepPlan& plan, const LayerStack& layers, Rows residual,
                     StepResult& result) {
  SampleRows(plan, layers, residual, result);
  ScorePromptRows(plan, layers, residual, result);
}

void OutputHead::SampleRows(const StepPlan& plan, const LayerStack& layers, Rows residual,
                            StepResult& result) {
  CONCLAVE_CHECK(plan.masks.size() == plan.masked_draws.size() * MaskWords(model_));
  const LogitRows& sampled = plan.sampled;
  result.sampled_tokens.resize(sampled.rows.size());
  result.sampled_scores.resize(sampled.rows.size() * (1 + sampled.top));
  for (size_t first = 0; first < sampled.rows.size(); first += kSliceRows) {
    UploadDraws(plan, first);
    const Rows logits = ComputeLogits(plan.pass, layers, residual, SliceFrom(first, sampled.rows));
    device_.sampling().Sample(logits, buffers_.sampling, buffers_.edits, buffers_.tokens);
    kernels::Download(device_, buffers_.tokens, SliceFrom(first, result.sampled_tokens));
    if (sampled.top != LogitRows::kUnscored) {
      Score(logits, sampled.top, first, result.sampled_scores);
    }
  }
}

void OutputHead::UploadDraws(const StepPlan& plan, size_t first) {
  const auto slice = SliceFrom(first, plan.sampling);
  std::vector draws(slice.begin(), slice.end());
  const int first_edit = draws.front().first_edit;
  const int edit_count = draws.back().first_edit + draws.back().edit_count - first_edit;
  for (kernels::SamplingRow& draw : draws) draw.first_edit -= first_edit;

  const size_t words = MaskWords(model_);
  const std::vector<int32_t>& masked = plan.masked_draws;
  const size_t first_mask =
      std::ranges::lower_bound(masked, static_cast<int32_t>(first)) - masked.begin();
  size_t masks = 0;
  for (const size_t draw : std::span(masked).subspan(first_mask)) {
    if (draw >= first + draws.size()) break;
    draws[draw - first].allowed = buffers_.masks + words * masks++;
  }
  kernels::Upload(device_, draws, buffers_.sampling);
  kernels::Upload(device_, std::span(plan.edits).subspan(first_edit, edit_count), buffers_.edits);
  kernels::Upload(device_, std::span(plan.masks).subspan(first_mask * words, masks * words),
                  buffers_.masks);
}

void OutputHead::ScorePromptRows(const StepPlan& plan, const LayerStack& layers, Rows residual,
                                 StepResult& result) {
  const LogitRows& prompt = plan.prompt;
  result.prompt_scores.resize(prompt.rows.size() * (1 + prompt.top));
  for (size_t first = 0; first < prompt.rows.size(); first += kSliceRows) {
    kernels::Upload(device_, SliceFrom(first, plan.prompt_targets), buffers_.tokens);
    const Rows logits = ComputeLogits(plan.pass, layers, residual, SliceFrom(first, prompt.rows));
    Score(logits, prompt.top, first, result.prompt_scores);
  }
}

Rows OutputHead::ComputeLogits(Pass pass, const LayerStack& layers, Rows residual,
                               std::span<const int32_t> rows) {
  const int count = static_cast<int>(rows.size());
  const Rows gathered{buffers_.gathered, count, model_.hidden_size, residual.type};
  const Rows normed{buffers_.normed, count, model_.hidden_size, residual.type};
  const Rows logits{buffers_.logits, count, model_.vocabulary_size};
  kernels::Upload(device_, rows, buffers_.row_indices);
  device_.GatherRows(residual, buffers_.row_indices, gathered);
  device_.RmsNorm(gathered, layers.FinalNorm(pass), normed);
  device_.Project(normed,
                  std::array{kernels::Projection{
                      .weight = layers.head(), .out = logits, .scale = model_.logit_scale}});
  return logits;
}

void OutputHead::Score(Rows logits, int top, size_t first,
                       std::vector<kernels::TokenScore>& scores) {
  CONCLAVE_CHECK(top <= control::LIMIT_TOP_LOGPROBS);
  const size_t per_row = 1 + top;
  device_.sampling().Score(logits, buffers_.tokens, top, buffers_.scores);
  kernels::Download(device_, buffers_.scores,
                    std::span(scores).subspan(first * per_row, logits.count * per_row));
}

}  // namespace conclave::worker
