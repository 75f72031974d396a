// The activations of a step, allocated once for the largest step.
#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/device.h"
#include "model/model_description.h"

namespace conclave::worker {

// How many values a row takes in each of attention's buffers.
struct AttentionWidths {
  int queries = 0;
  int keys = 0;
  int values = 0;
  int attended = 0;
  int low_queries = 0;
  int selected_entries = 0;
  int parts = 0;  // not a buffer, but how many heads or groups are multiplied apart
};

// Each buffer is sized for the widest layer that uses it.
struct Workspace {
  // A rank computes at most `max_rows` rows of its own, and its experts may be sent as many by each
  // rank of the group.
  static absl::StatusOr<Workspace> Allocate(const model::ModelDescription& model, int max_rows,
                                            int group_size, kernels::Arena arena);

  // ExpertGroups::offsets for the parts of so many rows, when they are sorted part by part.
  int32_t* PartOffsets(int rows) const { return part_offsets + rows * offsets_per_row_count; }

  kernels::Arena memory;

  int32_t* tokens = nullptr;
  kernels::SequenceRows* sequences = nullptr;
  int32_t* live_rows = nullptr;        // how many rows are not padding
  std::vector<float*> rotary_factors;  // for each of the model's ropes
  // With hyper-connections the residual is in `streams`. `residual` then holds what a sublayer or
  // the head reads of them, and what the sublayer gives back.
  float* streams = nullptr;
  float* stream_returns = nullptr;
  float* residual = nullptr;
  float* normed =
      nullptr;  // the input of attention or an MLP, and then its output if that has a norm

  float* queries = nullptr;  // the same memory as `expert_outputs`
  float* keys = nullptr;
  float* values = nullptr;
  float* attended = nullptr;  // the same memory as `mlp_hidden`
  float* low_queries = nullptr;
  int32_t* selected_entries = nullptr;
  int32_t* part_offsets = nullptr;
  size_t offsets_per_row_count = 0;

  float* mlp_hidden = nullptr;  // of a dense MLP, or of the experts

  float* router_logits = nullptr;
  kernels::Routing routing;
  kernels::ExpertGroups groups;  // `offsets` has `offsets_per_layer` entries for each layer in turn
  size_t offsets_per_layer = 0;
  float* expert_outputs = nullptr;

  // For a prediction block.
  int32_t* state_rows = nullptr;
  float* block_scratch = nullptr;  // the same memory as `expert_outputs`
};

}  // namespace conclave::worker
