#include "worker/scheduler/sequence.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include <absl/container/flat_hash_map.h>

namespace conclave::worker {
namespace {

control::Decoding Slimmed(control::Decoding decoding) {
  decoding.clear_logit_bias();
  if (decoding.has_grammar()) decoding.mutable_grammar()->clear_source();
  auto& stops = *decoding.mutable_stop_tokens();
  std::sort(stops.begin(), stops.end());
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  // Cleared fields keep their memory, which a copy does not take along.
  return {decoding};
}

size_t BytesOf(const control::Submit& submit) {
  constexpr size_t kBytesOfABias = 48;
  const control::Decoding& decoding = submit.decoding();
  return sizeof(int32_t) * (submit.tokens().size() + decoding.stop_tokens().size()) +
         kBytesOfABias * decoding.logit_bias().size() + decoding.grammar().source().size();
}

// The allocator keeps free pages amid those in use until it is asked. That takes milliseconds, and
// is done once for millions of tokens.
void NoteFreed(size_t bytes) {
  constexpr size_t kWorthReturningBytes = 16 << 20;
  static std::atomic<size_t> unreturned = 0;
  if (unreturned.fetch_add(bytes) + bytes < kWorthReturningBytes) return;
  unreturned = 0;
  malloc_trim(0);
}

}  // namespace

Sequence::Sequence(const control::Submit& submit)
    : id_(submit.id()),
      decoding_(Slimmed(submit.decoding())),
      prompt_length_(submit.prompt_length()),
      submit_bytes_(BytesOf(submit)) {
  cache.prompt_length = prompt_length_;
  cache.scope = HashScope(submit.cache_scope());
  next_scored = decoding_.has_prompt_logprobs() ? 1 : prompt_length_;
  const auto output = submit.tokens().begin() + std::min(prompt_length_, submit.tokens_size());
  tokens_.assign(submit.tokens().begin(), output);
  TabulateEditedTokens(submit);
  std::for_each(output, submit.tokens().end(), [this](int32_t token) { Record(token); });
}

Sequence::~Sequence() { NoteFreed(submit_bytes_ + edited_tokens_.size() * sizeof(EditedToken)); }

void Sequence::TabulateEditedTokens(const control::Submit& submit) {
  absl::flat_hash_map<int32_t, EditedToken> by_token;
  for (const auto& [token, bias] : submit.decoding().logit_bias()) by_token[token].bias = bias;
  // No other penalty looks at the prompt.
  if (decoding_.repetition_penalty() != 1) {
    for (const int32_t token : tokens_) by_token[token].seen = 1;
  }
  edited_tokens_.reserve(by_token.size());
  for (const auto& [token, edited] : by_token) edited_tokens_.emplace_back(edited).token = token;
  std::ranges::sort(edited_tokens_, {}, &EditedToken::token);
}

bool Sequence::IsEdited(int32_t token) const {
  return std::ranges::binary_search(edited_tokens_, token, {}, &EditedToken::token);
}

kernels::SamplingRow Sequence::NextDraw(std::span<const int32_t> assumed,
                                        std::vector<kernels::LogitEdit>& edits,
                                        bool is_masked) const {
  const size_t first_edit = edits.size();
  const int position = length() + static_cast<int>(assumed.size());
  const bool may_stop = is_masked || position - prompt_length_ >= decoding_.min_tokens();
  const auto add_edit = [&](const EditedToken& edited) {
    const int32_t token = edited.token;
    const auto count = edited.generated_count + std::ranges::count(assumed, token);
    kernels::LogitEdit edit{.token = token, .bias = edited.bias};
    if (edited.seen != 0 || count > 0) edit.repetition = decoding_.repetition_penalty();
    if (count > 0) {
      edit.offset -=
          decoding_.presence_penalty() + decoding_.frequency_penalty() * static_cast<float>(count);
    }
    if (!may_stop && StopsAt(token)) edit.offset = -std::numeric_limits<float>::infinity();
    if (edit.repetition != 1 || edit.offset != 0 || edit.bias != 0) edits.push_back(edit);
  };
  std::ranges::for_each(edited_tokens_, add_edit);
  for (auto token = assumed.begin(); token != assumed.end(); ++token) {
    const bool is_first = std::ranges::find(assumed, *token) == token;
    if (is_first && !IsEdited(*token)) add_edit({.token = *token});
  }
  if (!may_stop) {
    for (const int32_t token : decoding_.stop_tokens()) {
      if (!IsEdited(token) && std::ranges::count(assumed, token) == 0) add_edit({.token = token});
    }
  }
  return {.seed = decoding_.seed(),
          .position = position,
          .temperature = decoding_.temperature(),
          .min_p = decoding_.min_p(),
          .top_k = decoding_.top_k(),
          .top_p = decoding_.top_p(),
          .first_edit = static_cast<int32_t>(first_edit),
          .edit_count = static_cast<int32_t>(edits.size() - first_edit)};
}

bool Sequence::StopsAt(int32_t token) const {
  return std::binary_search(decoding_.stop_tokens().begin(), decoding_.stop_tokens().end(), token);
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
  auto place = std::ranges::lower_bound(edited_tokens_, token, {}, &EditedToken::token);
  if (place == edited_tokens_.end() || place->token != token)
    place = edited_tokens_.insert(place, {.token = token});
  place->seen = 1;
  ++place->generated_count;
}

}  // namespace conclave::worker
