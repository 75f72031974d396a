// The three shapes that log-probabilities have in OpenAI's and vLLM's responses.
#pragma once

#include <cstdint>
#include <string>

#include "conclave/v1/inference.pb.h"
#include "frontend/http/json_writer.h"

namespace conclave::frontend {

// Each method writes one value.
class LogprobWriter {
 public:
  // With `tokens_as_ids`, a token is spelt "token_id:123".
  LogprobWriter(JsonWriter& json, bool tokens_as_ids)
      : json_(json), tokens_as_ids_(tokens_as_ids) {}

  void WriteForChat(const v1::GenerateReply& reply);
  // With `echo`, the prompt's come first. `text_offset` counts the characters of the choice's
  // earlier tokens, and is advanced.
  void WriteForCompletion(const v1::GenerateReply& reply, bool echo, int64_t& text_offset);
  void WriteForPrompt(const v1::GenerateReply& reply);

 private:
  void WriteChatFields(const v1::Logprob& logprob);
  void WriteTopByText(const v1::TokenLogprobs& scores);
  void WriteById(const v1::Logprob& logprob);
  std::string TokenText(const v1::Logprob& logprob) const;

  JsonWriter& json_;
  bool tokens_as_ids_;
};

}  // namespace conclave::frontend
