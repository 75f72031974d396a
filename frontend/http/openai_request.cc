#include "frontend/http/openai_request.h"

#include <string>

#include "base/status.h"
#include "frontend/api/json_field.h"
#include "frontend/http/chat_fields.h"
#include "frontend/http/constraint_fields.h"
#include "frontend/http/generation_fields.h"
#include "frontend/http/unimplemented_fields.h"
#include "frontend/requests/prepare.h"

namespace conclave::frontend {
namespace {

constexpr int kDefaultCompletionTokens = 16;

template <typename Holder>
void ReadPrompt(const JsonField& prompt, Holder& out) {
  if (prompt.is_string()) return out.set_text(prompt.As<std::string>().value_or(""));
  if (!prompt.is_list()) return prompt.Mistyped("a string or a list of tokens");
  ReadTokens(prompt, *out.mutable_tokens()->mutable_ids());
}

void ReadCompletionRequest(const JsonField& body, v1::GenerateRequest& request) {
  v1::Sampling& sampling = *request.mutable_sampling();
  if (!sampling.has_max_tokens()) sampling.set_max_tokens(kDefaultCompletionTokens);
  if (const auto value = body["logprobs"].As<int32_t>()) sampling.set_logprobs(*value);
  for (const char* name : {"tools", "messages", "documents"}) {
    if (!body[name].IsAbsentOrAmong("[[]]")) body[name].Refuse("is only for chat");
  }

  const JsonField prompt = body["prompt"].Required();
  if (!prompt.front().is_string() && !prompt.front().is_list()) return ReadPrompt(prompt, request);
  if (const size_t count = prompt.CountItems(); count > kMaxChoicesPerCall) {
    return prompt.Refuse(fmt::format("is a batch of {}, but a request may have {} choices", count,
                                     kMaxChoicesPerCall));
  }
  prompt.ForEachItem(
      [&](const JsonField& item) { ReadPrompt(item, *request.mutable_batch()->add_prompts()); });
}

void ReadChatRequest(const JsonField& body, v1::GenerateRequest& request) {
  const int32_t top_logprobs = body["top_logprobs"].As<int32_t>().value_or(0);
  if (body["logprobs"].As<bool>().value_or(false)) {
    request.mutable_sampling()->set_logprobs(top_logprobs);
  } else if (top_logprobs != 0) {
    body["top_logprobs"].Refuse("needs logprobs to be true");
  }
  ReadChat(body, *request.mutable_chat());
  if (!body["prompt"].IsAbsentOrAmong(R"([""])")) body["prompt"].Refuse("is only for completions");
}

ResponseOptions ReadResponseOptions(const JsonField& body, OpenAiRoute route,
                                    const v1::GenerateRequest& request) {
  const JsonField stream = body["stream_options"];
  const bool include_usage = stream["include_usage"].As<bool>().value_or(false);
  return {.route = route,
          .stream = body["stream"].As<bool>().value_or(false),
          .include_usage = include_usage,
          .usage_in_every_chunk =
              stream["continuous_usage_stats"].As<bool>().value_or(false) && include_usage,
          .echo = request.echo(),
          .logprobs = request.sampling().has_logprobs(),
          .prompt_logprobs = request.sampling().has_prompt_logprobs(),
          .token_ids = request.return_prompt_token_ids(),
          .tokens_as_ids = body["return_tokens_as_token_ids"].As<bool>().value_or(false)};
}

}  // namespace

absl::StatusOr<HttpGeneration> ParseOpenAiRequest(std::optional<OpenAiRoute> given_route,
                                                  std::string_view body,
                                                  const CallContext& context) {
  HttpGeneration parsed;
  v1::GenerateRequest& request = parsed.request;
  ResponseOptions options;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    const OpenAiRoute route = given_route.value_or(
        fields["messages"].given() ? OpenAiRoute::kChat : OpenAiRoute::kCompletions);
    const bool is_chat = route == OpenAiRoute::kChat;
    RefuseUnimplemented(fields);
    ReadGenerationFields(fields, is_chat ? "chatcmpl-" : "cmpl-", context.request_id, request);
    is_chat ? ReadChatRequest(fields, request) : ReadCompletionRequest(fields, request);
    *request.mutable_constraint() = ReadConstraint(fields, fields["response_format"]);
    request.set_echo(fields["echo"].As<bool>().value_or(false));
    request.set_return_prompt_token_ids(fields["return_token_ids"].As<bool>().value_or(false));
    options = ReadResponseOptions(fields, route, request);
  }));
  parsed.stream = options.stream;
  parsed.writer =
      std::make_unique<CompletionWriter>(options, request.request_id(), context.model_name);
  return parsed;
}

absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body) {
  v1::TokenizeRequest request;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    RefuseUnimplemented(fields);
    request.set_model(fields["model"].As<std::string>().value_or(""));
    if (const auto add = fields["add_special_tokens"].As<bool>())
      request.set_add_special_tokens(*add);
    request.set_return_token_strings(fields["return_token_strs"].As<bool>().value_or(false));
    if (fields["messages"].given()) return ReadChat(fields, *request.mutable_chat());
    request.set_text(fields["prompt"].Required().As<std::string>().value_or(""));
  }));
  return request;
}

absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body) {
  v1::DetokenizeRequest request;
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    request.set_model(fields["model"].As<std::string>().value_or(""));
    ReadTokens(fields["tokens"].Required(), *request.mutable_token_ids());
  }));
  return request;
}

}  // namespace conclave::frontend
