#include "worker/scheduler/sequence.h"

#include <algorithm>
#include <limits>

namespace conclave {

Sequence::Sequence(const control::Submit& submit)
    : id_(submit.id()), decoding_(submit.decoding()), prompt_length_(submit.prompt_length()) {
  cache.prompt_length = prompt_length_;
  cache.scope = HashScope(submit.cache_scope());
  next_scored = decoding_.has_prompt_logprobs() ? 1 : prompt_length_;
  for (const auto& [token, bias] : decoding_.logit_bias()) notable_[token].bias = bias;
  for (const int32_t token : decoding_.stop_tokens()) notable_[token].stops = true;
  for (const int32_t token : submit.tokens()) Record(token);
}

SamplingRow Sequence::NextDraw(std::span<const int32_t> assumed, std::vector<LogitEdit>& edits,
                               const uint32_t* allowed) const {
  const size_t first_edit = edits.size();
  const int position = length() + static_cast<int>(assumed.size());
  const bool may_stop = allowed != nullptr || position - prompt_length_ >= decoding_.min_tokens();
  const auto add_edit = [&](int32_t token, const Notable& notable) {
    const auto count = notable.generated_count + std::ranges::count(assumed, token);
    LogitEdit edit{.token = token, .bias = notable.bias};
    if (notable.seen || count > 0) edit.repetition = decoding_.repetition_penalty();
    if (count > 0) {
      edit.offset -=
          decoding_.presence_penalty() + decoding_.frequency_penalty() * static_cast<float>(count);
    }
    if (notable.stops && !may_stop) edit.offset = -std::numeric_limits<float>::infinity();
    if (edit.repetition != 1 || edit.offset != 0 || edit.bias != 0) edits.push_back(edit);
  };
  for (const auto& [token, notable] : notable_) add_edit(token, notable);
  for (auto token = assumed.begin(); token != assumed.end(); ++token) {
    const bool is_first = std::ranges::find(assumed, *token) == token;
    if (is_first && !notable_.contains(*token)) add_edit(*token, {});
  }
  return {.seed = decoding_.seed(),
          .position = position,
          .temperature = decoding_.temperature(),
          .min_p = decoding_.min_p(),
          .top_k = decoding_.top_k(),
          .top_p = decoding_.top_p(),
          .first_edit = static_cast<int32_t>(first_edit),
          .edit_count = static_cast<int32_t>(edits.size() - first_edit),
          .allowed = allowed};
}

bool Sequence::StopsAt(int32_t token) const {
  const auto found = notable_.find(token);
  return found != notable_.end() && found->second.stops;
}

v1::FinishReason Sequence::Append(int32_t token) {
  Record(token);
  if (StopsAt(token)) return v1::FINISH_REASON_STOP;
  return generated() >= decoding_.max_tokens() ? v1::FINISH_REASON_LENGTH
                                               : v1::FINISH_REASON_UNSPECIFIED;
}

void Sequence::Record(int32_t token) {
  tokens_.push_back(token);
  const bool penalized = decoding_.repetition_penalty() != 1 || decoding_.presence_penalty() != 0 ||
                         decoding_.frequency_penalty() != 0;
  if (!penalized) return;
  Notable& notable = notable_[token];
  notable.seen = true;
  if (generated() > 0) ++notable.generated_count;
}

}  // namespace conclave
