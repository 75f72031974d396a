#include "grammar/cursor.h"

#include <algorithm>
#include <utility>

#include <xgrammar/matcher.h>

#include "base/status.h"
#include "grammar/mask_bits.h"
#include "grammar/schema/late_checks.h"
#include "grammar/work_limit.h"

namespace conclave::grammar {
namespace {

// A token of an ordinary grammar takes microseconds. An ambiguous one takes longer with each.
const WorkLimit kPerToken{std::chrono::seconds(2)};

bool Contains(std::span<const int32_t> tokens, int32_t token) {
  return std::ranges::find(tokens, token) != tokens.end();
}

}  // namespace

GrammarCursor::GrammarCursor(CompiledGrammar grammar, OutputRules rules)
    : grammar_(std::move(grammar)), rules_(std::move(rules)) {
  if (grammar_.tables && rules_.begins_after.empty()) begins_at_ = 0;
  if (rules_.tokens.budget) meter_.emplace(*rules_.tokens.budget, rules_.vocabulary);
}

GrammarCursor::~GrammarCursor() = default;

absl::Status GrammarCursor::Advance(std::span<const int32_t> tokens,
                                    std::span<const int32_t> drafts) {
  if (grammar_.tables && !matcher_) {
    RETURN_IF_ERROR(RunLimited(kPerToken, [&] {
      matcher_ = std::make_unique<xgrammar::GrammarMatcher>(*grammar_.tables);
    }));
  }
  for (const int32_t token : tokens) RETURN_IF_ERROR(Push(token));
  RETURN_IF_ERROR(RunLateChecks());
  masks_.clear();
  ASSIGN_OR_RETURN(bool goes_on, AddMask());
  if (!goes_on) return InvalidArgument("it allows no token after {} tokens", output_.size());

  const size_t known = output_.size();
  for (const int32_t draft : drafts) {
    if (!Allows(mask(allowed_drafts()), draft) || Ends(draft)) break;
    RETURN_IF_ERROR(Push(draft));
    ASSIGN_OR_RETURN(goes_on, AddMask());
    if (goes_on && RunLateChecks().ok()) continue;
    // That is an error only if the model draws the draft.
    masks_.pop_back();
    break;
  }
  while (output_.size() > known) Pop();
  return absl::OkStatus();
}

bool GrammarCursor::Ends(int32_t token) const { return Contains(rules_.end_tokens, token); }

absl::Status GrammarCursor::Push(int32_t token) {
  output_.push_back(token);
  if (meter_) meter_->Push(token);
  if (!matcher_) return absl::OkStatus();
  if (!begins_at_) {
    const size_t length = std::min(output_.size(), rules_.begins_after.size());
    if (std::ranges::equal(std::span(output_).last(length), rules_.begins_after)) {
      begins_at_ = output_.size();
    }
    return absl::OkStatus();
  }
  bool accepted = false;
  RETURN_IF_ERROR(RunLimited(kPerToken, [&] {
    // This forgets whether a mask was made here, which a rule with a token budget would notice.
    matcher_->Rollback(0);
    accepted = matcher_->AcceptToken(token);
  }));
  return accepted ? absl::OkStatus() : Internal("it refused token {}", token);
}

void GrammarCursor::Pop() {
  if (begins_at_ == output_.size()) {
    begins_at_.reset();
  } else if (begins_at_) {
    matcher_->Rollback(1);
  }
  if (meter_) meter_->Pop();
  output_.pop_back();
}

absl::Status GrammarCursor::RunLateChecks() const {
  if (!matcher_) return absl::OkStatus();
  for (const auto& [check, text] : matcher_->GetCaptures()) {
    RETURN_IF_ERROR(RunLateCheck(check, text));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> GrammarCursor::AddMask() {
  Mask& mask = masks_.emplace_back();
  const int vocabulary = matcher_ ? grammar_.tables->GetTokenizerInfo().GetVocabSize()
                                  : static_cast<int>(rules_.vocabulary->size());
  int64_t words = xgrammar::GetBitmaskSize(vocabulary);
  mask.resize(words, ~uint32_t{0});
  DLTensor tensor{.data = mask.data(),
                  .device = {kDLCPU, 0},
                  .ndim = 1,
                  .dtype = xgrammar::GetBitmaskDLType(),
                  .shape = &words};
  if (begins_at_) {
    RETURN_IF_ERROR(RunLimited(kPerToken, [&] { matcher_->FillNextTokenBitmask(&tensor); }));
  }
  // XGrammar may set the bits past the last token.
  if (vocabulary % 32 != 0) mask.back() &= BitOf(vocabulary) - 1;
  ApplyRules(mask);
  return AllowsAny(mask);
}

void GrammarCursor::ApplyRules(Mask& mask) const {
  const bool may_end = begins_at_ && matcher_->IsCompleted();
  for (const int32_t token : rules_.end_tokens) (may_end ? Allow : Forbid)(mask, token);
  ApplyTokenRules(rules_.tokens, meter_ ? &*meter_ : nullptr, output_, mask);
  if (may_end && !AllowsAny(mask)) {
    for (const int32_t token : rules_.end_tokens) Allow(mask, token);
  }

  const bool too_short = std::ssize(output_) < rules_.min_tokens;
  std::vector<int32_t> removed;
  const auto remove = [&](int32_t token) {
    if (Allows(mask, token)) removed.push_back(token);
    Forbid(mask, token);
  };
  if (too_short) std::ranges::for_each(rules_.stop_tokens, remove);
  for (const int32_t token : rules_.end_tokens) {
    if (!Contains(rules_.stop_tokens, token)) remove(token);
  }
  if (AllowsAny(mask)) return;
  for (const int32_t token : removed) Allow(mask, token);
}

}  // namespace conclave::grammar
