// What passes between the scheduler and the runner. It is plain data, and points to nothing.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/slot_operands.h"

namespace conclave::worker {

// A step runs the model's layers once, and then its drafter, if it has one.
enum class Pass : uint8_t {
  kModel,
  kFirstDraft,  // the block, on the states that the model left
  kLaterDraft,  // the block, on its own. DSpark then runs only its head
};

// Of the pass with this number; see kernels::kModelPass.
constexpr Pass KindOfPass(int number) {
  if (number == kernels::kModelPass) return Pass::kModel;
  return number == kernels::kFirstDraftPass ? Pass::kFirstDraft : Pass::kLaterDraft;
}

// DSpark keeps the logits of all its blocks at once, so it drafts for no more sequences of a rank.
inline constexpr int kMostDsparkChains = 64;

// The log-probabilities that a pass gives.
struct Scoring {
  static constexpr int kUnscored = -1;

  // How many of the likeliest tokens to score beside the actual one: the most that any row wants.
  int drawn_top = kUnscored;
  int prompt_top = kUnscored;
  // The rows that precede a prompt token whose log-probability was asked for, and that token.
  std::vector<int32_t> prompt_rows;
  std::vector<int32_t> prompt_targets;
};

// A new entry for a slot's page table.
struct PageChange {
  int32_t slot = 0;
  int32_t place = 0;
  int32_t page = 0;
};

// What a slot's tallies and biases are to hold, by token, in place of all that they held.
struct SlotEdits {
  int32_t slot = 0;
  std::vector<kernels::WordPatch> flags;      // set in the tallies
  std::vector<kernels::WordPatch> generated;  // added to them
  std::vector<kernels::WordPatch> biases;     // the bits of floats
};

// It has only what the device does not know from earlier plans, so each must run, and in order.
struct StepPlan {
  std::vector<kernels::PlannedSequence> sequences;
  // One of each for each row; a sequence that resumes has kNoToken. A position is RoPE's, and
  // `sequences` say where a row is in the KV cache. V4's compressed entries are rotated by their
  // place in the cache instead.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  int draws = 0;
  int chains = 0;  // the sequences that have caught up, and have the pages that drafting needs
  std::vector<uint32_t> masks;  // of the draws that a grammar constrains, end to end
  Scoring scoring;              // in the model's pass

  std::vector<std::vector<PageChange>> page_changes;  // for each pool
  std::vector<SlotEdits> slot_edits;

  int64_t prefill_work = 0;  // see PrefillWork
  // The last so many rows and sequences need not run model::LateLayers.
  int shallow_rows = 0;
  int shallow_sequences = 0;

  bool empty() const { return tokens.empty(); }

  // Keeps the capacity of the arrays that every step fills.
  void Clear() {
    sequences.clear();
    tokens.clear();
    positions.clear();
    draws = chains = shallow_rows = shallow_sequences = 0;
    masks.clear();
    scoring = {};
    for (std::vector<PageChange>& changes : page_changes) changes.clear();
    slot_edits.clear();
    prefill_work = 0;
  }
};

// Of one pass.
struct PassResult {
  std::vector<int32_t> sampled_tokens;
  // As SamplingOperations::Score fills them: 1 + top for each row, or none if the rows are
  // unscored.
  std::vector<kernels::TokenScore> sampled_scores;
  std::vector<kernels::TokenScore> prompt_scores;
  // For each MoE layer that it ran, end to end; see ExpertGroups::offsets.
  std::vector<int32_t> expert_offsets;
};

// For each of a step's sequences, guesses at what follows the tokens that the step gives it. It
// may be empty if there are none at all.
using Drafts = std::vector<std::vector<int32_t>>;

}  // namespace conclave::worker
