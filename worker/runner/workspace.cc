#include "worker/runner/workspace.h"

#include <utility>

#include "base/status.h"
#include "worker/exchange/row_exchange.h"
#include "worker/runner/layer_stack.h"

namespace conclave::worker {
namespace {

absl::StatusOr<Rows> TakeFloats(int count, int width, kernels::Arena& memory) {
  ASSIGN_OR_RETURN(float* const data, memory.Take<float>(static_cast<size_t>(count) * width));
  return Rows{data, count, width};
}

absl::Status TakeExpertOffsets(const model::ModelDescription& model, Workspace& space) {
  std::vector<size_t> starts;
  for (const model::LayerSpec& layer : model.layers) {
    starts.push_back(space.expert_offset_count);
    if (layer.moe() != nullptr) space.expert_offset_count += layer.moe()->experts + 1;
  }
  ASSIGN_OR_RETURN(int32_t* const all, space.memory.Take<int32_t>(space.expert_offset_count));
  for (const size_t start : starts) space.expert_offsets.push_back(all + start);
  return absl::OkStatus();
}

absl::Status RunDry(const LayerStack& layers, WorkspaceLimits limits, Workspace& space) {
  const std::unique_ptr<ExpertExchange> exchange = MakeDryExchange(limits.group_size);
  for (const Pass pass : {Pass::kModel, Pass::kFirstDraft}) {
    if (pass != Pass::kModel && !layers.model().has_prediction_block()) break;
    RETURN_IF_ERROR(layers.Queue({pass, limits.max_rows, limits.max_rows}, space, *exchange,
                                 kernels::DryDevice(), [] {}));
  }
  if (!space.scratch.had_too_many_rows()) return absl::OkStatus();
  return InvalidArgument("--max-num-batched-tokens {} is too large for an EP group of {} ranks",
                         limits.max_rows, limits.group_size);
}

}  // namespace

absl::StatusOr<Workspace> Workspace::Allocate(const LayerStack& layers, WorkspaceLimits limits,
                                              kernels::Arena arena) {
  const model::ModelDescription& model = layers.model();
  const int rows = limits.max_rows;
  const Encoding type = limits.activation_type;
  Workspace space{.memory = std::move(arena), .scratch = kernels::ScratchStack::ForDryRun(type)};
  kernels::Arena& memory = space.memory;
  ASSIGN_OR_RETURN(space.tokens, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.positions, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.state_rows, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.sequences, memory.Take<kernels::SequenceRows>(rows));
  ASSIGN_OR_RETURN(space.live_rows, memory.Take<int32_t>(1));
  ASSIGN_OR_RETURN(space.drawn_rows, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.sampling, memory.Take<kernels::SamplingRow>(rows));
  ASSIGN_OR_RETURN(space.last_tokens, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.drawn, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.plan, PlanSender::TakeBuffers(rows, memory));
  ASSIGN_OR_RETURN(space.residual.rows, TakeFloats(rows, model.hidden_size, memory));
  ASSIGN_OR_RETURN(space.residual.streams,
                   TakeFloats(rows, model.streams.count * model.hidden_size, memory));
  RETURN_IF_ERROR(TakeExpertOffsets(model, space));

  RETURN_IF_ERROR(RunDry(layers, limits, space));
  const size_t scratch_bytes = space.scratch.peak_bytes();
  ASSIGN_OR_RETURN(std::byte* const scratch, memory.Take<std::byte>(scratch_bytes));
  space.scratch = {scratch, scratch_bytes, type};
  return space;
}

void Workspace::ClearExpertOffsets(int layer, kernels::Device& device) const {
  const int32_t* end = expert_offsets.front() + expert_offset_count;
  device.sampling().ZeroWords(expert_offsets[layer], static_cast<int>(end - expert_offsets[layer]));
}

}  // namespace conclave::worker
