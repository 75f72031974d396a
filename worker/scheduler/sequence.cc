#include "worker/scheduler/sequence.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <bit>

namespace conclave::worker {
namespace {

control::Decoding Slimmed(control::Decoding decoding) {
  decoding.clear_logit_bias();
  decoding.clear_allowed_tokens();
  decoding.clear_banned_runs();
  if (decoding.has_grammar()) decoding.mutable_grammar()->clear_source();
  auto& stops = *decoding.mutable_stop_tokens();
  std::sort(stops.begin(), stops.end());
  stops.erase(std::unique(stops.begin(), stops.end()), stops.end());
  // Cleared fields keep their memory, which a copy does not take along.
  return {decoding};
}

kernels::SamplingRow SamplingOf(const control::Submit& submit) {
  const control::Decoding& decoding = submit.decoding();
  return {.seed = decoding.seed(),
          .temperature = decoding.temperature(),
          .min_p = decoding.min_p(),
          .top_k = decoding.top_k(),
          .top_p = decoding.top_p(),
          .edits = {.repetition = decoding.repetition_penalty(),
                    .presence = decoding.presence_penalty(),
                    .frequency = decoding.frequency_penalty(),
                    .first_stop_position = submit.prompt_length() + decoding.min_tokens()}};
}

void AddPatches(std::span<const int32_t> tokens, uint32_t value,
                std::vector<kernels::WordPatch>& patches) {
  for (const int32_t token : tokens) patches.push_back({token, value});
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
      submit_bytes_(BytesOf(submit)),
      tokens_(submit.tokens().begin(), submit.tokens().end()),
      sampling_(SamplingOf(submit)) {
  cache.prompt_length = prompt_length_;
  cache.scope = HashScope(submit.cache_scope());
  next_scored = decoding_.has_prompt_logprobs() ? 1 : prompt_length_;
  biases_.reserve(submit.decoding().logit_bias().size());
  for (const auto& [token, bias] : submit.decoding().logit_bias()) {
    biases_.push_back({token, std::bit_cast<uint32_t>(bias)});
  }
}

Sequence::~Sequence() { NoteFreed(submit_bytes_); }

bool Sequence::is_penalized() const {
  const kernels::LogitEdits& edits = sampling_.edits;
  return edits.repetition != 1 || edits.presence != 0 || edits.frequency != 0;
}

bool Sequence::is_edited() const {
  return is_penalized() || is_biased() || length() < sampling_.edits.first_stop_position;
}

SlotEdits Sequence::EditsFor(int slot) const {
  SlotEdits edits{.slot = slot, .biases = biases_};
  const int prompt = std::min(prompt_length_, length());
  // No other penalty looks at the prompt.
  if (sampling_.edits.repetition != 1) {
    AddPatches(tokens().first(prompt), kernels::kTallyInPrompt, edits.flags);
  }
  if (length() < sampling_.edits.first_stop_position) {
    const auto& stops = decoding_.stop_tokens();
    AddPatches({stops.data(), static_cast<size_t>(stops.size())}, kernels::kTallyStops,
               edits.flags);
  }
  AddPatches(tokens().subspan(prompt), kernels::kTallyGenerated, edits.generated);
  return edits;
}

v1::FinishReason Sequence::Append(int32_t token) {
  tokens_.push_back(token);
  if (std::ranges::binary_search(decoding_.stop_tokens(), token)) return v1::FINISH_REASON_STOP;
  return length() >= max_length() ? v1::FINISH_REASON_LENGTH : v1::FINISH_REASON_UNSPECIFIED;
}

}  // namespace conclave::worker
