#include "tests/worker/hashed_model.h"

#include <algorithm>
#include <optional>
#include <span>

#include "kernels/sampling_operations.h"

namespace conclave::worker::hashed {
namespace {

uint64_t Mix(uint64_t state, uint64_t value) {
  state = (state + value + 1) * 0x9E3779B97F4A7C15U;
  return state ^ state >> 29;
}

float Score(uint64_t state, int32_t token) { return static_cast<float>(Mix(state, token) % 9973); }

// `cell(pool, position)` is where the sequence keeps that position. The block takes an `earlier`
// state, and the model does not.
template <typename Cell>
uint64_t Forward(const CacheLayout& layout, int32_t token, int position, Cell cell,
                 std::optional<uint64_t> earlier = std::nullopt) {
  uint64_t state = Mix(Mix(token, position), earlier.value_or(0));
  const int main_pools = static_cast<int>(layout.pools.size()) - layout.lookahead;
  for (int pool = earlier ? main_pools : 0; pool < main_pools + (earlier ? 1 : 0); ++pool) {
    cell(pool, position) = state;
    const int window = layout.pools[pool].window;
    for (int seen = window > 0 ? std::max(0, position - window + 1) : 0; seen <= position; ++seen) {
      state = Mix(state, cell(pool, seen));
    }
  }
  return state;
}

int32_t DrawAfter(std::span<const int32_t> tokens, uint64_t state, const control::Submit& submit) {
  if (submit.decoding().frequency_penalty() != 0) {
    state += std::ranges::count(tokens.subspan(submit.prompt_length()), 1);
  }
  return Draw(state, submit.decoding().seed() + tokens.size());
}

}  // namespace

int32_t Draw(uint64_t state, uint64_t seed) {
  const auto token = static_cast<int32_t>(Mix(state, seed) % kVocabulary);
  return token == kStopToken ? token : 1 + token % 2;
}

Output RunAlone(const CacheLayout& layout, const control::Submit& submit) {
  const control::Decoding& decoding = submit.decoding();
  std::vector cells(layout.pools.size(), std::vector<uint64_t>(kMaxLength));
  std::vector tokens(submit.tokens().begin(), submit.tokens().end());
  Output output;
  for (int position = 0; output.finish_reason == v1::FINISH_REASON_UNSPECIFIED; ++position) {
    const uint64_t state = Forward(layout, tokens[position], position,
                                   [&](int pool, int at) -> uint64_t& { return cells[pool][at]; });
    if (position + 1 < submit.prompt_length()) {
      if (decoding.has_prompt_logprobs())
        output.scores.push_back(Score(state, tokens[position + 1]));
      continue;
    }
    const int32_t token = tokens.emplace_back(DrawAfter(tokens, state, submit));
    output.tokens.push_back(token);
    if (decoding.has_logprobs()) output.scores.push_back(Score(state, token));
    if (std::ssize(output.tokens) == decoding.max_tokens()) {
      output.finish_reason = v1::FINISH_REASON_LENGTH;
    }
    if (token == kStopToken) output.finish_reason = v1::FINISH_REASON_STOP;
  }
  return output;
}

std::vector<int32_t> DraftAlone(const CacheLayout& layout, const control::Submit& submit,
                                std::vector<int32_t> tokens, int count) {
  std::vector cells(layout.pools.size(), std::vector<uint64_t>(kMaxLength));
  const auto cell = [&](int pool, int at) -> uint64_t& { return cells[pool][at]; };
  const auto known = static_cast<int>(tokens.size());
  uint64_t state = 0;
  for (int position = 0; position + 2 < known + count; ++position) {
    if (position + 1 < known) state = Forward(layout, tokens[position], position, cell);
    state = Forward(layout, tokens[position + 1], position, cell, state);
    if (position + 2 >= known) tokens.push_back(DrawAfter(tokens, state, submit));
  }
  return {tokens.begin() + known, tokens.end()};
}

PagedRunner::PagedRunner(const CacheLayout& layout, int slots, int max_rows)
    : layout_(layout),
      max_rows_(max_rows),
      page_tables_(layout.pools.size(),
                   std::vector<int32_t>(static_cast<size_t>(slots) * kMaxLength)),
      slot_tokens_(static_cast<size_t>(slots) * kernels::kSlotTokens),
      places_(slots),
      tallies_(static_cast<size_t>(slots) * kVocabulary) {
  for (const PoolLayout& pool : layout.pools) {
    pages_.emplace_back(pool.pages, std::vector<uint64_t>(layout.block_tokens));
  }
  SpoilSlots();
}

void PagedRunner::SpoilSlots() {
  for (std::vector<int32_t>& table : page_tables_) std::ranges::fill(table, -9);
  std::ranges::fill(slot_tokens_, 7);
  std::ranges::fill(places_, kernels::SlotPlace{999, 999});
  std::ranges::fill(tallies_, 999);
}

std::vector<PassResult> PagedRunner::Run(const StepPlan& plan, int depth) {
  UpdateSlots(plan);
  const kernels::PlannedStep step{.sequences = plan.sequences.data(),
                                  .tokens = plan.tokens.data(),
                                  .positions = plan.positions.data(),
                                  .sequence_count = static_cast<int>(plan.sequences.size()),
                                  .rows = static_cast<int>(plan.tokens.size()),
                                  .draws = plan.draws,
                                  .chains = depth > 0 ? plan.chains : 0,
                                  .slots = {.tokens = slot_tokens_.data(),
                                            .places = places_.data(),
                                            .tallies = tallies_.data(),
                                            .vocabulary = kVocabulary,
                                            .table_blocks = kMaxLength}};
  std::vector integers(5, std::vector<int32_t>(max_rows_));
  std::vector<kernels::SequenceRows> sequences(max_rows_);
  std::vector<kernels::SamplingRow> sampling(max_rows_);
  kernels::PassInputs inputs{integers[0].data(), integers[1].data(), integers[2].data(),
                             integers[3].data(), sequences.data(),   integers[4].data(),
                             sampling.data(),    max_rows_,          max_rows_};

  std::vector<PassResult> passes(1 + layout_.lookahead * std::max(depth, 1));
  const int32_t* drawn = nullptr;
  for (int pass = 0; pass < std::ssize(passes); ++pass) {
    const bool is_model = pass == kernels::kModelPass;
    inputs.draws = is_model ? step.draws : step.chains;
    cpu_->sampling().BeginPass(step, pass, drawn, inputs);
    RunLayers(pass, inputs);
    PassResult& result = passes[pass] =
        RunHead(inputs, is_model ? inputs.tokens : step.slots.tokens);
    drawn = result.sampled_tokens.data();
    cpu_->sampling().EndPass(step, pass, drawn, inputs);
    if (!is_model) continue;
    const Scoring& scoring = plan.scoring;
    result.sampled_scores = ScoreRows(inputs.drawn_rows, result.sampled_tokens, scoring.drawn_top);
    result.prompt_scores =
        ScoreRows(scoring.prompt_rows.data(), scoring.prompt_targets, scoring.prompt_top);
  }
  return passes;
}

void PagedRunner::UpdateSlots(const StepPlan& plan) {
  for (size_t pool = 0; pool < page_tables_.size(); ++pool) {
    for (const auto& [slot, place, page] : plan.page_changes[pool]) {
      page_tables_[pool].at(slot * kMaxLength + place) = page;
    }
  }
  for (const SlotEdits& edits : plan.slot_edits) {
    const auto own =
        std::span(tallies_).subspan(static_cast<size_t>(edits.slot) * kVocabulary, kVocabulary);
    std::ranges::fill(own, 0);
    for (const auto& [token, amount] : edits.generated) own[token] += amount;
  }
}

void PagedRunner::RunLayers(int pass, const kernels::PassInputs& inputs) {
  std::vector<uint64_t> states;
  for (const kernels::SequenceRows& rows : std::span(inputs.sequences, inputs.sequence_count)) {
    const auto cell = [&](int pool, int position) -> uint64_t& {
      const int page = page_tables_[pool].at(rows.table_offset + position / layout_.block_tokens);
      return pages_[pool].at(page)[position % layout_.block_tokens];
    };
    for (int row = rows.first_row; row < rows.first_row + rows.row_count; ++row) {
      std::optional<uint64_t> earlier;
      if (pass != kernels::kModelPass) earlier = states_.at(inputs.state_rows[row]);
      const int position = rows.first_position + row - rows.first_row;
      states.push_back(Forward(layout_, inputs.tokens[row], position, cell, earlier) +
                       (inputs.positions[row] - position));
    }
  }
  states_ = states;
}

PassResult PagedRunner::RunHead(const kernels::PassInputs& inputs, const int32_t* assumed) const {
  PassResult result;
  for (int index = 0; index < inputs.draws; ++index) {
    const kernels::SamplingRow& draw = inputs.sampling[index];
    uint64_t state = states_.at(inputs.drawn_rows[index]);
    if (draw.edits.tallies != nullptr) {
      state += draw.edits.tallies[1] / kernels::kTallyGenerated +
               std::ranges::count(std::span(assumed + draw.first_assumed, draw.assumed_count), 1);
    }
    result.sampled_tokens.push_back(Draw(state, draw.seed + draw.position));
  }
  return result;
}

std::vector<kernels::TokenScore> PagedRunner::ScoreRows(const int32_t* rows,
                                                        const std::vector<int32_t>& tokens,
                                                        int top) const {
  std::vector<kernels::TokenScore> scores;
  for (size_t index = 0; index < tokens.size(); ++index) {
    const float score = Score(states_.at(rows[index]), tokens[index]);
    scores.insert(scores.end(), 1 + top, {.token = tokens[index], .logprob = score});
  }
  return scores;
}

}  // namespace conclave::worker::hashed
