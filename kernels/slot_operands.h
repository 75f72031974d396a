// A running sequence has a slot on the device, where one step leaves what the next one needs. So a
// step can be queued before the host has seen the tokens of the step before it. Every pointer here
// addresses device memory.
#pragma once

#include <cstdint>

#include "kernels/operands.h"
#include "kernels/sampling_operands.h"

namespace conclave::kernels {

// A slot holds the sequence's last token, and the drafts that follow it.
inline constexpr int kMostSlotDrafts = 5;
inline constexpr int kSlotTokens = 1 + kMostSlotDrafts;

struct SlotPlace {
  int32_t position = 0;  // of the slot's first token, in the KV cache
  int32_t row = 0;       // of the step, after which that token was drawn
};

struct Slots {
  int32_t* tokens = nullptr;    // [slots, kSlotTokens]
  SlotPlace* places = nullptr;  // [slots]
  uint32_t* tallies = nullptr;  // [slots, vocabulary], as in LogitEdits
  float* biases = nullptr;      // [slots, vocabulary]
  uint32_t* masks = nullptr;    // those of the current step, end to end
  int vocabulary = 0;
  int table_blocks = 0;  // a slot's SequenceRows::table_offset is its number times this
};

// In place of a mask or a chain.
inline constexpr int32_t kNoIndex = -1;

// One sequence's part in a step, as the host planned it.
struct PlannedSequence {
  int32_t slot = 0;
  // As in SequenceRows.
  int32_t first_row = 0;
  int32_t row_count = 0;
  int32_t first_position = 0;

  // Its range among the step's draws, which follow its last rows: its last known token's, and then
  // each draft's. The range is empty until the sequence has caught up.
  int32_t first_draw = 0;
  int32_t draw_count = 0;
  int32_t first_mask = kNoIndex;  // with a grammar, each draw has one

  // Its place among the sequences that may draft.
  int32_t chain = kNoIndex;
  int32_t next_token = 0;     // if it has no draws, the one that follows its rows
  int32_t last_position = 0;  // the last that it has a page for, and at which it needs no row

  // Whether its tokens and its first position are the slot's. The planned positions are then those
  // that it has if the step before accepted no draft.
  bool resumes = false;
  // Whether its draws use the slot's tallies, and its biases.
  bool is_edited = false;
  bool is_biased = false;
  SamplingRow sampling;  // what all its draws share: no position, assumed tokens or pointers
};

struct PlannedStep {
  const PlannedSequence* sequences = nullptr;
  // One of each for each row. The positions are RoPE's.
  const int32_t* tokens = nullptr;
  const int32_t* positions = nullptr;
  int sequence_count = 0;
  int rows = 0;
  int draws = 0;
  int chains = 0;  // if it is 0, no sequence drafts
  Slots slots;
  // Unless this is 0, the drafter is DSpark, whose blocks have so many rows.
  int block_rows = 0;
  int32_t noise_token = 0;
};

// A step's passes are numbered. The model's comes first. In an MTP block's, row p takes the state
// at p and token p + 1, and predicts token p + 2. The block's first pass has all of the step's
// rows, to keep its cache whole, and each later one a row for each chain. In all of them each chain
// draws a draft, with the edits and the noise that the model will have there, so that the two agree
// at any temperature as far as their distributions do.
//
// DSpark runs layers only in its first pass, on a block for each chain: the last token that was
// drawn, and then noise. Its batch has one row for each block, at the position before that token.
// Every pass draws from the next row of the blocks.
inline constexpr int kModelPass = 0;
inline constexpr int kFirstDraftPass = 1;

// What a pass and its head read. The three sizes may include padding.
struct PassInputs {
  int32_t* tokens = nullptr;
  int32_t* positions = nullptr;
  int32_t* state_rows = nullptr;  // the row of the previous pass whose state each row takes
  int32_t* live_rows = nullptr;   // one value: how many rows are not padding
  SequenceRows* sequences = nullptr;
  int32_t* drawn_rows = nullptr;  // the row after which each draw is made
  // The assumed tokens are `tokens` in the model's pass, and the slots' in the others.
  SamplingRow* sampling = nullptr;
  int rows = 0;
  int sequence_count = 0;
  int draws = 0;
  int32_t* last_tokens = nullptr;  // for DSpark: the token that each draw follows
};

struct WordPatch {
  int32_t index = 0;
  uint32_t value = 0;
};

// Under kSet, patches that share an index must share a value.
enum class PatchRule : uint8_t { kSet, kOr, kAdd };

}  // namespace conclave::kernels
