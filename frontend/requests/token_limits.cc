#include "frontend/requests/token_limits.h"

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "frontend/api/field_error.h"
#include "frontend/requests/sampling.h"
#include "text/parsers/lookahead.h"

namespace conclave::frontend {
namespace {

using TokenList = google::protobuf::RepeatedField<int32_t>;

absl::Status AppendTokens(const ServedModel& model, std::string_view text, TokenList& out) {
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                   model.tokenizer->Encode(text, /*add_special_tokens=*/false));
  out.Add(tokens.begin(), tokens.end());
  return absl::OkStatus();
}

bool IsDrawable(const ServedModel& model, const TokenList& tokens) {
  return !tokens.empty() && std::ranges::max(tokens) < model.vocabulary_size();
}

absl::Status SetBadWords(const v1::Sampling& asked, const ServedModel& model,
                         control::Decoding& decoding) {
  if (asked.bad_words_size() > kMaxBadWords) {
    return BadField("bad_words", "may have {} words, not {}", kMaxBadWords, asked.bad_words_size());
  }
  for (const std::string& given : asked.bad_words()) {
    if (given.empty() || given.size() > kMaxBadWordBytes) {
      return BadField("bad_words", "takes words of 1 to {} bytes, not {}", kMaxBadWordBytes,
                      given.size());
    }
    // A word of nothing but white space is meant as it is.
    const size_t first = given.find_first_not_of(text::kSpaces);
    const std::string word = first == std::string::npos ? given : given.substr(first);
    for (const std::string& spelling : {word, " " + word}) {
      v1::Tokens run;
      RETURN_IF_ERROR(Blaming("bad_words", AppendTokens(model, spelling, *run.mutable_ids())));
      if (IsDrawable(model, run.ids())) *decoding.add_banned_runs() = std::move(run);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status SetTokenLimits(const v1::Sampling& asked, const ServedModel& model,
                            control::Decoding& decoding) {
  if (asked.thinking_token_budget() < -1) {
    return BadField("thinking_token_budget", "must be -1 or more, not {}",
                    asked.thinking_token_budget());
  }
  RETURN_IF_ERROR(
      CheckTokens("allowed_token_ids", asked.allowed_token_ids(), model.vocabulary_size()));
  const std::set<int32_t> allowed(asked.allowed_token_ids().begin(),
                                  asked.allowed_token_ids().end());
  decoding.mutable_allowed_tokens()->Add(allowed.begin(), allowed.end());
  return SetBadWords(asked, model, decoding);
}

absl::Status SetReasoningBudget(const v1::Sampling& asked, const ServedModel& model,
                                text::ReplyStart start, bool reads_calls,
                                control::Decoding& decoding) {
  if (!HasReasoningBudget(asked) || start == text::ReplyStart::kContent) return absl::OkStatus();
  const text::ReasoningBounds bounds = text::BoundsOfReasoning(model.output_format, reads_calls);
  control::ReasoningBudget& budget = *decoding.mutable_reasoning_budget();
  budget.set_tokens(asked.thinking_token_budget());
  if (start == text::ReplyStart::kUndecided) budget.set_opening(bounds.opening);
  for (const std::string& end : bounds.ends) budget.add_ends(end);
  // Apart, so that the marker has the tokens that a grammar waits for.
  for (const std::string& text : {bounds.closing_words, bounds.ends.front()}) {
    if (!text.empty()) RETURN_IF_ERROR(AppendTokens(model, text, *budget.mutable_closing()));
  }
  if (!bounds.reopening.empty()) {
    RETURN_IF_ERROR(AppendTokens(model, bounds.reopening, *budget.mutable_reopening()));
    if (!IsDrawable(model, budget.reopening())) budget.clear_reopening();
  }
  if (IsDrawable(model, budget.closing())) return absl::OkStatus();
  return BadField("thinking_token_budget", "cannot be met: the model lacks the tokens of {}",
                  bounds.ends.front());
}

}  // namespace conclave::frontend
