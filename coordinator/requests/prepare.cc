#include "coordinator/requests/prepare.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <variant>

#include "base/printable.h"
#include "coordinator/chat/render_chat.h"
#include "coordinator/field_error.h"
#include "coordinator/requests/reply_form.h"
#include "coordinator/requests/sampling.h"
#include "coordinator/requests/tokenizing.h"

namespace conclave {
namespace {

using Prompt = std::variant<std::string_view, absl::Span<const int32_t>>;

template <typename Holder>
Prompt TextOrTokens(const Holder& holder) {
  if (holder.has_tokens()) return absl::Span<const int32_t>(holder.tokens().ids());
  return std::string_view(holder.text());
}

std::vector<Prompt> PromptsOf(const v1::GenerateRequest& request, std::string_view chat_prompt) {
  if (request.has_chat()) return {chat_prompt};
  if (!request.has_batch()) return {TextOrTokens(request)};
  std::vector<Prompt> prompts;
  for (const v1::Batch::Prompt& prompt : request.batch().prompts()) {
    prompts.push_back(TextOrTokens(prompt));
  }
  return prompts;
}

// How many of a prompt's last tokens are kept, if it is cut at all.
absl::StatusOr<std::optional<int32_t>> KeptTokens(const v1::GenerateRequest& request,
                                                  int max_model_len) {
  if (!request.has_truncate_prompt_tokens()) return std::nullopt;
  const int32_t asked = request.truncate_prompt_tokens();
  if (asked == -1) return std::max(max_model_len - std::max(request.sampling().max_tokens(), 1), 1);
  if (asked >= 1) return asked;
  return BadField("truncate_prompt_tokens", "must be -1 or at least 1, not {}", asked);
}

// Gives the prompts of one call their tokens.
struct PromptReader {
  const v1::GenerateRequest& request;
  const ServedModel& model;
  int max_model_len;
  std::optional<int32_t> kept_tokens;

  // A chat template writes them itself.
  bool AddsSpecialTokens() const {
    return request.has_add_special_tokens() ? request.add_special_tokens() : !request.has_chat();
  }

  absl::StatusOr<std::vector<int32_t>> TokensOf(const Prompt& prompt) const {
    if (const auto* tokens = std::get_if<absl::Span<const int32_t>>(&prompt)) {
      return std::vector(tokens->begin(), tokens->end());
    }
    return EncodePrompt(*model.tokenizer, std::get<std::string_view>(prompt), AddsSpecialTokens(),
                        max_model_len, kept_tokens);
  }

  absl::Status Read(const Prompt& prompt, Choice& choice) const {
    std::vector<int32_t>& tokens = choice.prompt;
    ASSIGN_OR_RETURN(tokens, TokensOf(prompt));
    if (tokens.empty()) return InvalidArgument("the prompt is empty");
    const bool cut = kept_tokens && std::ssize(tokens) > *kept_tokens;
    const auto* text = std::get_if<std::string_view>(&prompt);
    if (cut)
      TruncatePrompt(*model.tokenizer, text != nullptr && AddsSpecialTokens(), *kept_tokens,
                     tokens);
    RETURN_IF_ERROR(CheckTokens("prompt", tokens, model.vocabulary_size()));
    RETURN_IF_ERROR(SetLength(request, model, max_model_len, choice));
    if (request.echo()) {
      choice.echo =
          text != nullptr && !cut ? std::string(*text) : DecodePrompt(*model.tokenizer, tokens);
    }
    return absl::OkStatus();
  }
};

absl::Status NamingPrompt(const v1::GenerateRequest& request, size_t index, absl::Status error) {
  error = Blaming(request.has_chat() ? "messages" : "prompt", std::move(error));
  if (error.ok() || request.batch().prompts_size() < 2) return error;
  return WithContext(error, fmt::format("prompt[{}]", index));
}

}  // namespace

absl::StatusOr<CallShape> ShapeOf(const v1::GenerateRequest& request) {
  if (request.prompt_case() == v1::GenerateRequest::PROMPT_NOT_SET) {
    return InvalidArgument("the request has no prompt: set text, tokens, chat or batch");
  }
  const int n = request.sampling().has_n() ? request.sampling().n() : 1;
  if (n < 1 || n > kMaxChoicesPerPrompt) {
    return BadField("n", "must be from 1 to {}, not {}", kMaxChoicesPerPrompt, n);
  }
  const int prompts = request.has_batch() ? request.batch().prompts_size() : 1;
  if (prompts == 0) return BadField("batch", "is empty");
  if (prompts > kMaxChoicesPerCall / n) {
    return BadField("prompt", "is a batch of {} with an n of {}, but a request may have {} choices",
                    prompts, n, kMaxChoicesPerCall);
  }
  return CallShape{.choices = prompts * n, .choices_per_prompt = n, .priority = request.priority()};
}

absl::StatusOr<std::vector<Choice>> Prepare(const v1::GenerateRequest& request,
                                            const ServedModel& model, int max_model_len) {
  ASSIGN_OR_RETURN(const CallShape shape, ShapeOf(request));
  if (request.echo() && request.has_chat()) return BadField("echo", "is not supported in chat");
  Choice shared{
      .text = {.starts_text = request.has_chat() && !request.chat().continue_final_message()},
      .return_prompt_token_ids = request.return_prompt_token_ids()};
  RETURN_IF_ERROR(SetSampling(request, model, shared));
  PromptReader reader{.request = request, .model = model, .max_model_len = max_model_len};
  ASSIGN_OR_RETURN(reader.kept_tokens, KeptTokens(request, max_model_len));
  std::string chat_prompt;
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(chat_prompt, RenderChat(request.chat(), model));
  }
  RETURN_IF_ERROR(SetReplyForm(request, model, chat_prompt, shared));

  const int n = shape.choices_per_prompt;
  const size_t settings_bytes = shared.decoding.SpaceUsedLong() + request.sampling().ByteSizeLong();
  size_t call_bytes = 0;
  std::vector<Choice> choices;
  for (const Prompt& prompt : PromptsOf(request, chat_prompt)) {
    Choice choice = shared;
    RETURN_IF_ERROR(NamingPrompt(request, choices.size() / n, reader.Read(prompt, choice)));
    call_bytes += n * (settings_bytes + std::span(choice.prompt).size_bytes() +
                       (choice.echo ? choice.echo->size() : 0));
    if (call_bytes > kMaxCallBytes) {
      return InvalidArgument("the prompts and settings of all the choices come to over {}",
                             PrintableBytes(kMaxCallBytes));
    }
    // Without a seed of the client's, equal prompts must still get different samples.
    const uint64_t seed =
        shared.decoding.seed() + (IsSeeded(request.sampling()) ? 0 : choices.size());
    for (int sample = 0; sample < n; ++sample) {
      choice.index = static_cast<int32_t>(choices.size());
      choice.decoding.set_seed(seed + sample);
      choices.push_back(choice);
    }
  }
  return choices;
}

}  // namespace conclave
