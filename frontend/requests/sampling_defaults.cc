#include "frontend/requests/sampling_defaults.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "base/status.h"
#include "frontend/api/json_field.h"
#include "frontend/requests/sampling.h"

namespace conclave::frontend {
namespace {

constexpr std::string_view kApplied[] = {"temperature",
                                         "top_p",
                                         "top_k",
                                         "min_p",
                                         "repetition_penalty",
                                         "presence_penalty",
                                         "frequency_penalty",
                                         "skip_special_tokens",
                                         "max_new_tokens",
                                         "eos_token_id"};

// Records, ways to run, and what counts only in a beam search, which num_beams would ask for.
constexpr std::string_view kHarmless[] = {"_from_model_config",
                                          "_commit_hash",
                                          "transformers_version",
                                          "bos_token_id",
                                          "pad_token_id",
                                          "decoder_start_token_id",
                                          "use_cache",
                                          "cache_implementation",
                                          "cache_config",
                                          "compile_config",
                                          "disable_compile",
                                          "low_memory",
                                          "prefill_chunk_size",
                                          "trust_remote_code",
                                          "attn_implementation",
                                          "output_attentions",
                                          "output_hidden_states",
                                          "output_logits",
                                          "output_scores",
                                          "return_dict_in_generate",
                                          "renormalize_logits",
                                          "remove_invalid_values",
                                          "length_penalty",
                                          "early_stopping",
                                          "num_beam_groups",
                                          "diversity_penalty",
                                          "use_mtp",
                                          "num_assistant_tokens",
                                          "num_assistant_tokens_schedule",
                                          "assistant_confidence_threshold",
                                          "assistant_lookbehind",
                                          "target_lookbehind",
                                          "prompt_lookup_num_tokens"};

// These ask for nothing when they are 1, and the next when they are 0.
constexpr std::string_view kFactors[] = {"typical_p", "encoder_repetition_penalty",
                                         "guidance_scale", "num_beams", "num_return_sequences"};
constexpr std::string_view kOffAtZero[] = {"min_length",           "min_new_tokens",
                                           "epsilon_cutoff",       "eta_cutoff",
                                           "no_repeat_ngram_size", "encoder_no_repeat_ngram_size",
                                           "penalty_alpha"};

bool AsksForNothing(std::string_view key, const JsonField& value) {
  if (std::ranges::count(kHarmless, key) > 0) return true;
  if (std::ranges::count(kFactors, key) > 0) return value.IsAbsentOrAmong("[1]");
  if (key == "do_sample") return value.IsAbsentOrAmong("[true]");
  // transformers used to write its own default of 20 into every file.
  if (key == "max_length") return value.IsAbsentOrAmong("[20]");
  return value.IsAbsentOrAmong(std::ranges::count(kOffAtZero, key) > 0 ? "[0]" : "[false, [], {}]");
}

struct GenerationConfig {
  v1::Sampling sampling;
  std::vector<int32_t> end_tokens;
  std::vector<std::string> unused_keys;  // printable
};

absl::StatusOr<GenerationConfig> ReadConfig(std::string_view text) {
  GenerationConfig config;
  RETURN_IF_ERROR(JsonField::Read(text, [&](const JsonField& object) {
    ReadDistribution(object, config.sampling);
    const JsonField most = object["max_new_tokens"];
    if (const auto value = most.As<int32_t>()) {
      if (*value < 1) most.Refuse("must be at least 1");
      config.sampling.set_max_tokens(*value);
    }
    if (const JsonField end = object["eos_token_id"]; end.is_list()) {
      config.end_tokens = end.AsList<int32_t>();
    } else if (const auto token = end.As<int32_t>()) {
      config.end_tokens = {*token};
    }
    object.ForEachMember([&](std::string_view key, const JsonField& value) {
      if (std::ranges::count(kApplied, key) > 0 || AsksForNothing(key, value)) return;
      const bool is_greedy =
          config.sampling.has_temperature() && config.sampling.temperature() == 0;
      if (key == "do_sample" && is_greedy) return;
      config.unused_keys.push_back(Printable(key, 40));
    });
  }));
  // transformers takes 0 to mean the likeliest token alone.
  if (config.sampling.has_top_p() && config.sampling.top_p() == 0) {
    config.sampling.set_top_p(std::numeric_limits<float>::min());
  }
  RETURN_IF_ERROR(CheckDistribution(config.sampling));
  return config;
}

absl::StatusOr<GenerationConfig> ReadFile(const std::filesystem::path& folder,
                                          std::vector<std::string>& notices) {
  constexpr std::string_view kName = "generation_config.json";
  ASSIGN_OR_RETURN(const Json file, ReadJsonObject(folder / kName));
  absl::StatusOr<GenerationConfig> config = ReadConfig(file.dump());
  RETURN_IF_ERROR(WithContext(config.status(), kName));
  if (!config->unused_keys.empty()) {
    notices.push_back(
        fmt::format("{}: as in vLLM, these keys are not applied: {}", kName,
                    Printable(fmt::format("{}", fmt::join(config->unused_keys, ", ")), 400)));
  }
  return config;
}

absl::StatusOr<GenerationConfig> ReadFlag(std::string_view text, int vocabulary_size) {
  ASSIGN_OR_RETURN(GenerationConfig config, ReadConfig(text.empty() ? "{}" : text));
  RETURN_IF_ERROR(CheckTokens("eos_token_id", config.end_tokens, vocabulary_size));
  if (config.unused_keys.empty()) return config;
  return InvalidArgument("{} cannot be applied. The keys that can are {}",
                         config.unused_keys.front(), fmt::join(kApplied, ", "));
}

}  // namespace

void ReadDistribution(const JsonField& object, v1::Sampling& sampling) {
  if (const auto value = object["temperature"].As<float>()) sampling.set_temperature(*value);
  if (const auto value = object["top_p"].As<float>()) sampling.set_top_p(*value);
  if (const auto value = object["top_k"].As<int32_t>()) sampling.set_top_k(*value);
  if (const auto value = object["min_p"].As<float>()) sampling.set_min_p(*value);
  if (const auto value = object["repetition_penalty"].As<float>())
    sampling.set_repetition_penalty(*value);
  if (const auto value = object["presence_penalty"].As<float>())
    sampling.set_presence_penalty(*value);
  if (const auto value = object["frequency_penalty"].As<float>())
    sampling.set_frequency_penalty(*value);
  if (const auto value = object["skip_special_tokens"].As<bool>())
    sampling.set_skip_special_tokens(*value);
}

absl::StatusOr<SamplingDefaults> ReadSamplingDefaults(const std::filesystem::path& folder,
                                                      int vocabulary_size,
                                                      const SamplingSources& sources,
                                                      std::vector<std::string>& notices) {
  SamplingDefaults defaults;
  const auto add = [&](std::string_view flag, const absl::StatusOr<GenerationConfig>& config,
                       bool caps) {
    RETURN_IF_ERROR(WithContext(config.status(), flag));
    defaults.sampling.MergeFrom(config->sampling);
    if (caps && config->sampling.has_max_tokens())
      defaults.max_tokens_cap = config->sampling.max_tokens();
    defaults.end_tokens.insert(defaults.end_tokens.end(), config->end_tokens.begin(),
                               config->end_tokens.end());
    return absl::OkStatus();
  };
  if (sources.generation_config == "auto") {
    const absl::StatusOr<GenerationConfig> own = ReadFile(folder, notices);
    if (own.ok()) {
      defaults.sampling = own->sampling;
    } else if (!absl::IsNotFound(own.status())) {
      return InvalidArgument("{}. Correct the file, or pass --generation-config vllm",
                             Message(own.status()));
    }
  } else if (sources.generation_config != "vllm") {
    RETURN_IF_ERROR(
        add("--generation-config", ReadFile(sources.generation_config, notices), /*caps=*/true));
  }
  RETURN_IF_ERROR(add("--override-generation-config",
                      ReadFlag(sources.override_generation_config, vocabulary_size),
                      /*caps=*/true));
  RETURN_IF_ERROR(add("--preferred-sampling-params",
                      ReadFlag(sources.preferred_sampling_params, vocabulary_size),
                      /*caps=*/false));
  if (defaults.max_tokens_cap) {
    defaults.sampling.set_max_tokens(
        std::min(defaults.sampling.max_tokens(), *defaults.max_tokens_cap));
  }
  return defaults;
}

}  // namespace conclave::frontend
