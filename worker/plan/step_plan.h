// What passes between the scheduler and the runner. It is plain data, and points to nothing.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/sampling_operations.h"

namespace conclave::worker {

// A step runs the model's layers once, and then its MTP block, if it has one.
enum class Pass : uint8_t {
  kModel,
  kFirstDraft,  // the block, on the states that the model left
  kLaterDraft,  // the block, on its own
};

// Rows whose logits are needed.
struct LogitRows {
  static constexpr int kUnscored = -1;

  std::vector<int32_t> rows;
  // How many of the likeliest tokens to score beside the actual one: the most that any row wants.
  int top = kUnscored;
};

// One sequence's range of the sampled rows: its last known token's, and then each draft's. It is
// empty for a sequence that has not caught up.
struct SequenceDraws {
  int first = 0;
  int count = 0;
  bool may_draft = false;  // whether it has caught up, and has the pages that drafting needs
};

struct StepPlan {
  Pass pass = Pass::kModel;
  // One of each for each row. A position is RoPE's; `sequences` say where a row is in the KV cache.
  // V4's compressed entries are rotated by their place in the cache instead.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<kernels::SequenceRows> sequences;
  // One for each pool, with the same offsets in blocks. A draft pass uses the model's.
  std::vector<std::vector<int32_t>> page_tables;
  // In the block's passes, the row of the previous pass whose state each row takes.
  std::vector<int32_t> state_rows;

  // The rows after which a token is drawn, and how.
  std::vector<SequenceDraws> draws;  // in the model's pass, one for each sequence
  LogitRows sampled;
  std::vector<kernels::SamplingRow> sampling;  // `allowed` is left for the runner
  std::vector<kernels::LogitEdit> edits;
  // The entries of `sampling` that a grammar constrains, in order, and their masks end to end.
  std::vector<int32_t> masked_draws;
  std::vector<uint32_t> masks;

  // The rows that precede a prompt token whose log-probability was asked for, and that token.
  LogitRows prompt;
  std::vector<int32_t> prompt_targets;

  int64_t prefill_work = 0;  // see PrefillWork

  bool empty() const { return tokens.empty(); }

  // Keeps the arrays' capacity, since page tables and edits run to megabytes.
  void Clear() {
    for (auto* array :
         {&tokens, &positions, &sampled.rows, &masked_draws, &prompt.rows, &prompt_targets}) {
      array->clear();
    }
    for (std::vector<int32_t>& table : page_tables) table.clear();
    sequences.clear();
    draws.clear();
    sampling.clear();
    edits.clear();
    masks.clear();
    prefill_work = 0;
    sampled.top = prompt.top = LogitRows::kUnscored;
  }
};

struct StepResult {
  std::vector<int32_t> sampled_tokens;
  // As Device::Score fills them: 1 + top for each row, which is none if the rows are unscored.
  std::vector<kernels::TokenScore> sampled_scores;
  std::vector<kernels::TokenScore> prompt_scores;
};

// For each of a step's sequences, guesses at what follows the tokens that the step gives it. It
// may be empty if there are none at all.
using Drafts = std::vector<std::vector<int32_t>>;

}  // namespace conclave::worker
