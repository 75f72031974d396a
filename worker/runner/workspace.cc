#include "worker/runner/workspace.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/status.h"
#include "worker/runner/latent_attention.h"
#include "worker/runner/pass_input.h"

namespace conclave::worker {
namespace {

// The most that any layer needs for one row.
struct Widths {
  AttentionWidths attention;
  size_t dense_hidden = 0;
  size_t experts = 0;
  size_t experts_per_row = 0;
  size_t expert_hidden = 0;
};

AttentionWidths WidthsOf(const model::AttentionSpec& spec) {
  if (spec.latent) return LatentAttentionWidths(spec);
  const int queries = spec.heads * spec.head_size;
  const int keys = spec.kv_heads * spec.head_size;
  return {.queries = queries, .keys = keys, .values = keys, .attended = queries};
}

void Widen(AttentionWidths& widths, const AttentionWidths& needed) {
  using Of = AttentionWidths;
  for (int Of::* field : {&Of::queries, &Of::keys, &Of::values, &Of::attended, &Of::low_queries,
                          &Of::selected_entries, &Of::parts}) {
    widths.*field = std::max(widths.*field, needed.*field);
  }
}

Widths WidestOf(const model::ModelDescription& model) {
  Widths widths;
  const auto widen = [](size_t& width, size_t needed) { width = std::max(width, needed); };
  for (const model::LayerSpec& layer : model.layers) {
    Widen(widths.attention, WidthsOf(layer.attention));
    widen(widths.dense_hidden, layer.dense_width());
    if (const model::MoeSpec* moe = layer.moe()) {
      widen(widths.experts, moe->experts);
      widen(widths.experts_per_row, moe->experts_per_token);
      widen(widths.expert_hidden, moe->width);
    }
  }
  return widths;
}

}  // namespace

absl::StatusOr<Workspace> Workspace::Allocate(const model::ModelDescription& model, int max_rows,
                                              int group_size, kernels::Arena arena) {
  const Widths widths = WidestOf(model);
  const size_t rows = max_rows;
  const size_t own_assignments = rows * widths.experts_per_row;
  const size_t assignments = own_assignments * group_size;
  const AttentionWidths& attention = widths.attention;
  if (std::max(assignments, rows * attention.parts) > std::numeric_limits<int32_t>::max()) {
    return InvalidArgument("--max-num-batched-tokens {} is too large for a group of {} ranks",
                           max_rows, group_size);
  }

  Workspace space{.memory = std::move(arena)};
  kernels::Arena& memory = space.memory;
  ASSIGN_OR_RETURN(space.tokens, memory.Take<int32_t>(rows));
  ASSIGN_OR_RETURN(space.sequences, memory.Take<kernels::SequenceRows>(rows));
  ASSIGN_OR_RETURN(space.live_rows, memory.Take<int32_t>(1));
  for (const model::RopeSpec& rope : model.ropes) {
    ASSIGN_OR_RETURN(space.rotary_factors.emplace_back(),
                     memory.Take<float>(rows * 2 * rope.inverse_frequencies.size()));
  }
  const size_t streams = model.streams.count;
  ASSIGN_OR_RETURN(space.streams, memory.Take<float>(rows * streams * model.hidden_size));
  ASSIGN_OR_RETURN(space.stream_returns, memory.Take<float>(rows * streams * (1 + streams)));
  ASSIGN_OR_RETURN(space.residual, memory.Take<float>(rows * model.hidden_size));
  ASSIGN_OR_RETURN(space.normed, memory.Take<float>(rows * model.hidden_size));

  ASSIGN_OR_RETURN(space.keys, memory.Take<float>(rows * attention.keys));
  ASSIGN_OR_RETURN(space.values, memory.Take<float>(rows * attention.values));
  ASSIGN_OR_RETURN(space.low_queries, memory.Take<float>(rows * attention.low_queries));
  ASSIGN_OR_RETURN(space.selected_entries, memory.Take<int32_t>(rows * attention.selected_entries));
  // Every row count has its own, so that a recorded step needs no upload.
  const size_t offsets = space.offsets_per_row_count = attention.parts + 1;
  ASSIGN_OR_RETURN(space.part_offsets,
                   memory.Tabulate<int32_t>((rows + 1) * offsets, [&](size_t index) {
                     return static_cast<int32_t>(index / offsets * (index % offsets));
                   }));

  const size_t hidden = std::max(
      {rows * widths.dense_hidden, assignments * widths.expert_hidden, rows * attention.attended});
  ASSIGN_OR_RETURN(space.mlp_hidden, memory.Take<float>(hidden));
  space.attended = space.mlp_hidden;

  ASSIGN_OR_RETURN(space.router_logits, memory.Take<float>(rows * widths.experts));
  ASSIGN_OR_RETURN(space.routing.experts, memory.Take<int32_t>(own_assignments));
  ASSIGN_OR_RETURN(space.routing.weights, memory.Take<float>(own_assignments));
  space.offsets_per_layer = widths.experts + 1;
  ASSIGN_OR_RETURN(space.groups.offsets,
                   memory.Take<int32_t>(space.offsets_per_layer * model.layers.size()));
  ASSIGN_OR_RETURN(space.groups.source_rows, memory.Take<int32_t>(assignments));
  ASSIGN_OR_RETURN(space.groups.slots, memory.Take<int32_t>(assignments));
  const size_t outputs = std::max(
      {assignments * model.hidden_size, rows * attention.queries, rows * BlockScratchWidth(model)});
  ASSIGN_OR_RETURN(space.expert_outputs, memory.Take<float>(outputs));
  space.queries = space.block_scratch = space.expert_outputs;
  if (model.has_prediction_block()) {
    ASSIGN_OR_RETURN(space.state_rows, memory.Take<int32_t>(rows));
  }
  return space;
}

}  // namespace conclave::worker
