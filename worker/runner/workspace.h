// The device memory that a step uses, other than the weights and the KV cache.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/scratch_stack.h"
#include "model/model_description.h"
#include "worker/layers/residual.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/plan_sender.h"

namespace conclave::worker {

class LayerStack;

struct WorkspaceLimits {
  // A rank computes at most `max_rows` rows of its own, and its experts may be sent as many by each
  // rank of the group.
  int max_rows = 0;
  int group_size = 1;
  Encoding activation_type = Encoding::kFloat32;
};

// The part of a pass that runs the model's late layers: its first rows.
struct LateShape {
  int rows = 0;
  int sequences = 0;
  std::span<const StepHeader> headers;  // with every rank's late rows; empty if none has any
};

// All that the queued layers know of a pass; the rest they read from the workspace.
struct PassShape {
  Pass pass = Pass::kModel;
  int rows = 0;
  int sequences = 0;
  kernels::Chunks chunks;         // none in a pass that is recorded
  std::optional<LateShape> late;  // likewise, and none if that is all of every rank's rows
};

struct Workspace {
  // Sizes the scratch by a dry run of the largest step. With Arena::Counter it only measures.
  static absl::StatusOr<Workspace> Allocate(const LayerStack& layers, WorkspaceLimits limits,
                                            kernels::Arena arena);

  // The arrays below, for a pass of this shape that makes so many draws.
  kernels::PassInputs InputsOf(PassShape shape, int draws) const {
    return {tokens,   positions,  state_rows,      live_rows, sequences,  drawn_rows,
            sampling, shape.rows, shape.sequences, draws,     last_tokens};
  }

  Residual ResidualOf(int rows) const {
    return {residual.rows.slice(0, rows), residual.streams.slice(0, rows)};
  }

  // Of the layers from this one on, which a pass leaves out.
  void ClearExpertOffsets(int layer, kernels::Device& device) const;

  kernels::Arena memory;
  PlanSender::Buffers plan;
  // As in kernels::PassInputs.
  int32_t* tokens = nullptr;
  int32_t* positions = nullptr;
  int32_t* state_rows = nullptr;
  kernels::SequenceRows* sequences = nullptr;
  int32_t* live_rows = nullptr;  // how many rows are not padding
  int32_t* drawn_rows = nullptr;
  kernels::SamplingRow* sampling = nullptr;
  int32_t* last_tokens = nullptr;
  int32_t* drawn = nullptr;  // the tokens of the latest pass

  // These outlast a pass: the head and an MTP block read the residual, and statistics the offsets.
  Residual residual;
  std::vector<int32_t*> expert_offsets;  // for each layer, end to end; see ExpertGroups::offsets
  size_t expert_offset_count = 0;        // in all

  kernels::ScratchStack scratch;
};

}  // namespace conclave::worker
