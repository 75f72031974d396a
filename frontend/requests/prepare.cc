#include "frontend/requests/prepare.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <variant>

#include "base/printable.h"
#include "frontend/api/field_error.h"
#include "frontend/requests/choice_memory.h"
#include "frontend/requests/reply_form.h"
#include "frontend/requests/sampling.h"
#include "frontend/requests/token_limits.h"
#include "frontend/requests/tokenizing.h"

namespace conclave::frontend {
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
  bool is_escaped = false;

  // A chat template writes them itself.
  bool AddsSpecialTokens() const {
    return request.has_add_special_tokens() ? request.add_special_tokens() : !request.has_chat();
  }

  // A prompt that is refused is never copied.
  absl::Status Check(absl::Span<const int32_t> tokens, Choice& choice) const {
    if (tokens.empty()) return InvalidArgument("the prompt is empty");
    RETURN_IF_ERROR(CheckTokens("prompt", tokens, model.vocabulary_size()));
    RETURN_IF_ERROR(SetLength(request, model, std::ssize(tokens), max_model_len, choice));
    return choice.call_memory->Take(tokens.size() * sizeof(int32_t));
  }

  static absl::Status Echo(absl::StatusOr<std::string> text, Choice& choice) {
    RETURN_IF_ERROR(text.status());
    choice.echo = std::make_shared<const std::string>(*std::move(text));
    return choice.call_memory->Take(choice.echo->capacity());
  }

  absl::Status Keep(std::vector<int32_t> tokens, bool echoes_them, Choice& choice) const {
    if (echoes_them) RETURN_IF_ERROR(Echo(DecodePrompt(*model.tokenizer, tokens), choice));
    tokens.shrink_to_fit();
    choice.prompt = std::move(tokens);
    return absl::OkStatus();
  }

  absl::Status Read(absl::Span<const int32_t> tokens, Choice& choice) const {
    if (kept_tokens && std::ssize(tokens) > *kept_tokens) tokens = tokens.last(*kept_tokens);
    RETURN_IF_ERROR(Check(tokens, choice));
    return Keep({tokens.begin(), tokens.end()}, request.echo(), choice);
  }

  absl::Status Read(std::string_view text, Choice& choice) const {
    ASSIGN_OR_RETURN(std::vector<int32_t> tokens,
                     EncodePrompt(*model.tokenizer, text, {AddsSpecialTokens(), is_escaped},
                                  max_model_len, kept_tokens));
    const bool cut = kept_tokens && std::ssize(tokens) > *kept_tokens;
    if (cut) TruncatePrompt(*model.tokenizer, AddsSpecialTokens(), *kept_tokens, tokens);
    RETURN_IF_ERROR(Check(tokens, choice));
    if (request.echo() && !cut) RETURN_IF_ERROR(Echo(std::string(text), choice));
    return Keep(std::move(tokens), request.echo() && cut, choice);
  }
};

// Moves what is the same for all choices to where their copies share it, and returns its size.
size_t ShareSettings(Choice& choice) {
  control::Decoding settings;
  settings.Swap(&choice.decoding);
  choice.decoding.set_seed(settings.seed());
  settings.clear_seed();
  choice.settings = std::make_shared<const control::Decoding>(std::move(settings));
  // Protobuf leaves out what the allocator adds to each entry of a map.
  return choice.settings->SpaceUsedLong() + 16 * choice.settings->logit_bias().size();
}

absl::Status SetBudget(const v1::GenerateRequest& request, const ServedModel& model,
                       Choice& choice) {
  if (!HasReasoningBudget(request.sampling())) return absl::OkStatus();
  text::OutputParser::Options parsing = choice.parsing.value_or(text::OutputParser::Options());
  if (!request.has_chat()) {
    // Enough for a marker that is spelt byte by byte, or for the header of one of Harmony's
    // messages.
    constexpr size_t kLastTokens = 64;
    const absl::Span<const int32_t> prompt(choice.prompt.begin(), choice.prompt.size());
    ASSIGN_OR_RETURN(
        const std::string end,
        DecodePrompt(*model.tokenizer, prompt.last(std::min(prompt.size(), kLastTokens))));
    parsing.start = text::FindReplyStart(model.output_format, end);
  }
  return SetReasoningBudget(request.sampling(), model, parsing.start, parsing.tools != nullptr,
                            choice.decoding);
}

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
      .return_prompt_token_ids = request.return_prompt_token_ids(),
      .call_memory = std::make_shared<MemoryCharge>(MemoryCharge::ForThisThread())};
  RETURN_IF_ERROR(SetSampling(request, model, shared));
  RETURN_IF_ERROR(SetTokenLimits(request.sampling(), model, shared.decoding));
  PromptReader reader{.request = request, .model = model, .max_model_len = max_model_len};
  ASSIGN_OR_RETURN(reader.kept_tokens, KeptTokens(request, max_model_len));
  RenderedChat chat;
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(chat, RenderWithinLimits(request.chat(), model, max_model_len,
                                              /*must_fit=*/!reader.kept_tokens));
    reader.is_escaped = chat.is_escaped;
  }
  RETURN_IF_ERROR(SetReplyForm(request, model, chat.prompt, shared));
  const size_t settings_bytes = ShareSettings(shared);
  RETURN_IF_ERROR(shared.call_memory->Take(
      settings_bytes + shared.stops.stop_strings.shared_bytes() +
      shared.requested_stop_tokens.size() * sizeof(int32_t) + chat.bytes_of_tools));

  const int n = shape.choices_per_prompt;
  size_t call_bytes = 0;
  size_t own_bytes = 0;
  std::vector<Choice> choices;
  for (const Prompt& prompt : PromptsOf(request, chat.prompt)) {
    Choice choice = shared;
    const auto read = [&](auto text_or_tokens) { return reader.Read(text_or_tokens, choice); };
    RETURN_IF_ERROR(NamingPrompt(request, choices.size() / n, std::visit(read, prompt)));
    RETURN_IF_ERROR(SetBudget(request, model, choice));
    choice.bytes = BytesOf(choice, settings_bytes, model.vocabulary_size());
    own_bytes += n * (choice.bytes.lasting + choice.bytes.first_reply);
    call_bytes += n * (settings_bytes + choice.prompt.size() * sizeof(int32_t));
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
  // All at once, so that a call that can never fit is not told to try again.
  chat.memory.Set(0);
  RETURN_IF_ERROR(shared.call_memory->Take(own_bytes));
  return choices;
}

}  // namespace conclave::frontend
