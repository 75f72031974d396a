#include "frontend/http/generation_fields.h"

#include <charconv>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "frontend/api/random.h"
#include "frontend/http/thinking_fields.h"
#include "frontend/requests/sampling.h"
#include "frontend/requests/sampling_defaults.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

// Every chunk of a stream repeats it.
constexpr size_t kMaxRequestIdBytes = 256;

void ReadLogitBias(const JsonField& biases, v1::Sampling& sampling) {
  biases.ForEachMember([&](std::string_view key, const JsonField& bias) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.begin(), key.end(), token);
    if (error != std::errc() || end != key.end()) biases.Refuse("must map token ids to numbers");
    (*sampling.mutable_logit_bias())[token] = bias.Required().As<float>().value_or(0);
  });
}

void ReadStops(const JsonField& body, v1::Sampling& sampling) {
  if (const JsonField stop = body.FirstGiven({"stop", "stop_sequences", "stop_strings"});
      stop.is_string()) {
    sampling.add_stop(stop.As<std::string>().value_or(""));
  } else if (const size_t count = stop.CountItems(); count > kMaxStopStrings) {
    stop.Refuse(fmt::format("may have {} strings, not {}", kMaxStopStrings, count));
  } else {
    for (std::string& text : stop.AsList<std::string>()) sampling.add_stop(std::move(text));
  }
  ReadTokens(body["stop_token_ids"], *sampling.mutable_stop_token_ids());
  sampling.set_include_stop_str_in_output(
      body["include_stop_str_in_output"].As<bool>().value_or(false));
  sampling.set_ignore_eos(body["ignore_eos"].As<bool>().value_or(false));
  sampling.set_min_tokens(
      body.FirstGiven({"min_tokens", "min_new_tokens"}).As<int32_t>().value_or(0));
  // To llama.cpp, -1 is no limit.
  const int32_t predicted =
      body.FirstGiven({"n_predict", "num_predict"}).As<int32_t>().value_or(-1);
  if (predicted != -1) sampling.set_max_tokens(predicted);
  const JsonField most = body.FirstGiven(
      {"max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"});
  if (const auto value = most.As<int32_t>()) sampling.set_max_tokens(*value);
}

void ReadTokenLimits(const JsonField& body, v1::Sampling& sampling) {
  const JsonField allowed = body["allowed_token_ids"];
  if (allowed.is_list() && !allowed.front().given()) allowed.Refuse("is empty");
  ReadTokens(allowed, *sampling.mutable_allowed_token_ids());
  for (std::string& word : body["bad_words"].AsList<std::string>()) {
    sampling.add_bad_words(std::move(word));
  }
  if (const std::optional<int32_t> budget = ReadThinkingBudget(body)) {
    sampling.set_thinking_token_budget(*budget);
  }
}

void ReadSampling(const JsonField& body, v1::Sampling& sampling) {
  if (const auto value = body["repeat_penalty"].As<float>())
    sampling.set_repetition_penalty(*value);
  ReadDistribution(body, sampling);
  if (body["do_sample"].As<bool>() == false) sampling.set_temperature(0);
  if (const auto value = body.FirstGiven({"n", "n_cmpl"}).As<int32_t>()) sampling.set_n(*value);
  if (const auto value = body.FirstGiven({"seed", "sampling_seed", "random_seed"}).As<int64_t>())
    sampling.set_seed(*value);
  if (const auto value = body["prompt_logprobs"].As<int32_t>()) {
    sampling.set_prompt_logprobs(*value);
  }
  ReadLogitBias(body["logit_bias"], sampling);
  ReadStops(body, sampling);
  ReadTokenLimits(body, sampling);
}

// SGLang's extra_key divides its cache too. The length keeps the two apart.
std::string ReadCacheSalt(const JsonField& body) {
  const std::optional<std::string> salt = body["cache_salt"].As<std::string>();
  if (salt == "") body["cache_salt"].Refuse("is empty");
  const std::string extra = body["extra_key"].As<std::string>().value_or("");
  if (extra.empty()) return salt.value_or("");
  return fmt::format("{}:{}{}", extra.size(), extra, salt.value_or(""));
}

std::string ReadId(const JsonField& body, std::string_view prefix, std::string_view header) {
  const JsonField field = body["request_id"];
  const std::string id =
      header.empty() ? field.As<std::string>().value_or("") : text::ToValidUtf8(header);
  if (id.size() > kMaxRequestIdBytes) {
    field.Refuse(fmt::format("or X-Request-Id may have {} bytes", kMaxRequestIdBytes));
  }
  return id.empty() ? RandomId(prefix) : std::string(prefix) + id;
}

}  // namespace

void ReadGenerationFields(const JsonField& body, std::string_view id_prefix,
                          std::string_view id_header, v1::GenerateRequest& request) {
  request.set_model(body["model"].As<std::string>().value_or(""));
  if (const auto add = body["add_special_tokens"].As<bool>()) request.set_add_special_tokens(*add);
  ReadSampling(body, *request.mutable_sampling());
  request.set_request_id(ReadId(body, id_prefix, id_header));
  request.set_cache_salt(ReadCacheSalt(body));
  request.set_priority(body["priority"].As<int64_t>().value_or(0));
  if (const auto kept = body["truncate_prompt_tokens"].As<int32_t>()) {
    request.set_truncate_prompt_tokens(*kept);
  }
}

void RefuseChoicesAndScores(const JsonField& body) {
  const auto refuse = [&](const char* name, std::string_view harmless) {
    if (!body[name].IsAbsentOrAmong(harmless))
      body[name].Refuse("is only for chat and completions");
  };
  for (const char* name : {"n", "n_cmpl"}) refuse(name, "[1]");
  for (const char* name : {"echo", "logprobs", "return_token_ids"}) refuse(name, "[false]");
  refuse("top_logprobs", "[0]");
  refuse("prompt_logprobs", "[]");
}

void ReadTokens(const JsonField& list, google::protobuf::RepeatedField<int32_t>& out) {
  const std::vector<int32_t> tokens = list.AsList<int32_t>();
  out.Add(tokens.begin(), tokens.end());
}

std::string RequiredText(const JsonField& field) {
  return field.Required().As<std::string>().value_or("");
}

}  // namespace conclave::frontend
