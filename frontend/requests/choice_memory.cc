#include "frontend/requests/choice_memory.h"

#include <vector>

namespace conclave::frontend {
namespace {

// Its entries in the tables of both processes, and its text's decoder.
constexpr size_t kBytesOfAChoice = 4 << 10;
// An entry in the sequence's table, and an edit of a logit in each step.
constexpr size_t kBytesOfAnEditedToken = 32;
// Besides its masks.
constexpr size_t kBytesOfAMatcher = 16 << 10;
// Each of these is in a message, and then in JSON.
constexpr size_t kBytesOfAScore = 256;
constexpr size_t kBytesOfAReturnedToken = 20;
constexpr size_t kCopiesOfReturnedText = 4;

size_t CountDistinct(const SharedList<int32_t>& tokens, int vocabulary_size) {
  std::vector<bool> seen(vocabulary_size);
  size_t count = 0;
  for (const int32_t token : tokens) {
    count += seen[token] ? 0 : 1;
    seen[token] = true;
  }
  return count;
}

size_t BytesOfScores(const google::protobuf::RepeatedPtrField<v1::TokenLogprobs>& list) {
  size_t scores = 0;
  for (const v1::TokenLogprobs& token : list) scores += 1 + token.top_size();
  return scores * kBytesOfAScore;
}

}  // namespace

ChoiceBytes BytesOf(const Choice& choice, size_t settings_bytes, int vocabulary_size) {
  const control::Decoding& settings = *choice.settings;
  const size_t length = choice.prompt.size();
  ChoiceBytes bytes{.lasting = kBytesOfAChoice + settings_bytes + length * sizeof(int32_t) +
                               choice.stops.stop_strings.bytes_of_a_filter()};
  if (settings.repetition_penalty() != 1) {
    bytes.lasting += CountDistinct(choice.prompt, vocabulary_size) * kBytesOfAnEditedToken;
  }
  const bool has_masks = settings.has_grammar() || choice.decoding.has_reasoning_budget() ||
                         !settings.allowed_tokens().empty() || !settings.banned_runs().empty();
  if (choice.decoding.min_tokens() > 0 || has_masks) {
    bytes.lasting += settings.stop_tokens_size() * kBytesOfAnEditedToken;
  }
  if (has_masks) bytes.lasting += kBytesOfAMatcher + vocabulary_size / 4;

  // Freed pages stay with a process for a while, so a queue at each end may hold what was sent.
  bytes.first_reply = 2 * settings_bytes + length * sizeof(int32_t);
  if (choice.echo) bytes.first_reply += choice.echo->size() * kCopiesOfReturnedText;
  if (choice.return_prompt_token_ids) bytes.first_reply += length * kBytesOfAReturnedToken;
  if (settings.has_prompt_logprobs()) {
    bytes.first_reply += length * (1 + settings.prompt_logprobs()) * kBytesOfAScore;
  }
  return bytes;
}

size_t BytesOf(const v1::GenerateReply& reply) {
  size_t text = reply.text().size() + 2 * reply.reasoning().size() + reply.stop_string().size();
  for (const v1::ToolCall& call : reply.tool_calls()) {
    text += call.id().size() + call.name().size() + call.arguments().size();
  }
  const size_t tokens = reply.token_ids().size() + reply.prompt_token_ids().size();
  return text * kCopiesOfReturnedText + tokens * kBytesOfAReturnedToken +
         BytesOfScores(reply.logprobs()) + BytesOfScores(reply.prompt_logprobs());
}

}  // namespace conclave::frontend
