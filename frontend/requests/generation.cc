#include "frontend/requests/generation.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "frontend/api/random.h"
#include "frontend/requests/choice_memory.h"
#include "text/parsers/lookahead.h"

namespace conclave::frontend {
namespace {

bool IsLast(const v1::GenerateReply& reply) {
  return reply.finish_reason() != v1::FINISH_REASON_UNSPECIFIED;
}

bool EndsInSpace(const std::string& text) {
  return text::kSpaces.find(text.back()) != std::string_view::npos;
}

}  // namespace

Generation::Generation(Choice choice, const text::Tokenizer& tokenizer)
    : tokenizer_(tokenizer),
      choice_(std::move(choice)),
      detokenizer_(tokenizer, choice_.text),
      stops_(choice_.stops) {
  if (choice_.call_memory) {
    memory_ = choice_.call_memory->Split(choice_.bytes.lasting + choice_.bytes.first_reply);
  }
  usage_.set_prompt_tokens(static_cast<int32_t>(choice_.prompt.size()));
  if (!choice_.parsing) return;
  choice_.parsing->keeps_trailing_space =
      std::ranges::any_of(choice_.stops.stop_strings, EndsInSpace);
  parser_.emplace(*choice_.parsing);
}

control::Submit Generation::BeginAttempt(const control::AttemptId& id) {
  control::Submit submit;
  *submit.mutable_id() = id;
  submit.mutable_tokens()->Add(tokens().begin(), tokens().end());
  submit.set_prompt_length(usage_.prompt_tokens());
  if (choice_.settings) *submit.mutable_decoding() = *choice_.settings;
  submit.mutable_decoding()->MergeFrom(choice_.decoding);
  submit.set_cache_scope(choice_.cache_scope);
  // The prompt's scores go out with the first token. Until then, each attempt makes them afresh.
  prompt_logprobs_.Clear();
  if (usage_.completion_tokens() > 0) submit.mutable_decoding()->clear_prompt_logprobs();
  if (choice_.echo && submit.decoding().has_prompt_logprobs()) {
    v1::TokenLogprobs unscored;
    unscored.mutable_actual()->set_token_id(tokens().front());
    *prompt_logprobs_.Add() = WithTokenBytes(std::move(unscored));
  }
  return submit;
}

absl::StatusOr<std::optional<v1::GenerateReply>> Generation::Advance(
    const control::Progress& progress) {
  if (progress.invalid_request()) return InvalidArgument("{}", progress.error());
  if (!progress.error().empty()) return Internal("{}", progress.error());
  if (progress.position() != std::ssize(tokens())) {
    return Internal("a worker reported position {} of a sequence of {} tokens", progress.position(),
                    tokens().size());
  }
  const bool first_reply = usage_.completion_tokens() == 0;
  if (first_reply && progress.has_cached_tokens()) {
    usage_.set_cached_tokens(progress.cached_tokens());
  }
  for (const v1::TokenLogprobs& logprobs : progress.prompt_logprobs()) {
    *prompt_logprobs_.Add() = WithTokenBytes(logprobs);
  }
  if (progress.tokens().empty()) return std::nullopt;

  v1::GenerateReply reply;
  reply.set_index(choice_.index);
  if (first_reply) AddPromptDetails(reply);
  if (choice_.prompt_only) reply.set_finish_reason(v1::FINISH_REASON_LENGTH);
  text::ParsedOutput output;
  for (int index = 0; index < progress.tokens_size() && !IsLast(reply); ++index) {
    const bool last = index + 1 == progress.tokens_size();
    const bool was_in_reasoning = in_reasoning();
    AddToken(progress.tokens(index),
             last ? progress.finish_reason() : v1::FINISH_REASON_UNSPECIFIED, output, reply);
    if (was_in_reasoning && in_reasoning())
      usage_.set_reasoning_tokens(usage_.reasoning_tokens() + 1);
    // The tokens and their scores would spell the reasoning out.
    if (!choice_.include_reasoning && (was_in_reasoning || in_reasoning())) continue;
    reply.add_token_ids(progress.tokens(index));
    if (index < progress.logprobs_size()) {
      *reply.add_logprobs() = WithTokenBytes(progress.logprobs(index));
    }
  }
  Deliver(std::move(output), reply);
  // The cache bounds how many tokens run at once, so no stream is refused room for its own.
  memory_.Set(choice_.bytes.lasting + usage_.prompt_tokens() * sizeof(int32_t) +
              usage_.completion_tokens() * kBytesOfAnOutputToken);
  *reply.mutable_usage() = usage_;
  return reply;
}

void Generation::AddPromptDetails(v1::GenerateReply& reply) {
  if (choice_.return_prompt_token_ids) {
    reply.mutable_prompt_token_ids()->Add(tokens().begin(), tokens().end());
  }
  if (choice_.echo) reply.set_text(*choice_.echo);
  reply.mutable_prompt_logprobs()->Swap(&prompt_logprobs_);
}

void Generation::AddToken(int32_t token, v1::FinishReason finish_reason, text::ParsedOutput& output,
                          v1::GenerateReply& reply) {
  if (tokens_.empty()) {
    tokens_.reserve(choice_.prompt.size() + 1);
    tokens_.assign(choice_.prompt.begin(), choice_.prompt.end());
  }
  tokens_.push_back(token);
  usage_.set_completion_tokens(usage_.completion_tokens() + 1);

  const bool is_stop_token = finish_reason == v1::FINISH_REASON_STOP;
  const bool last = finish_reason != v1::FINISH_REASON_UNSPECIFIED;
  std::string text;
  if (!is_stop_token || choice_.stops.include_stop_string) text = detokenizer_.Push(token);
  if (last) text += detokenizer_.Flush();
  AddText(text, last, output);
  reply.set_finish_reason(finish_reason);
  if (stops_.stop_string()) {
    reply.set_finish_reason(v1::FINISH_REASON_STOP);
    reply.set_stop_string(*stops_.stop_string());
  } else if (std::ranges::binary_search(choice_.requested_stop_tokens, token)) {
    reply.set_stop_token_id(token);
  }
}

void Generation::AddText(std::string_view text, bool last, text::ParsedOutput& output) {
  std::string answer = std::exchange(output.content, {});
  if (parser_) {
    parser_->Push(text, output);
    if (last) parser_->Finish(output);
    text = output.content;
  }
  answer += stops_.Push(text, usage_.completion_tokens() > choice_.decoding.min_tokens());
  if (last) answer += stops_.Flush();
  output.content = std::move(answer);
}

void Generation::Deliver(text::ParsedOutput output, v1::GenerateReply& reply) const {
  reply.mutable_text()->append(output.content);
  if (!parser_) return;
  if (choice_.include_reasoning) reply.set_reasoning(std::move(output.reasoning));
  for (text::CallPiece& piece : output.calls) {
    v1::ToolCall& call = *reply.add_tool_calls();
    call.set_index(piece.index);
    if (!piece.name.empty()) call.set_id(RandomId("call_"));
    call.set_name(std::move(piece.name));
    call.set_arguments(std::move(piece.arguments));
  }
  if (reply.finish_reason() == v1::FINISH_REASON_STOP && parser_->call_count() > 0 &&
      !parser_->has_broken_call()) {
    reply.set_finish_reason(choice_.finish_after_calls);
  }
}

v1::TokenLogprobs Generation::WithTokenBytes(v1::TokenLogprobs logprobs) const {
  const auto add_bytes = [&](v1::Logprob& logprob) {
    logprob.set_token(std::string(tokenizer_.TokenBytes(logprob.token_id())));
  };
  add_bytes(*logprobs.mutable_actual());
  std::ranges::for_each(*logprobs.mutable_top(), add_bytes);
  return logprobs;
}

}  // namespace conclave::frontend
