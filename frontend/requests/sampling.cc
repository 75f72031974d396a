#include "frontend/requests/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <type_traits>
#include <vector>

#include "frontend/api/field_error.h"
#include "frontend/api/random.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {
namespace {

constexpr float kMaxBias = 100;

// NaN is in no range.
template <typename Number>
absl::Status CheckRange(std::string_view field, Number value, std::type_identity_t<Number> lowest,
                        std::type_identity_t<Number> highest) {
  if (value >= lowest && value <= highest) return absl::OkStatus();
  return BadField(field, "must be from {} to {}, not {}", lowest, highest, value);
}

absl::Status SetDistribution(const v1::Sampling& asked, const v1::Sampling& defaults,
                             control::Decoding& out) {
  RETURN_IF_ERROR(CheckDistribution(asked));
  out.set_seed(IsSeeded(asked) ? asked.seed() : RandomBits());
  out.set_temperature(1);
  out.set_top_p(1);
  out.set_repetition_penalty(1);
  for (const v1::Sampling* given : {&defaults, &asked}) {
    if (given->has_temperature()) out.set_temperature(given->temperature());
    if (given->has_top_p()) out.set_top_p(given->top_p());
    if (given->has_top_k()) out.set_top_k(std::max(given->top_k(), 0));
    if (given->has_min_p()) out.set_min_p(given->min_p());
    if (given->has_repetition_penalty()) out.set_repetition_penalty(given->repetition_penalty());
    if (given->has_presence_penalty()) out.set_presence_penalty(given->presence_penalty());
    if (given->has_frequency_penalty()) out.set_frequency_penalty(given->frequency_penalty());
  }
  return absl::OkStatus();
}

absl::Status SetBiases(const v1::Sampling& asked, int vocabulary_size, control::Decoding& out) {
  for (const auto& [token, bias] : asked.logit_bias()) {
    RETURN_IF_ERROR(CheckTokens("logit_bias", {&token, 1}, vocabulary_size));
    if (std::isnan(bias)) return BadField("logit_bias", "must map token ids to numbers, not NaN");
    (*out.mutable_logit_bias())[token] = std::clamp(bias, -kMaxBias, kMaxBias);
  }
  return absl::OkStatus();
}

absl::Status SetScores(const v1::GenerateRequest& request, int most, control::Decoding& out) {
  const v1::Sampling& asked = request.sampling();
  RETURN_IF_ERROR(
      CheckRange(request.has_chat() ? "top_logprobs" : "logprobs", asked.logprobs(), 0, most));
  RETURN_IF_ERROR(CheckRange("prompt_logprobs", asked.prompt_logprobs(), 0, most));
  if (asked.has_logprobs()) out.set_logprobs(asked.logprobs());
  if (asked.has_prompt_logprobs()) {
    out.set_prompt_logprobs(asked.prompt_logprobs());
  } else if (request.echo() && asked.has_logprobs()) {
    out.set_prompt_logprobs(asked.logprobs());
  }
  return absl::OkStatus();
}

absl::Status SetStopTokens(const v1::Sampling& asked, const ServedModel& model, Choice& out) {
  RETURN_IF_ERROR(CheckTokens("stop_token_ids", asked.stop_token_ids(), model.vocabulary_size()));
  std::set<int32_t> tokens(asked.stop_token_ids().begin(), asked.stop_token_ids().end());
  out.requested_stop_tokens = std::vector(tokens.begin(), tokens.end());
  if (!asked.ignore_eos()) tokens.insert(model.end_tokens.begin(), model.end_tokens.end());
  if (asked.min_tokens() > 0 && std::ssize(tokens) == model.vocabulary_size()) {
    return BadField("min_tokens", "cannot be met, since every token is in stop_token_ids");
  }
  out.decoding.mutable_stop_tokens()->Add(tokens.begin(), tokens.end());
  return absl::OkStatus();
}

absl::Status SetText(const v1::Sampling& asked, const v1::Sampling& defaults, Choice& out) {
  if (asked.stop_size() > kMaxStopStrings) {
    return BadField("stop", "may have {} strings, not {}", kMaxStopStrings, asked.stop_size());
  }
  for (const std::string& stop : asked.stop()) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes) {
      return BadField("stop", "takes strings of 1 to {} bytes, not {}", kMaxStopStringBytes,
                      stop.size());
    }
  }
  out.stops.stop_strings = std::vector(asked.stop().begin(), asked.stop().end());
  out.stops.include_stop_string = asked.include_stop_str_in_output();
  for (const v1::Sampling* given : {&defaults, &asked}) {
    if (given->has_skip_special_tokens())
      out.text.skip_special_tokens = given->skip_special_tokens();
  }
  return absl::OkStatus();
}

// What the request would get if the context had no end, unless it leaves that to the context.
std::optional<int32_t> AskedTokens(const v1::Sampling& asked, const SamplingDefaults& defaults) {
  if (!asked.has_max_tokens()) return std::nullopt;
  return std::min(asked.max_tokens(), defaults.max_tokens_cap.value_or(asked.max_tokens()));
}

}  // namespace

absl::Status CheckTokens(std::string_view field, absl::Span<const int32_t> tokens,
                         int vocabulary_size) {
  for (const int32_t token : tokens) {
    if (token >= 0 && token < vocabulary_size) continue;
    return BadField(field, "has the token {}, but the model's tokens are 0 to {}", token,
                    vocabulary_size - 1);
  }
  return absl::OkStatus();
}

absl::Status CheckDistribution(const v1::Sampling& sampling) {
  RETURN_IF_ERROR(CheckRange("temperature", sampling.temperature(), 0, 1000));
  if (sampling.has_top_p() && !(sampling.top_p() > 0 && sampling.top_p() <= 1)) {
    return BadField("top_p", "must be above 0 and at most 1, not {}", sampling.top_p());
  }
  RETURN_IF_ERROR(CheckRange("top_k", sampling.top_k(), -1, std::numeric_limits<int32_t>::max()));
  RETURN_IF_ERROR(CheckRange("min_p", sampling.min_p(), 0, 1));
  if (sampling.has_repetition_penalty()) {
    RETURN_IF_ERROR(CheckRange("repetition_penalty", sampling.repetition_penalty(), 0.001F, 1000));
  }
  RETURN_IF_ERROR(CheckRange("presence_penalty", sampling.presence_penalty(), -2, 2));
  return CheckRange("frequency_penalty", sampling.frequency_penalty(), -2, 2);
}

absl::Status SetSampling(const v1::GenerateRequest& request, const ServedModel& model,
                         Choice& choice) {
  const v1::Sampling& asked = request.sampling();
  const int fewest = request.echo() ? 0 : 1;
  if (asked.has_max_tokens() && asked.max_tokens() < fewest) {
    return BadField("max_tokens", "must be at least {}, not {}", fewest, asked.max_tokens());
  }
  RETURN_IF_ERROR(SetDistribution(asked, model.defaults.sampling, choice.decoding));
  RETURN_IF_ERROR(SetBiases(asked, model.vocabulary_size(), choice.decoding));
  RETURN_IF_ERROR(SetScores(request, model.max_logprobs, choice.decoding));
  RETURN_IF_ERROR(SetStopTokens(asked, model, choice));
  return SetText(asked, model.defaults.sampling, choice);
}

absl::Status SetLength(const v1::GenerateRequest& request, const ServedModel& model,
                       int64_t prompt_length, int max_model_len, Choice& choice) {
  const int64_t room = max_model_len - prompt_length;
  if (room < 1) {
    return Blaming(
        request.has_chat() ? "messages" : "prompt",
        ContextOverflow({max_model_len, prompt_length},
                        fmt::format("the prompt has {} tokens, which leaves no room for a reply",
                                    prompt_length)));
  }
  const v1::Sampling& defaults = model.defaults.sampling;
  const int64_t usual =
      defaults.has_max_tokens() ? std::min<int64_t>(defaults.max_tokens(), room) : room;
  const int32_t max_tokens =
      AskedTokens(request.sampling(), model.defaults).value_or(static_cast<int32_t>(usual));
  if (max_tokens > room) {
    return Blaming("max_tokens",
                   ContextOverflow(
                       {max_model_len, prompt_length, max_tokens},
                       fmt::format("max_tokens is {}, and the prompt's {} tokens leave room for {}",
                                   max_tokens, prompt_length, room)));
  }
  RETURN_IF_ERROR(CheckRange("min_tokens", request.sampling().min_tokens(), 0, max_tokens));
  choice.decoding.set_min_tokens(request.sampling().min_tokens());
  choice.prompt_only = max_tokens == 0;
  choice.decoding.set_max_tokens(std::max(max_tokens, 1));
  return absl::OkStatus();
}

}  // namespace conclave::frontend
