// How a step's passes are made from its plan and its slots, one sequence at a time. The CPU's
// kernels and CUDA's share this. Whatever was drawn, it stays within the rows, the pages and the
// vocabulary that the plan allows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"
#include "kernels/host_device.h"
#include "kernels/slot_operands.h"

namespace conclave::kernels {

// The one rule by which drafts of any origin are accepted. Of `count` draws, those stand that were
// made after the last known token, and then after each draft for as long as the drafts equal the
// draws. A draw depends only on the tokens before it and on the seed, so these are the very tokens
// that would have come one step at a time. kNoToken can only come first, and alone.
CONCLAVE_HOST_DEVICE inline int CountVerified(const int32_t* drafts, const int32_t* drawn,
                                              int count) {
  for (int next = 1; next < count; ++next) {
    // A failed draw is left for the next step, so that the tokens before it reach the client.
    if (drafts[next - 1] != drawn[next - 1] || drawn[next] == kNoToken) return next;
  }
  return count;
}

// A failed draw keeps its row, and any token will do for it.
CONCLAVE_HOST_DEVICE inline int32_t OrAnyToken(int32_t drawn) {
  return drawn == kNoToken ? 0 : drawn;
}

// One of several threads that divide a loop.
struct LoopShare {
  int first = 0;
  int stride = 1;
};

class SequencePasses {
 public:
  CONCLAVE_HOST_DEVICE SequencePasses(const PlannedStep& step, int index, const PassInputs& inputs)
      : step_(step),
        index_(index),
        inputs_(inputs),
        own_(step.sequences[index]),
        slot_tokens_(step.slots.tokens + ptrdiff_t{own_.slot} * kSlotTokens),
        place_(step.slots.places[own_.slot]) {}

  // It writes to no slot.
  CONCLAVE_HOST_DEVICE void Begin(int pass, const int32_t* drawn, LoopShare share) const {
    if (pass == kModelPass) return BeginModelPass(share);
    const bool has_blocks = step_.block_rows > 0;
    if (pass == kFirstDraftPass && !has_blocks) TakeNextTokens(drawn, share);
    if (!drafts() || share.first != 0) return;
    const int drafted = pass - kFirstDraftPass;
    if (has_blocks) {
      if (drafted == 0) AddBlock();
      inputs_.last_tokens[own_.chain] = slot_tokens_[drafted];
    } else if (drafted > 0) {
      AddChainRow(drafted);
    }
    SamplingRow draw = DrawAt(place_.position + 1 + drafted);
    draw.first_assumed = own_.slot * kSlotTokens + 1;
    draw.assumed_count = drafted;
    inputs_.sampling[own_.chain] = draw;
    inputs_.drawn_rows[own_.chain] = drafted > 0 ? own_.chain : place_.row;
  }

  CONCLAVE_HOST_DEVICE void End(int pass, const int32_t* drawn) const {
    if (pass == kModelPass) return AcceptDrafts(drawn + own_.first_draw);
    if (drafts()) slot_tokens_[pass] = OrAnyToken(drawn[own_.chain]);
  }

 private:
  CONCLAVE_HOST_DEVICE bool drafts() const { return step_.chains > 0 && own_.chain != kNoIndex; }
  CONCLAVE_HOST_DEVICE int end_row() const { return own_.first_row + own_.row_count; }
  CONCLAVE_HOST_DEVICE int first_drawn_row() const { return end_row() - own_.draw_count; }
  CONCLAVE_HOST_DEVICE int table_offset() const { return own_.slot * step_.slots.table_blocks; }
  CONCLAVE_HOST_DEVICE ptrdiff_t vocabulary_offset() const {
    return ptrdiff_t{own_.slot} * step_.slots.vocabulary;
  }

  CONCLAVE_HOST_DEVICE SamplingRow DrawAt(int position) const {
    SamplingRow draw = own_.sampling;
    draw.position = position;
    if (own_.is_edited) draw.edits.tallies = step_.slots.tallies + vocabulary_offset();
    if (own_.is_biased) draw.edits.biases = step_.slots.biases + vocabulary_offset();
    return draw;
  }

  CONCLAVE_HOST_DEVICE void BeginModelPass(LoopShare share) const {
    const int first_position = own_.resumes ? place_.position : own_.first_position;
    for (int row = own_.first_row + share.first; row < end_row(); row += share.stride) {
      inputs_.tokens[row] = own_.resumes ? slot_tokens_[row - own_.first_row] : step_.tokens[row];
      inputs_.positions[row] = step_.positions[row] + first_position - own_.first_position;
    }
    if (share.first == 0) {
      inputs_.sequences[index_] = {own_.first_row, own_.row_count, first_position, table_offset()};
    }
    const ptrdiff_t mask_words = DivideRoundingUp(step_.slots.vocabulary, 32);
    for (int drafted = share.first; drafted < own_.draw_count; drafted += share.stride) {
      const int row = first_drawn_row() + drafted;
      SamplingRow draw = DrawAt(first_position + row - own_.first_row + 1);
      draw.first_assumed = first_drawn_row() + 1;
      draw.assumed_count = drafted;
      if (own_.first_mask != kNoIndex) {
        draw.allowed = step_.slots.masks + (own_.first_mask + drafted) * mask_words;
      }
      inputs_.sampling[own_.first_draw + drafted] = draw;
      inputs_.drawn_rows[own_.first_draw + drafted] = row;
    }
  }

  CONCLAVE_HOST_DEVICE void AcceptDrafts(const int32_t* drawn) const {
    if (own_.draw_count == 0) return;
    const int verified =
        CountVerified(inputs_.tokens + first_drawn_row() + 1, drawn, own_.draw_count);
    for (int index = 0; own_.is_edited && index < verified; ++index) {
      step_.slots.tallies[vocabulary_offset() + OrAnyToken(drawn[index])] += kTallyGenerated;
    }
    slot_tokens_[0] = OrAnyToken(drawn[verified - 1]);
    const int row = first_drawn_row() + verified - 1;
    place_ = {inputs_.sequences[index_].first_position + row - own_.first_row + 1, row};
  }

  // The rows of rejected drafts are computed too. Like the model's own, they are written over
  // later.
  CONCLAVE_HOST_DEVICE void TakeNextTokens(const int32_t* drawn, LoopShare share) const {
    for (int row = own_.first_row + share.first; row < end_row(); row += share.stride) {
      if (row >= first_drawn_row()) {
        inputs_.tokens[row] = OrAnyToken(drawn[own_.first_draw + row - first_drawn_row()]);
      } else {
        inputs_.tokens[row] = row + 1 < end_row() ? step_.tokens[row + 1] : own_.next_token;
      }
      inputs_.state_rows[row] = row;
    }
  }

  CONCLAVE_HOST_DEVICE void AddChainRow(int drafted) const {
    const int row = own_.chain;
    // A chain that outruns its sequence stays on the last position.
    const int wanted = place_.position + drafted - 1;
    const int position = wanted < own_.last_position ? wanted : own_.last_position;
    inputs_.tokens[row] = slot_tokens_[drafted];
    inputs_.state_rows[row] = drafted > 1 ? row : place_.row;
    inputs_.sequences[row] = {row, 1, position, table_offset()};
    inputs_.positions[row] = RotaryPosition(position);
  }

  CONCLAVE_HOST_DEVICE void AddBlock() const {
    for (int index = 0; index < step_.block_rows; ++index) {
      const int row = own_.chain * step_.block_rows + index;
      inputs_.tokens[row] = index == 0 ? slot_tokens_[0] : step_.noise_token;
      inputs_.positions[row] = RotaryPosition(place_.position + index);
    }
    inputs_.sequences[own_.chain] = {own_.chain, 1, place_.position - 1, table_offset()};
  }

  // RoPE's positions count on from that of the sequence's last row.
  CONCLAVE_HOST_DEVICE int RotaryPosition(int position) const {
    return step_.positions[end_row() - 1] + position - (own_.first_position + own_.row_count - 1);
  }

  const PlannedStep& step_;
  const int index_;
  const PassInputs& inputs_;
  const PlannedSequence& own_;
  int32_t* const slot_tokens_;
  SlotPlace& place_;
};

// Fills what lies beyond the sequences' own rows and draws.
CONCLAVE_HOST_DEVICE inline void PadPass(const PlannedStep& step, int pass,
                                         const PassInputs& inputs, LoopShare share) {
  const bool has_blocks = pass != kModelPass && step.block_rows > 0;
  const bool has_all_rows = pass <= kFirstDraftPass && !has_blocks;
  const int batch_rows = has_all_rows ? step.rows : step.chains;
  const int rows = has_blocks ? step.chains * step.block_rows : batch_rows;
  if (share.first == 0) *inputs.live_rows = rows;
  for (int row = rows + share.first; row < inputs.rows; row += share.stride) {
    inputs.tokens[row] = inputs.positions[row] = inputs.state_rows[row] = 0;
  }
  const int sequences = has_all_rows ? step.sequence_count : step.chains;
  for (int index = sequences + share.first; index < inputs.sequence_count; index += share.stride) {
    inputs.sequences[index] = {batch_rows, 0, 0, 0};
  }
  const int draws = pass == kModelPass ? step.draws : step.chains;
  for (int draw = draws + share.first; draw < inputs.draws; draw += share.stride) {
    inputs.drawn_rows[draw] = 0;
    inputs.sampling[draw] = SamplingRow();
    if (has_blocks) inputs.last_tokens[draw] = 0;
  }
}

}  // namespace conclave::kernels
