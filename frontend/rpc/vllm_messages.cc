#include "frontend/rpc/vllm_messages.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include <absl/time/clock.h>
#include <absl/time/time.h>
#include <fmt/format.h>

#include "base/status.h"
#include "base/version.h"
#include "frontend/requests/prepare.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

// A value that is too large stays too large, for the request path to refuse.
int32_t Saturated(int64_t value) {
  return static_cast<int32_t>(std::min<int64_t>(value, std::numeric_limits<int32_t>::max()));
}

absl::Status RefuseUnsupported(const vllm::GenerateRequest& request) {
  const auto filled = [](const vllm::Unsupported& message) { return message.ByteSizeLong() > 0; };
  const std::pair<const char*, bool> asked_for[] = {
      {"kv_transfer_params", filled(request.kv_transfer_params())},
      {"kv_transfer_params_json", !request.kv_transfer_params_json().empty()},
      {"mm_inputs", filled(request.mm_inputs())},
      {"extra_mm_inputs", std::ranges::any_of(request.extra_mm_inputs(), filled)},
      {"media_refs", filled(request.media_refs())}};
  for (const auto& [name, asked] : asked_for) {
    if (asked) return Unimplemented("{} is not supported", name);
  }
  return absl::OkStatus();
}

absl::Status CheckRank(const char* field, int32_t rank) {
  if (rank == 0) return absl::OkStatus();
  return InvalidArgument("{} must be 0, not {}: the server picks among its ranks", field, rank);
}

v1::Sampling SamplingOf(const vllm::SamplingParams& params) {
  const auto one_if_unset = [](float value) { return value == 0 ? 1 : value; };
  v1::Sampling sampling;
  sampling.set_temperature(params.has_temperature() ? params.temperature() : 1);
  sampling.set_top_p(one_if_unset(params.top_p()));
  sampling.set_top_k(Saturated(params.top_k()));
  sampling.set_min_p(params.min_p());
  sampling.set_frequency_penalty(params.frequency_penalty());
  sampling.set_presence_penalty(params.presence_penalty());
  sampling.set_repetition_penalty(one_if_unset(params.repetition_penalty()));
  if (params.has_max_tokens()) sampling.set_max_tokens(Saturated(params.max_tokens()));
  sampling.set_min_tokens(Saturated(params.min_tokens()));
  *sampling.mutable_stop() = params.stop();
  for (const uint32_t token : params.stop_token_ids()) {
    sampling.add_stop_token_ids(Saturated(token));
  }
  sampling.set_skip_special_tokens(params.skip_special_tokens());
  sampling.set_ignore_eos(params.ignore_eos());
  sampling.set_n(std::max(1, Saturated(params.n())));
  if (params.has_logprobs()) sampling.set_logprobs(params.logprobs());
  if (params.has_prompt_logprobs()) sampling.set_prompt_logprobs(params.prompt_logprobs());
  if (params.has_seed()) sampling.set_seed(params.seed());
  sampling.set_include_stop_str_in_output(params.include_stop_str_in_output());
  *sampling.mutable_logit_bias() = params.logit_bias();
  return sampling;
}

void SetConstraint(const vllm::SamplingParams& params, v1::GenerateRequest& request) {
  switch (params.constraint_case()) {
    case vllm::SamplingParams::kJsonSchema:
      return request.mutable_constraint()->set_json_schema(params.json_schema());
    case vllm::SamplingParams::kRegex:
      return request.mutable_constraint()->set_regex(params.regex());
    case vllm::SamplingParams::kGrammar:
      return request.mutable_constraint()->set_grammar(params.grammar());
    case vllm::SamplingParams::kStructuralTag:
      return request.mutable_constraint()->set_structural_tag(params.structural_tag());
    case vllm::SamplingParams::kJsonObject:
      if (params.json_object()) request.mutable_constraint()->set_json_object(true);
      return;
    case vllm::SamplingParams::kChoice:
      *request.mutable_constraint()->mutable_choice()->mutable_texts() = params.choice().choices();
      return;
    case vllm::SamplingParams::CONSTRAINT_NOT_SET:
      return;
  }
}

void CopyTop(const v1::TokenLogprobs& scores, vllm::TopLogProbs& top) {
  for (const v1::Logprob& likely : scores.top()) {
    top.add_values(likely.logprob());
    top.add_token_ids(likely.token_id());
  }
}

void AddOutputScores(const v1::GenerateReply& reply, bool with_top, vllm::OutputLogProbs& output) {
  for (const v1::TokenLogprobs& scores : reply.logprobs()) {
    output.add_token_logprobs(scores.actual().logprob());
    output.add_token_ids(scores.actual().token_id());
    if (with_top) CopyTop(scores, *output.add_top_logprobs());
  }
}

void SetPromptScores(const v1::GenerateReply& reply, bool with_top, vllm::InputLogProbs& input) {
  input.mutable_token_ids()->Add(reply.prompt_token_ids().begin(), reply.prompt_token_ids().end());
  input.add_token_logprobs();
  if (with_top) input.add_top_logprobs();
  for (const v1::TokenLogprobs& scores : reply.prompt_logprobs()) {
    input.add_token_logprobs()->set_value(scores.actual().logprob());
    if (with_top) CopyTop(scores, *input.add_top_logprobs());
  }
}

std::string DefaultsAsJson(const v1::Sampling& defaults) {
  std::vector<std::string> members;
  const auto add = [&](const char* name, bool present, auto value) {
    if (present) members.push_back(fmt::format("\"{}\":{}", name, value));
  };
  add("temperature", defaults.has_temperature(), defaults.temperature());
  add("top_p", defaults.has_top_p(), defaults.top_p());
  add("top_k", defaults.has_top_k(), defaults.top_k());
  add("min_p", defaults.has_min_p(), defaults.min_p());
  add("repetition_penalty", defaults.has_repetition_penalty(), defaults.repetition_penalty());
  add("presence_penalty", defaults.has_presence_penalty(), defaults.presence_penalty());
  add("frequency_penalty", defaults.has_frequency_penalty(), defaults.frequency_penalty());
  return members.empty() ? "" : fmt::format("{{{}}}", fmt::join(members, ","));
}

}  // namespace

absl::StatusOr<v1::GenerateRequest> FromVllm(const vllm::GenerateRequest& request) {
  RETURN_IF_ERROR(RefuseUnsupported(request));
  RETURN_IF_ERROR(CheckRank("data_parallel_rank", request.data_parallel_rank()));
  const vllm::SamplingParams& params = request.sampling_params();
  v1::GenerateRequest translated;
  if (request.has_text()) {
    translated.set_text(request.text());
  } else if (request.has_tokenized()) {
    v1::Tokens& tokens = *translated.mutable_tokens();
    tokens.mutable_ids()->Reserve(request.tokenized().input_ids_size());
    for (const uint32_t token : request.tokenized().input_ids()) tokens.add_ids(Saturated(token));
  } else {
    return InvalidArgument("the request needs `tokenized` or `text`");
  }
  translated.set_request_id(request.request_id());
  *translated.mutable_sampling() = SamplingOf(params);
  SetConstraint(params, translated);
  translated.set_return_prompt_token_ids(params.has_prompt_logprobs());
  if (params.has_truncate_prompt_tokens()) {
    translated.set_truncate_prompt_tokens(params.truncate_prompt_tokens());
  }
  return translated;
}

VllmResponder::VllmResponder(const v1::GenerateRequest& request, bool stream, Send send,
                             const MemoryCharge& memory)
    : stream_(stream),
      wants_top_of_output_(request.sampling().logprobs() > 0),
      wants_top_of_prompt_(request.sampling().prompt_logprobs() > 0),
      send_(std::move(send)),
      // A request for more is about to be refused.
      choices_(std::min(request.sampling().n(), kMaxChoicesPerPrompt)) {
  while (memory_.size() < choices_.size()) memory_.push_back(memory.Another());
}

absl::Status VllmResponder::MakeRoomFor(const v1::GenerateReply& reply) {
  // Each is in a list that doubles as it grows.
  constexpr size_t kBytesOfANumber = 8;
  constexpr size_t kBytesOfAScoredToken = 192;
  MemoryCharge& memory = memory_[reply.index()];
  memory.Set(memory.bytes() + reply.token_ids_size() * kBytesOfANumber);
  size_t bytes = 0;
  for (const auto* list : {&reply.logprobs(), &reply.prompt_logprobs()}) {
    for (const v1::TokenLogprobs& scores : *list) {
      bytes += kBytesOfAScoredToken + 2 * kBytesOfANumber * scores.top_size();
    }
  }
  return stream_ || bytes == 0 ? absl::OkStatus() : memory.TakeForReply(bytes);
}

absl::Status VllmResponder::OnReply(const v1::GenerateReply& reply) {
  RETURN_IF_ERROR(MakeRoomFor(reply));
  const auto describe = [&](auto& message) {
    message.set_prompt_tokens(reply.usage().prompt_tokens());
    message.set_cached_tokens(reply.usage().cached_tokens());
  };
  const auto add_scores = [&](auto& message) {
    if (!reply.logprobs().empty()) {
      AddOutputScores(reply, wants_top_of_output_, *message.mutable_output_logprobs());
    }
    if (!reply.prompt_token_ids().empty()) {
      SetPromptScores(reply, wants_top_of_prompt_, *message.mutable_input_logprobs());
    }
  };
  vllm::GenerateComplete& choice = choices_[reply.index()];
  describe(choice);
  choice.mutable_output_ids()->Add(reply.token_ids().begin(), reply.token_ids().end());
  if (stream_) {
    vllm::GenerateResponse response;
    vllm::GenerateStreamChunk& chunk = *response.mutable_chunk();
    chunk.set_index(reply.index());
    chunk.mutable_token_ids()->Add(reply.token_ids().begin(), reply.token_ids().end());
    chunk.set_completion_tokens(reply.token_ids_size());
    describe(chunk);
    add_scores(chunk);
    send_(std::move(response));
  } else {
    add_scores(choice);
  }
  if (reply.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return absl::OkStatus();
  if (reply.has_stop_string()) choice.set_matched_stop_str(reply.stop_string());
  if (reply.has_stop_token_id()) choice.set_matched_token_id(reply.stop_token_id());
  Complete(reply.index(), reply.finish_reason() == v1::FINISH_REASON_LENGTH ? "length" : "stop");
  return absl::OkStatus();
}

void VllmResponder::OnAborted() {
  for (int index = 0; index < std::ssize(choices_); ++index) {
    if (choices_[index].finish_reason().empty()) Complete(index, "abort");
  }
}

void VllmResponder::Complete(int index, const char* finish_reason) {
  vllm::GenerateResponse response;
  vllm::GenerateComplete& complete = *response.mutable_complete();
  complete.Swap(&choices_[index]);
  choices_[index].set_finish_reason(finish_reason);
  complete.set_finish_reason(finish_reason);
  complete.set_index(index);
  complete.set_completion_tokens(complete.output_ids_size());
  memory_[index].Set(0);
  send_(std::move(response));
}

vllm::GetModelInfoResponse VllmModelInfo(const ModelFacts& model, const v1::Cluster& cluster) {
  vllm::GetModelInfoResponse info;
  info.set_model_path(text::ToValidUtf8(model.path));
  info.set_tokenizer_path(info.model_path());
  info.set_served_model_name(cluster.model());
  info.set_is_generation(true);
  info.set_max_context_length(cluster.max_model_len());
  info.set_max_req_input_len(cluster.max_model_len());
  info.set_vocab_size(model.vocabulary_size);
  info.set_model_type(model.model_type);
  for (const std::string& name : model.architectures) info.add_architectures(name);
  info.mutable_eos_token_ids()->Add(model.end_tokens.begin(), model.end_tokens.end());
  info.set_pad_token_id(model.padding_token.value_or(0));
  info.set_bos_token_id(model.start_token.value_or(0));
  info.set_default_sampling_params_json(DefaultsAsJson(model.default_sampling));
  return info;
}

vllm::SchedulerLoad VllmLoad(const v1::Cluster& cluster, int max_num_seqs) {
  int running = 0;
  int waiting = 0;
  int64_t tokens = 0;
  double used_tokens = 0;
  for (const v1::Rank& rank : cluster.ranks()) {
    running += rank.running_requests();
    waiting += rank.waiting_requests();
    tokens += rank.kv_cache_tokens();
    used_tokens += static_cast<double>(rank.kv_cache_usage()) * rank.kv_cache_tokens();
  }
  const double usage = tokens > 0 ? used_tokens / tokens : 0;
  vllm::SchedulerLoad load;
  load.set_num_running_reqs(running);
  load.set_num_waiting_reqs(waiting);
  load.set_num_total_reqs(running + waiting);
  load.set_num_used_tokens(Saturated(std::llround(used_tokens)));
  load.set_max_total_num_tokens(Saturated(tokens));
  load.set_token_usage(usage);
  load.set_utilization(usage);
  load.set_max_running_requests(Saturated(int64_t{max_num_seqs} * cluster.ranks_size()));
  return load;
}

absl::StatusOr<vllm::GetLoadsResponse> VllmLoads(const vllm::GetLoadsRequest& request,
                                                 const v1::Cluster& cluster, int max_num_seqs) {
  RETURN_IF_ERROR(CheckRank("dp_rank", request.dp_rank()));
  vllm::GetLoadsResponse response;
  *response.add_loads() = VllmLoad(cluster, max_num_seqs);
  response.set_dp_rank_count(response.loads_size());
  response.set_timestamp(absl::FormatTime(absl::RFC3339_sec, absl::Now(), absl::UTCTimeZone()));
  response.set_version(fmt::format("conclave {}", Version()));
  return response;
}

}  // namespace conclave::frontend
