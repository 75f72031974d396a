// One choice's tokens and text, across however many attempts it takes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"
#include "frontend/requests/choice.h"
#include "text/detokenizer.h"
#include "text/stop_filter.h"
#include "text/tokenizer.h"

namespace conclave::frontend {

class Generation {
 public:
  // `tokenizer` must outlive the generation.
  Generation(Choice choice, const text::Tokenizer& tokenizer);

  // Describes an attempt that carries on from the tokens so far.
  control::Submit BeginAttempt(const control::AttemptId& id);

  // Takes in a step of the current attempt, and returns the reply for the client if there are new
  // tokens. They count one by one, so a stop among them drops those after it.
  absl::StatusOr<std::optional<v1::GenerateReply>> Advance(const control::Progress& progress);

  // The prompt, then the output.
  std::span<const int32_t> tokens() const {
    return tokens_.empty() ? std::span<const int32_t>(choice_.prompt) : tokens_;
  }
  const SharedList<BlockId>& prompt_blocks() const { return choice_.prompt_blocks; }
  const v1::Usage& usage() const { return usage_; }
  // Roughly what an attempt takes to send.
  size_t submit_bytes() const { return choice_.bytes.lasting; }
  int max_tokens() const { return choice_.decoding.max_tokens(); }

 private:
  void AddPromptDetails(v1::GenerateReply& reply);
  // Appends what the token makes final to `output`, and may end the reply.
  void AddToken(int32_t token, v1::FinishReason finish_reason, text::ParsedOutput& output,
                v1::GenerateReply& reply);
  // Sorts text into reasoning, calls and the answer, and ends the answer at a stop string.
  void AddText(std::string_view text, bool last, text::ParsedOutput& output);
  void Deliver(text::ParsedOutput output, v1::GenerateReply& reply) const;
  bool in_reasoning() const { return parser_ && parser_->in_reasoning(); }
  v1::TokenLogprobs WithTokenBytes(v1::TokenLogprobs logprobs) const;

  const text::Tokenizer& tokenizer_;
  Choice choice_;
  MemoryCharge memory_;
  std::vector<int32_t>
      tokens_;  // empty until there is output: a choice that waits shares its prompt
  text::Detokenizer detokenizer_;
  std::optional<text::OutputParser> parser_;
  text::StopFilter stops_;
  google::protobuf::RepeatedPtrField<v1::TokenLogprobs> prompt_logprobs_;
  v1::Usage usage_;
};

}  // namespace conclave::frontend
